"""The default pool, packed weights on disk, and stores that are full or slow."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

from rehit.engine.backends import packed_file
from rehit.engine.backends.sizing import default_pool_size
from rehit.engine.models import checkpoint
from rehit.engine.models.config import read_config
from rehit.engine.pages import offload
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.engine.models import LLAMA, run, save_model, tokens
from tests.engine.test_scheduler import PAGE_BYTES


@pytest.fixture
def weights_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "cache_folder", lambda: tmp_path / "weights")
    monkeypatch.setattr(checkpoint, "LEAST_CACHED_BYTES", 0)
    return tmp_path / "weights"


def test_the_default_pool_holds_the_whole_context_where_memory_allows(open_runtime, tmp_path):
    wide = {"num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 64}
    config = read_config(
        LLAMA | wide | {"model_type": "llama", "vocab_size": 9, "max_position_embeddings": 8192}
    )
    sizes = [default_pool_size(config, free) for free in (20 * 10**9, 3 * 10**9, -1)]
    assert sizes == [(8192 + 32) * 196_608, 1.5 * 10**9, 10**9]
    long = save_model(tmp_path, max_position_embeddings=2_100_000)  # a little over 1 GB of pages
    assert open_runtime(long, pool_size=None).prompts.max_tokens == 2_100_000


def test_a_second_start_maps_the_packed_weights(weights_folder, open_engine, monkeypatch):
    first = open_engine().generate(tokens(40), 9)
    (path,) = weights_folder.glob("*.bin")
    assert path.name.endswith("-12bit-v1.bin")
    monkeypatch.setattr(packed_file, "pack", None)
    assert open_engine().generate(tokens(40), 9) == first


@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "another model's", "unwritable"])
def test_bad_packed_weights_are_made_again(damage, weights_folder, open_runtime, tmp_path):
    open_runtime(save_model(tmp_path / "other", seed=1))
    (other,) = weights_folder.glob("*.bin")
    other_data = other.read_bytes()
    os.utime(other, (0, 0))
    with_file = open_runtime()
    truth = run(with_file, tokens(40))
    (path,) = weights_folder.glob("*.bin")  # the file that was long unused has gone
    data = path.read_bytes()
    path.unlink()
    if damage == "unwritable":
        shutil.rmtree(weights_folder)
        weights_folder.touch()
    else:
        flipped = data[:9000] + bytes([data[9000] ^ 64]) + data[9001:]
        path.write_bytes({"flipped": flipped, "cut": data[:-99], "emptied": b""}.get(damage, other_data))
    assert (run(open_runtime(), tokens(40)).logits[0] == truth.logits[0]).all()
    assert damage == "unwritable" or path.read_bytes() == data


def test_a_remembered_hash_notices_an_edit_that_keeps_size_and_date(
    weights_folder, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(time=lambda: time.time() + 9))
    path = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    before, digest = path.stat(), checkpoint.Checkpoint(str(path.parent)).weights_digest
    assert list(weights_folder.glob("*.hash"))
    assert checkpoint.Checkpoint(str(path.parent)).weights_digest == digest
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(path.read_bytes()[:-2] + b"ab")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert checkpoint.Checkpoint(str(path.parent)).weights_digest != digest


@pytest.mark.parametrize("eviction", ["auto", "lru"])
@pytest.mark.parametrize("kind", ["memory", "sqlite"])
def test_a_full_store_drops_a_chains_last_pages_first(kind, eviction, open_engine, tmp_path):
    options = StoreOptions(max_bytes=25 * PAGE_BYTES, eviction=eviction)
    with open_store("memory" if kind == "memory" else tmp_path, options) as store:

        def reused(prompt):
            with open_engine(store=store) as engine:
                return engine.generate(prompt, 1).cached_tokens

        for length in (300, 600, 1000):  # a chat that outgrows the store
            reused(tokens(length))
        assert reused(tokens(1000)) == 22 * 32
        reused(tokens(330, 1))
        store.flush()
        num_pages = store.holdings()["kv"].entries
        with open_engine(store=store) as engine:
            outputs = engine.generate_batch([tokens(1000), tokens(330, 1)], 1)
        assert sum(output.cached_tokens for output in outputs) == 32 * num_pages >= 22 * 32


def test_pages_are_computed_again_while_that_is_quicker_than_loading(open_engine, open_runtime, monkeypatch):
    now, read_seconds = [1e9], [1.0]
    with open_store("memory", StoreOptions(clock=lambda: now[0])) as store:
        with open_engine(store=store) as engine:
            engine.generate_batch([tokens(330, seed) for seed in range(3)], 1)
        get_many = store.get_many

        def slow_read(keys):
            now[0] += read_seconds[0]
            return get_many(keys)

        monkeypatch.setattr(store, "get_many", slow_read)
        monkeypatch.setattr(offload, "time", SimpleNamespace(perf_counter=store.clock))
        monkeypatch.setattr(offload, "_READ_BYTES", PAGE_BYTES)
        runtime = open_runtime(store=store)
        run(runtime, tokens(200, 9))
        assert [run(runtime, tokens(330, seed)).cached_tokens for seed in (0, 1)] == [96, 0]
        now[0], read_seconds[0] = now[0] + 60, 0
        assert run(runtime, tokens(330, 2)).cached_tokens == 320
