import sys
import threading
from types import SimpleNamespace as Namespace

import pytest
import torch
from msgspec.structs import replace

import rehit.integrations.vllm
from rehit.admin.purging import purge
from rehit.core.cache_salt import vllm_fields
from rehit.core.entry import Scope, Selector
from rehit.core.errors import ConfigError, MissingExtraError, StoreError
from rehit.stores.factory import open_store
from rehit.stores.sqlite.store import SqliteStore
from tests.integrations.vllm import fake_vllm

PROMPT = list(range(100, 122))  # five whole blocks


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").write_bytes(b"first")
    return tmp_path / "model"


@pytest.fixture
def server(tmp_path, weights, monkeypatch):
    for name, module in fake_vllm.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("REHIT_ENCRYPTION_KEY", "A" * 43 + "=")
    monkeypatch.setattr("rehit.integrations.vllm.scheduler.LOOKUP_SECONDS", 60)
    yield lambda **settings: fake_vllm.Server(tmp_path / "store", weights, **settings)
    sys.modules.pop("rehit.integrations.vllm.connector", None)


@pytest.fixture
def run(server):
    """Runs one request on a new server, and gives the tokens that it loaded."""

    def run(token_ids=PROMPT, settings={}, **request):  # noqa: B006
        with server(**settings) as started:
            return started.run(token_ids, **request)

    return run


@pytest.fixture
def store(server, tmp_path):
    with open_store(tmp_path / "store") as opened:
        yield opened


def test_prompts_and_answers_are_reused_after_a_restart(run, store):
    assert run(answer=[1, 2, 3, 4, 5, 6]) == 0
    assert run([*PROMPT, 1, 2, 3, 4, 5, 6, 7]) == 24  # the last token of the answer was never computed
    assert [run([*PROMPT[:9], 0]), run(PROMPT[:20]), run([0, *PROMPT[1:]])] == [8, 16, 0]
    assert run(num_local=8) == 12
    assert store.counts()["tokens_saved|layer=kv"] == 24 + 8 + 16 + 12
    assert all(entry.cipher for entry in store.scan(Selector(layer="kv")))


def test_each_rank_gets_its_own_part_in_several_copies(run, monkeypatch):
    monkeypatch.setattr("rehit.integrations.vllm.worker._COPY_BYTES", 300)
    assert [run(settings={"ranks": ranks}) for ranks in (2, 2, 1)] == [0, 20, 0]


def test_weights_and_settings_count_in_the_key(run, weights):
    others = [{}, {"dtype": torch.float16}, {"quantization": "fp8"}, {"extra": {"weights_version": "7"}}]
    assert [run(settings=settings) for settings in others] == [0] * 4
    (weights / "model.safetensors").write_bytes(b"other")
    assert [run(), run(settings=others[-1])] == [0, 20]


def test_salts_adapters_and_images_count_in_the_key(server, run, tmp_path):
    def image(name):
        return [Namespace(identifier=name, mm_position=Namespace(offset=9, length=8))]

    (file := tmp_path / "adapter_model.safetensors").write_bytes(b"one")
    adapter = Namespace(lora_name="x", lora_int_id=1, lora_path=str(tmp_path))
    variants = [{}, {"cache_salt": "x"}, {"lora_request": adapter}]
    assert [run(**each) for each in variants * 2] == [0, 0, 0, 20, 20, 20]
    assert [run(mm_features=image(name)) for name in ("red", "blue", "red")] == [8, 8, 20]
    assert run(prompt_embeds=torch.ones(1)) == 0
    with server() as running:
        running.run(PROMPT, lora_request=adapter)
        file.write_bytes(b"another")
        assert running.run(PROMPT, lora_request=adapter) == 0
    assert [run(lora_request=adapter) for _ in range(2)] == [0, 20]


def test_tenants_are_apart_and_one_purge_reaches_their_pages(run, store):
    def ask(scope):
        return run(**vllm_fields(store.secret, scope, {}))

    scopes = [Scope("a"), Scope("b"), Scope("a", "docs"), Scope("a", tags=("manual",))]
    assert [*map(ask, scopes), run()] == [0, 0, 0, 20, 0]
    purge(store, tag="manual")
    assert not list(store.scan(Selector(tenant="a", namespace="")))
    assert list(map(ask, scopes[:3])) == [0, 20, 20]
    purge(store, model="tiny")
    assert not list(store.scan(Selector()))


def test_a_purge_reaches_vllms_own_cache_and_requests_in_flight(server, store):
    with server() as running:
        request = running.add(PROMPT, **vllm_fields(store.secret, Scope("a"), {}))
        for tenant, num_evicted in (("b", 0), ("a", fake_vllm.NUM_BLOCKS)):
            purge(store, tenant=tenant)
            running.scheduler._pages.store.flush()
            running.scheduler.build_connector_meta(None)
            assert len(running.pool.evicted) == num_evicted
        running.complete(request)
    assert not list(store.scan(Selector()))


def test_what_may_not_be_stored_leaves_nothing(server, run, store, caplog):
    with server() as running:
        request = running.add(PROMPT, **vllm_fields(store.secret, Scope("a", may_store=False), {}))
        running.complete(request, num_local=8)
        assert running.pool.evicted == set(request.blocks[2:])
        running.run(PROMPT, **vllm_fields(b"x" * 32, Scope("a"), {}))
        running.scheduler.reset_cache()
        running.run(PROMPT)
    run(settings={"role": "kv_consumer"}), run(settings={"spec": "SlidingWindowSpec"})
    assert not list(store.scan(Selector()))
    assert "not signed" in caplog.text and "does not keep every token" in caplog.text


@pytest.mark.parametrize("fault", ["evicted", "damaged"])
def test_a_failed_load_is_recomputed_and_the_pages_are_mended(server, run, store, fault):
    run(PROMPT[:9])
    first = {entry.key for entry in store.scan(Selector())}
    run()
    later = [entry for entry in store.scan(Selector()) if entry.value and entry.key not in first]
    if fault == "evicted":
        store.delete([entry.key for entry in later])
    else:
        store.put_many([replace(entry, value=entry.value[::-1]) for entry in later])
    store.flush()
    with server() as running:
        assert running.config.kv_transfer_config.kv_load_failure_policy == "recompute"
        assert running.run(PROMPT) == 8
    assert run() == 20


def test_a_request_that_ends_during_its_load_saves_nothing(server, run):
    run()
    with server() as running:
        request = running.add(PROMPT)
        assert running.allocate(request) == 20
        assert running.scheduler.request_finished(request, request.blocks) == (False, None)
        running.wait_for("finished_recving", request)


def test_the_engines_thread_never_waits_for_the_store(server, run, monkeypatch):
    run()
    threads, released, read = set(), threading.Event(), SqliteStore.get_many

    def slow_read(store, keys):
        threads.add(threading.current_thread())
        released.wait()
        return read(store, keys)

    monkeypatch.setattr(SqliteStore, "get_many", slow_read)
    with server() as running:
        request = running.add(PROMPT)
        assert running.scheduler.get_num_new_matched_tokens(request, 0) == (None, False)
        monkeypatch.setattr("rehit.integrations.vllm.scheduler.LOOKUP_SECONDS", 0)
        assert running.run(PROMPT) == 0
        released.set()
        assert running.complete(request) == 20
    assert threads and threading.current_thread() not in threads


def test_a_broken_store_fails_no_request(run, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is gone")

    run()
    monkeypatch.setattr(SqliteStore, "get_many", fail)
    monkeypatch.setattr(SqliteStore, "put_many", fail)
    assert run() == 0


def test_wrong_settings_name_the_cause(server):
    for extra, cause in [({"store": "memory"}, "must share the store"), ({"max_sise": "1GB"}, "max_sise")]:
        with pytest.raises(ConfigError, match=cause):
            server(extra=extra)


def test_without_vllm_the_error_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(MissingExtraError, match="inside vLLM"):
        rehit.integrations.vllm.RehitConnector  # noqa: B018
