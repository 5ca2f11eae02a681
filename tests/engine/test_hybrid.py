"""Pages offloaded as layer inputs."""

import numpy as np
import pytest

from rehit.core.entry import Selector
from rehit.engine import hybrid
from rehit.stores.factory import open_store
from tests.engine.models import load_truth, run, save_model, tokens

MODELS = {
    "gpt2": {"kind": "gpt2", "dtype": "float32", "n_embd": 64, "n_head": 2},
    "rotary": {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2},
}
KV_BYTES = 2 * 2 * 64 * 32 * 2


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("share", "num_halved"), [(1, 6), (0.5, 3)])
def test_inputs_take_half_the_bytes_and_give_the_same_logits(
    model, share, num_halved, open_runtime, tmp_path, monkeypatch
):
    monkeypatch.setattr(hybrid, "balanced_share", lambda *profile: share)
    save_model(tmp_path, **MODELS[model])
    with open_store("memory") as store:
        options = {"store": store, "backend": "torch", "offload": "hybrid", "prefill_chunk": 50}
        writer = open_runtime(tmp_path, **options)
        run(writer, tokens(200)[:20], max_tokens=1)  # its open page is copied, with its inputs
        cold = run(writer, tokens(200))
        writer.close()
        sizes = sorted(len(entry.value) for entry in store.scan(Selector()))
        assert sizes == [KV_BYTES // 2] * num_halved + [KV_BYTES] * (6 - num_halved)
        warm = run(open_runtime(tmp_path, **options), tokens(200))
        assert run(open_runtime(tmp_path, store=store, backend="torch"), tokens(200)).cached_tokens == 192
    assert warm.cached_tokens == 192
    np.testing.assert_allclose(warm.logits, cold.logits, atol=0.01)


def test_the_mix_balances_fetching_against_rebuilding():
    assert hybrid.balanced_share(fetch_seconds=10, rebuild_seconds=1, size_ratio=0.5) == 1
    share = hybrid.balanced_share(fetch_seconds=1, rebuild_seconds=4, size_ratio=0.5)
    assert 1 - share / 2 == pytest.approx(4 * share)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"hidden_size": 128, "num_key_value_heads": 1}, "take 2 times their bytes"),
        (MODELS["rotary"], "only the torch"),
    ],
)
def test_where_it_saves_nothing_it_keeps_keys_and_values_and_says_why(
    shape, reason, open_runtime, tmp_path, caplog
):
    with open_store("memory") as store:
        runtime = open_runtime(save_model(tmp_path, **shape), store=store, offload="hybrid")
        run(runtime, tokens(40))
        runtime.close()
        assert [entry.meta["form"] for entry in store.scan(Selector())] == ["kv"]
    assert reason in caplog.text


def test_a_chunk_that_continues_a_page_of_inputs_is_saved_as_it_was_computed(
    open_runtime, tmp_path, monkeypatch
):
    monkeypatch.setattr(hybrid, "balanced_share", lambda *profile: 1)
    save_model(tmp_path, **MODELS["rotary"])
    with open_store("memory") as store:
        options = {"store": store, "backend": "torch", "offload": "hybrid"}
        writer = open_runtime(tmp_path, **options)
        run(writer, tokens(80)[:10], max_tokens=1)
        run(writer, tokens(80), blend={"cuts": (10, 75), "recompute": 0})
        writer.close()
        warm = run(open_runtime(tmp_path, **options), tokens(80))
    assert warm.cached_tokens == 64
    assert warm.kl_from(load_truth(tmp_path)) < 1e-4
