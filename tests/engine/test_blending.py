"""Chunks reused in any order."""

from itertools import accumulate

import numpy as np
import pytest

from rehit.core.errors import InputError
from tests.engine.models import Job, load_truth, mean_kl, run, run_all, save_model, tokens
from tests.engine.test_scheduler import PAGE_BYTES, check_pages, count_computed, watch_preemptions

OPENING, QUESTION = tokens(10, 8), tokens(7, 9)
CHUNKS = [tokens(length, length) for length in (45, 54, 70)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With more layers than the two that are run in full."""
    return save_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4)


def blended(runtime, order, recompute, **options):
    pieces = [OPENING, *(CHUNKS[index] for index in order)]
    blend = {"cuts": tuple(accumulate(map(len, pieces))), "recompute": recompute}
    return Job(runtime, [token for piece in pieces for token in piece] + QUESTION, blend=blend, **options)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_recomputing_everything_is_a_full_prefill_and_more_is_nearer(backend, open_runtime, deep):
    runtime = open_runtime(deep, backend=backend, prefill_chunk=50)
    jobs = [blended(runtime, (2, 0, 1), share, forced=tokens(30)) for share in (0, 0.4, 1)]
    run_all(runtime)
    none, some, everything = (job.kl_from(load_truth(deep)) for job in jobs)
    assert everything < 1e-4 < some < none


def test_scattered_tokens_are_recomputed_alike_by_both_back_ends(open_runtime, deep):
    jobs = []
    for backend in ("numba", "torch"):
        runtime = open_runtime(deep, backend=backend, threads=2)
        jobs.append(blended(runtime, (0, 1, 2), 0.3, forced=tokens(8)))
        run_all(runtime)
    assert mean_kl(jobs[0].logits, jobs[1].logits) < 1e-4


def test_moved_keys_are_those_of_their_new_positions(open_runtime, tmp_path):
    """With one layer, keys and values depend on nothing but the token and its position."""
    runtime = open_runtime(save_model(tmp_path, num_hidden_layers=1))
    job = blended(runtime, (1, 2, 0), 0)
    run_all(runtime)
    np.testing.assert_allclose(job.logits, run(runtime, job.prompt).logits, atol=0.02)


def test_a_new_order_computes_only_the_question_and_leaves_no_blended_page(open_runtime, tiny_truth):
    runtime = open_runtime()
    blended(runtime, (0, 1, 2), 0)
    run_all(runtime)
    steps = count_computed(runtime)
    job = blended(runtime, (2, 1, 0), 0, max_tokens=1)
    run_all(runtime)
    assert (steps, job.cached_tokens) == ([[7]], 179)
    exact = run(runtime, job.prompt)
    assert exact.cached_tokens == 80
    assert exact.kl_from(tiny_truth) < 1e-4


def test_blends_survive_preemption_and_cancellation(open_runtime):
    crowded, roomy = open_runtime(pool_size=13 * PAGE_BYTES, prefill_chunk=40), open_runtime()
    preempted = watch_preemptions(crowded)
    orders = [(0, 1, 2), (2, 1, 0), (1, 0, 2)]
    cancelled = blended(crowded, (2, 0, 1), 0.2)
    jobs = [blended(crowded, order, 0.2, forced=tokens(80)) for order in orders]
    for _ in range(2):
        crowded.scheduler.step()
    cancelled.generation.is_cancelled = True
    run_all(crowded)
    check_pages(crowded)
    assert preempted
    alone = [blended(roomy, order, 0.2, forced=tokens(80)) for order in orders]
    run_all(roomy)
    assert max(mean_kl(a.logits, b.logits) for a, b in zip(jobs, alone, strict=True)) < 1e-4


def test_engine_blends_texts_within_one_tenant(open_engine):
    engine, chunks = open_engine(), ["First chunk. " * 4, "", "Second chunk. " * 4]
    assert (
        engine.blend("", chunks, "So?", recompute=1).token_ids
        == engine.generate("".join(chunks) + "So?").token_ids
    )
    assert engine.blend("", chunks[::-1], "So?", recompute=0).cached_tokens == 108
    assert engine.blend("", chunks[::-1], "So?", recompute=0, tenant="other").cached_tokens == 0


def test_what_cannot_be_blended_is_named(open_engine, tmp_path):
    with pytest.raises(InputError, match="learned positions"):
        open_engine(save_model(tmp_path, "gpt2", "float32")).blend("a", ["b"], "c")
    with pytest.raises(InputError, match="int4"):
        open_engine(kv="int4", backend="torch").blend("a", ["b"], "c")
    for arguments in (("a", [], "c"), ("a", ["b"], ""), ("a", "b", "c")):
        with pytest.raises(InputError, match="chunk"):
            open_engine().blend(*arguments)
