"""Real processes on loopback."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from rehit.core.entry import Layer, Selector
from rehit.core.errors import ConfigError, RehitError
from rehit.stores.factory import open_store
from tests.engine.models import Job, load_truth, run, run_all, save_model, tokens
from tests.engine.test_serving import CHAT, chat
from tests.support.gateway import REHIT, Gateway, is_hit, wait_for

TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run"),
    *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
)


@contextmanager
def leaving_no_orphan(process):
    """Yields the process's children, which must all end by themselves."""

    def is_running(child):
        with suppress(psutil.NoSuchProcess):
            return child.is_running() and child.status() != psutil.STATUS_ZOMBIE

    children = wait_for(psutil.Process(process.pid).children)
    try:
        yield children
        wait_for(lambda: not any(map(is_running, children)))
    finally:
        for child in filter(is_running, children):
            child.kill()


def test_heads_and_layers_are_divided_and_pages_load_under_another_layout(open_runtime, tmp_path):
    truth = load_truth(save_model(tmp_path, attention_bias=True, mlp_bias=True, intermediate_size=71))
    with open_store("memory") as store:
        whole = open_runtime(tmp_path, store=store, backend="torch")
        first = run(whole, tokens(70))
        whole.close()
        sharded = open_runtime(
            tmp_path, store=store, tensor_parallel=2, pipeline_parallel=2, prefill_chunk=50
        )
        assert 4 * sharded.backend.own.memory.nbytes == whole.backend.memory.nbytes
        jobs = [Job(sharded, tokens(70)), Job(sharded, tokens(130, 1), n=2)]
        run_all(sharded)
        jobs.append(run(sharded, tokens(130, 1)[:75]))
        blend = run(sharded, tokens(100, 2), blend={"cuts": (5, 50, 95), "recompute": 0.3})
        sharded.close()
        jobs.append(run(open_runtime(tmp_path, store=store), tokens(130, 1)))
    assert [job.cached_tokens for job in jobs] == [64, 0, 74, 128]
    assert jobs[0].token_ids() == first.token_ids()
    assert max(job.kl_from(truth) for job in jobs) < 1e-4
    alone = run(open_runtime(tmp_path), blend.prompt, blend={"cuts": (5, 50, 95), "recompute": 0.3})
    assert blend.token_ids() == alone.token_ids()


def test_a_dead_rank_is_an_error(open_engine, monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *given, **named: started.append(popen(*given, **named)) or started[-1]
    )
    options = {"kv": "int4", "weights": "int8", "backend": "torch"}
    engine = open_engine(tensor_parallel=2, **options)
    assert (
        engine.generate(tokens(200), 8).token_ids == open_engine(**options).generate(tokens(200), 8).token_ids
    )
    started[-1].kill()
    started[-1].wait()
    for _ in range(2):
        with pytest.raises(RehitError, match="a rank of the sharded engine has failed"):
            engine.generate(tokens(200))


def test_under_torchrun(open_engine, tmp_path):
    model = save_model(tmp_path / "model", "gpt2", "float32")
    (tmp_path / "script.py").write_text(f"""
from rehit.engine import Engine
with Engine({str(model)!r}, pipeline_parallel=2, pool_size="1MB") as engine:
    print(engine.generate("Hello", 8).token_ids)
""")
    done = subprocess.run([*TORCHRUN, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == open_engine(model).generate("Hello", 8).token_ids


@pytest.mark.parametrize(
    ("command", "layout"), [(REHIT, "--tensor-parallel"), ((*TORCHRUN, "-m", "rehit"), "--pipeline-parallel")]
)
def test_a_server_whose_every_process_is_told_to_stop_answers_and_saves_first(
    command, layout, tiny, tmp_path
):
    request = chat("A first question, of more than one page.")
    with (
        Gateway(tmp_path, "--model", tiny, "--threads", 1, layout, 2, command=command) as gateway,
        leaving_no_orphan(gateway.process) as children,
    ):
        first = gateway.post(CHAT, request).json()
        request |= {"stream": True, "max_tokens": 200, "stream_options": {"include_usage": True}}
        headers = {"authorization": "Bearer sk-one"}
        with gateway.client.stream("POST", CHAT, json=request, headers=headers) as stream:
            for process in (*children, gateway.process):
                process.terminate()
            *_, usage, done = filter(None, stream.iter_lines())
        gateway.process.wait()
    assert done == "data: [DONE]"
    usage = json.loads(usage.removeprefix("data: "))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1
    with open_store(gateway.store) as store:
        assert len(list(store.scan(Selector(layer=Layer.KV)))) == (usage["total_tokens"] - 1) // 32


def test_a_server_with_a_dead_rank_says_so_and_serves_its_hits(tiny, tmp_path):
    with Gateway(tmp_path, "--model", tiny, "--threads", 1, "--pipeline-parallel", 2) as gateway:
        num_pages = (gateway.post(CHAT, chat("Known")).json()["usage"]["total_tokens"] - 1) // 32
        # Saving pages needs the rank, and would find it dead before the next request does.
        wait_for(lambda: gateway.stats()["layers"].get(Layer.KV, {}).get("entries", 0) == num_pages)
        with leaving_no_orphan(gateway.process) as (rank,):
            rank.kill()
        failed = [gateway.post(CHAT, chat("New", stream=stream)) for stream in (False, True)]
        failed.append(gateway.client.get("/health"))
        assert [response.status_code for response in failed] == [500, 503, 503]
        assert all("must be restarted" in response.text for response in failed)
        assert is_hit(gateway.post(CHAT, chat("Known")))
        assert gateway.stop() == 0


def test_a_rank_that_is_still_loading_ends_with_the_first(tiny, tmp_path):
    script = f"from rehit.engine import Engine; Engine({str(tiny)!r}, tensor_parallel=2)"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as first:
        wait_for(lambda: any(tmp_path.glob("rehit-*")))  # where the ranks meet
        with leaving_no_orphan(first):
            first.kill()


@pytest.mark.parametrize(("name", "what"), [("tensor_parallel", "KV heads"), ("pipeline_parallel", "layers")])
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(name, what, open_engine):
    with pytest.raises(ConfigError, match=f"2 {what}, so it may be: 1, 2"):
        open_engine(**{name: 3})
