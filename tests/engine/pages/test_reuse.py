"""What is reused, by whom, from where, and what a purge takes away."""

import os
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace

from rehit.core.entry import Layer, Scope, Selector
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.engine.models import Job, edit_json, num_cached, run, run_all, save_model, tokens
from tests.engine.test_scheduler import PAGE_BYTES, count_computed
from tests.support.gateway import wait_for

PAGES = Selector(layer=Layer.KV)


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "store") as opened:
        yield opened


def ask(runtime, prompt, scope, began_at=None):
    """Through the engine's own thread, as the gateway does. Returns the tokens reused."""
    from rehit.engine.sampling import Sampling
    from rehit.engine.sequence import Prompt

    pieces = []
    began_at = began_at or runtime.clock()
    generation = runtime.prepare(Prompt(prompt), Sampling(max_tokens=1), scope, began_at, pieces.append)
    runtime.start([generation])
    wait_for(lambda: pieces)
    return generation.cached_tokens


def test_one_prefix_serves_several_questions_and_is_left_unchanged(open_engine):
    engine, prefix = open_engine(), tokens(100)
    first, other, again = (engine.generate(prefix + [question] * 9, 8) for question in (1, 2, 1))
    assert (first.cached_tokens, other.cached_tokens, again.cached_tokens) == (0, 100, 108)
    assert first.token_ids == again.token_ids
    assert other.token_ids == open_engine().generate(prefix + [2] * 9, 8).token_ids


def test_a_follow_up_reuses_the_generated_tokens(open_engine):
    engine = open_engine()
    turn = tokens(64) + engine.generate(tokens(64), 32, ignore_eos=True).token_ids
    assert engine.generate(turn + tokens(10, 1)).cached_tokens == 95  # the last was never fed back


def test_each_keystroke_computes_only_itself(open_engine):
    engine, text = open_engine(), tokens(80)
    reused = [engine.generate(text[:length], 1).cached_tokens for length in range(25, 80)]
    assert reused == [0, *range(25, 79)]
    assert num_cached(engine._runtime.scheduler.pager.pool) <= 3


def test_a_page_after_another_prefix_is_another_page(open_engine):
    engine, page = open_engine(), tokens(32)
    engine.generate([1] * 32 + page + [0], 1)
    engine.generate([2] * 33, 1)
    assert engine.generate([2] * 32 + page + [0], 1).cached_tokens == 32


def test_tenants_and_namespaces_share_nothing(open_engine, store):
    engine = open_engine(store=store)
    owners = [{}, {"tenant": "x"}, {"namespace": "x"}, {"tenant": "x", "namespace": "y"}, {"tenant": "xy"}]
    assert [engine.generate(tokens(70), 1, **owner).cached_tokens for owner in owners] == [0] * 5
    assert [engine.generate(tokens(70), 1, **owner).cached_tokens for owner in owners] == [69] * 5


def test_no_store_reads_pages_and_leaves_none(open_runtime, store):
    runtime = open_runtime(store=store)
    assert ask(runtime, tokens(40), Scope()) == 0
    assert [ask(runtime, tokens(40) + tokens(90, 1), Scope(may_store=False)) for _ in range(2)] == [40, 40]
    runtime.close()
    assert len(list(store.scan(PAGES))) == 1


@pytest.mark.parametrize("kv", ["auto", "int4"])
def test_pages_outlive_the_process_and_its_hash_seed(kv, tiny, open_engine, tmp_path):
    script = f"""
from rehit.engine import Engine
Engine({str(tiny)!r}, {kv!r}, {str(tmp_path)!r}, threads=1).generate({tokens(200)}, 1)
"""
    open_engine(kv=kv)  # so that the other process need not compile too
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    engine = open_engine(kv=kv, store=tmp_path, draft=False)
    steps = count_computed(engine._runtime)
    warm = engine.generate(tokens(200), 4, ignore_eos=True)
    assert (warm.cached_tokens, steps) == (192, [[8], [1], [1], [1]])
    assert kv == "int4" or warm.token_ids == open_engine().generate(tokens(200), 4, ignore_eos=True).token_ids


def test_evicted_pages_come_back_from_the_store_into_either_back_end(open_runtime, store, tiny_truth):
    runtime = open_runtime(store=store, pool_size=5 * PAGE_BYTES)
    for seed in range(3):
        run(runtime, tokens(130, seed))
    for reader in (runtime, open_runtime(store=store, backend="torch")):
        job = run(reader, tokens(130, 0))
        assert job.cached_tokens == 128
        assert job.kl_from(tiny_truth) < 1e-4


@pytest.mark.parametrize("change", ["new weights", "rope", "kv", "int8 weights", "nothing"])
def test_saved_pages_serve_only_the_same_model_and_format(change, tiny, open_engine, store, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with open_engine(model, store=store) as engine:
        engine.generate(tokens(70), 1)
    if change == "new weights":
        save_model(model, seed=1)
    elif change == "rope":
        edit_json(model / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500})
    options = {"kv": {"kv": "int4"}, "int8 weights": {"weights": "int8"}}.get(change, {})
    reused = open_engine(model, store=store, **options).generate(tokens(70), 1).cached_tokens
    assert reused == (64 if change == "nothing" else 0)


@pytest.mark.parametrize("damage", ["flipped", "cut", "newer format", "swapped"])
def test_a_damaged_page_is_recomputed_and_replaced(damage, open_engine, store):
    with open_engine(store=store) as engine:
        truth = engine.generate(tokens(70), 5)
    first, second = store.scan(PAGES)
    for page, other in ((first, second), (second, first)):
        changes = {
            "flipped": {"value": bytes([page.value[0] ^ 1]) + page.value[1:]},
            "cut": {"value": page.value[:100]},
            "newer format": {"meta": page.meta | {"format": 99}},
            "swapped": {"value": other.value, "meta": other.meta},
        }
        store.put(replace(page, **changes[damage]))
    for reused in (0, 64):
        with open_engine(store=store) as engine:
            output = engine.generate(tokens(70), 5)
        assert (output.cached_tokens, output.token_ids) == (reused, truth.token_ids)


@pytest.mark.parametrize("field", ["tenant", "namespace", "tags", "later tag"])
def test_a_purge_empties_the_pool_and_the_store_of_what_it_picks(field, open_runtime, store):
    runtime, erased, kept = open_runtime(store=store), Scope("a", "n", ("x",)), Scope("b")
    for scope in (erased, kept):
        ask(runtime, tokens(70), scope)
    wait_for(lambda: len(list(store.scan(PAGES))) == 4)
    ask(runtime, tokens(70), replace(erased, tags=("y",)))
    picks = {"tenant": {"tenant": "a"}, "namespace": {"namespace": "n"}, "tags": {"tags": ("x",)}}
    assert store.purge(Selector(**picks.get(field, {"tags": ("y",)}))) == {Layer.KV: 2}
    assert [ask(runtime, tokens(70), scope) for scope in (erased, kept)] == [0, 69]


def test_a_purge_from_another_process_reaches_the_pool(open_runtime, store, tmp_path):
    runtime = open_runtime(store=store)
    ask(runtime, tokens(70), Scope())
    with open_store(tmp_path / "store") as other:
        other.purge(Selector())
    wait_for(lambda: ask(runtime, tokens(70), Scope(may_store=False)) == 0)


def test_a_request_in_flight_does_not_bring_purged_pages_back(open_runtime, tiny_truth):
    runtime = open_runtime()
    job = Job(runtime, tokens(70), max_tokens=40)
    runtime.scheduler.step()
    runtime.scheduler.pager.cache.purge(Selector(), runtime.clock())
    run_all(runtime)
    assert job.kl_from(tiny_truth) < 1e-4
    assert num_cached(runtime.scheduler.pager.pool) == 0


def test_a_page_with_too_many_tags_is_dropped_rather_than_lose_one(open_runtime):
    runtime = open_runtime()
    reused = [ask(runtime, tokens(33), Scope(tags=(str(tag),))) for tag in range(260)]
    assert reused.count(0) == 2


def test_pages_expire(open_runtime, tmp_path):
    now = [1e9]
    with open_store(tmp_path, StoreOptions(clock=lambda: now[0])) as store:
        runtime = open_runtime(store=store, ttl="1h")
        assert [ask(runtime, tokens(70), Scope()) for _ in range(2)] == [0, 69]
        now[0] += 3601
        assert ask(runtime, tokens(70), Scope()) == 0
        runtime.close()


def test_a_page_that_has_expired_is_not_written_when_it_is_evicted(open_runtime, monkeypatch):
    now, written = [1e9], []
    with open_store("memory", StoreOptions(clock=lambda: now[0])) as store:
        monkeypatch.setattr(store, "put", written.append)
        runtime = open_runtime(store=store, ttl="1h", pool_size=3 * PAGE_BYTES)
        run(runtime, tokens(70))
        now[0] += 3601
        run(runtime, tokens(70, 1))
        runtime.close()
    assert [page.created_at for page in written] == [now[0]] * 2


def test_the_kv_layer_is_counted(open_engine, store):
    engine = open_engine(store=store)
    for _ in range(3):
        engine.generate(tokens(70), 1)
    counts = store.counts()
    assert counts["misses|layer=kv|reason=absent"] == 1
    assert counts["hits|layer=kv|match=prefix"] == 2
    assert counts["tokens_saved|layer=kv"] == 138
