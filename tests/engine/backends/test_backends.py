"""Both back ends against transformers in 32 bits, on models of many shapes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rehit.core.errors import ConfigError
from rehit.engine.backends.base import Segment
from rehit.engine.kernels.target import HAS_AVX2
from tests.engine.models import Job, load_truth, mean_kl, run, run_all, save_model, tokens, true_logits

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "grouped": {},
    "float16": {"dtype": "float16"},
    "multi-head, tied": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "multi-query, wide heads": {"num_key_value_heads": 1, "head_dim": 80},
    "large group": {"hidden_size": 80, "num_attention_heads": 40, "num_key_value_heads": 1, "head_dim": 4},
    "whole tiles": {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32},
    "biases, shards": {"attention_bias": True, "mlp_bias": True, "shard": "30KB"},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"kind": "mistral", "sliding_window": 40},
    "qwen2": {"kind": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "qwen3": {"kind": "qwen3", "head_dim": 16},
}


def check_against_transformers(runtime, truth):
    """Cold and warm, alone and batched with other lengths, over several spans of pages."""
    long = tokens(300)
    jobs = [run(runtime, long[:290])]
    jobs += [Job(runtime, prompt) for prompt in (long, long[:64], tokens(1, 1), tokens(33, 2), tokens(95, 3))]
    run_all(runtime)
    assert [job.cached_tokens for job in jobs] == [0, 290, 63, 0, 0, 0]
    assert max(job.kl_from(truth) for job in jobs) < 1e-4


@pytest.mark.parametrize("shape", SHAPES)
def test_llama_family_matches_transformers(shape, open_runtime, tmp_path):
    truth = load_truth(save_model(tmp_path, **SHAPES[shape]))
    check_against_transformers(open_runtime(tmp_path, backend="numba", threads=3, prefill_chunk=110), truth)
    check_against_transformers(open_runtime(tmp_path, backend="torch", prefill_chunk=110), truth)


def test_gpt2_runs_on_torch_only(open_runtime, tmp_path):
    check_against_transformers(open_runtime(save_model(tmp_path, "gpt2", "float32")), load_truth(tmp_path))
    with pytest.raises(ConfigError, match="not gpt2"):
        open_runtime(tmp_path, backend="numba")


def test_reuse_holds_under_at_and_over_a_sliding_window(open_runtime, tmp_path):
    truth = load_truth(save_model(tmp_path, "mistral", sliding_window=64))
    runtime = open_runtime(tmp_path, threads=2)
    run(runtime, tokens(400))
    for length in (63, 64, 65, 400):
        job = run(runtime, tokens(400)[:length], max_tokens=3)
        assert job.cached_tokens == length - 1
        assert job.kl_from(truth) < 1e-4


@pytest.mark.parametrize("kv", ["int8", "int4"])
def test_fused_attention_matches_restoring_the_pages_first(kv, open_runtime, tmp_path):
    save_model(tmp_path, dtype="float32", head_dim=40)
    tensors = load_file(tmp_path / "model.safetensors")
    for weight in (each for each in tensors.values() if each.ndim == 2):  # the same values for both back ends
        unit = np.abs(weight).max(axis=1, keepdims=True) / 2047
        weight[:] = np.rint(weight / unit) * unit
    save_file(tensors, tmp_path / "model.safetensors")
    fused, restoring = (open_runtime(tmp_path, kv=kv, backend=name, threads=2) for name in ("numba", "torch"))
    job = Job(fused, tokens(420), max_tokens=50)
    while not job.pieces:
        fused.scheduler.step()
    slots = [page.slot for page in fused.scheduler.running[0].table.pages]
    assert [slot < 0 for slot in slots] == [False] + [True] * 10 + [False] * 3
    for slot in slots:
        restoring.backend.memory.write(slot, fused.backend.memory.read(slot))
    for count in (1, 17):
        step = [Segment(tokens(count), 420, 420, slots, wants_logits=True)]
        np.testing.assert_allclose(fused.backend.forward(step), restoring.backend.forward(step), atol=5e-3)
    run_all(fused)


def test_int8_weights_agree_between_back_ends_and_stay_near_the_truth(open_runtime, tiny_truth):
    tuned, reference = (
        run(open_runtime(weights="int8", backend=name), tokens(70)) for name in ("numba", "torch")
    )
    assert mean_kl(reference.logits, tuned.logits) < 1e-5
    assert 1e-5 < tuned.kl_from(tiny_truth) < 0.02


def test_back_ends_hand_out_the_same_queries(open_runtime):
    tuned, reference = [], []
    for name, queries in (("numba", tuned), ("torch", reference)):
        step = [Segment(tokens(3), 0, 0, [0], False), Segment(tokens(5), 0, 0, [1], False, queries)]
        open_runtime(backend=name).backend.forward(step)
    assert tuned[0].shape == (2, 4, 5, 12)
    np.testing.assert_allclose(tuned[0], reference[0], atol=0.02)


@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma,+f16c"])
def test_kernels_run_on_older_cpus_and_need_no_torch(features, tmp_path):
    if features and not HAS_AVX2:
        pytest.skip("this CPU has no AVX2")
    save_model(tmp_path, dtype="float32")
    script = f"""
import sys, numpy
from rehit.engine.backends.base import Segment
from rehit.engine.options import EngineOptions
from rehit.engine.runtime import Runtime
backend = Runtime({str(tmp_path)!r}, EngineOptions(pool_size="1MB"), None).backend
numpy.save({str(tmp_path / "logits")!r}, backend.forward([Segment({tokens(50)}, 0, 0, [0, 1], True)]))
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    plain_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | plain_cpu)
    truth = true_logits(load_truth(tmp_path), tokens(50), [0])
    assert mean_kl(truth, np.load(tmp_path / "logits.npy")) < 1e-4


@pytest.mark.parametrize("weights", ["auto", "int8"])
def test_sums_do_not_overflow_when_every_weight_and_input_is_the_largest(weights, open_runtime, tmp_path):
    save_model(tmp_path, hidden_size=544, intermediate_size=32, num_hidden_layers=1, dtype="float32")
    tensors = load_file(tmp_path / "model.safetensors")
    for name, tensor in tensors.items():
        tensor[:] = 0 if "o_proj" in name or "down_proj" in name else 1
    tensors["lm_head.weight"][::2] = -1
    save_file(tensors, tmp_path / "model.safetensors")
    logits = open_runtime(tmp_path, weights=weights).backend.forward([Segment([1], 0, 0, [0], True)])
    np.testing.assert_allclose(logits[0], [-544, 544] * 129, rtol=1e-3)


@pytest.mark.parametrize("shape", ["grouped", "mistral"])
def test_logits_are_the_same_to_the_bit_warm_or_cold_and_alone_or_batched(shape, open_runtime, tmp_path):
    save_model(tmp_path, **SHAPES[shape])
    cold = run(open_runtime(tmp_path, threads=3), tokens(900))
    runtime = open_runtime(tmp_path, threads=3, prefill_chunk=37)
    run(runtime, tokens(900)[:333])
    warm, *_ = (Job(runtime, prompt) for prompt in (tokens(900), tokens(5, 1), tokens(300, 2)))
    run_all(runtime)
    np.testing.assert_array_equal(warm.logits, cold.logits)


def test_a_missing_device_is_named(open_runtime):
    with pytest.raises(ConfigError, match="cuda:99"):
        open_runtime(device="cuda:99")
