"""Real processes on loopback."""

import json
import subprocess
import sys

import pytest

from rehit.core.errors import ConfigError, RehitError
from rehit.stores.opening import open_store
from tests.engine.models import Job, load_truth, run, run_all, save_model, tokens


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
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run([sys.executable, *launch, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == open_engine(model).generate("Hello", 8).token_ids


@pytest.mark.parametrize(("name", "what"), [("tensor_parallel", "KV heads"), ("pipeline_parallel", "layers")])
def test_a_layout_that_does_not_divide_is_refused_with_those_that_do(name, what, open_engine):
    with pytest.raises(ConfigError, match=f"2 {what}, so it may be: 1, 2"):
        open_engine(**{name: 3})
