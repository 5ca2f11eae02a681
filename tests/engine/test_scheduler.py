"""Batching, preemption, forks and cancellation, a step at a time."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.core.entry import Scope, Selector
from rehit.engine.options import EngineOptions
from rehit.engine.runtime import Runtime
from rehit.stores.factory import open_store
from tests.engine.models import Job, mean_kl, num_cached, num_used, run, run_all, tokens

PAGE_BYTES = 2 * 2 * 2 * 32 * 32 * 2  # of the tiny model


def count_computed(runtime):
    steps, forward = [], runtime.backend.forward

    def counting(segments, num_layers=None):
        steps.append([len(segment.token_ids) for segment in segments])
        return forward(segments, num_layers)

    runtime.backend.forward = counting
    return steps


def watch_preemptions(runtime):
    preempted, preempt = [], runtime.scheduler._preempt
    runtime.scheduler._preempt = lambda sequence: preempted.append(sequence) or preempt(sequence)
    return preempted


def check_pages(runtime):
    cache = runtime.scheduler.pager.cache
    pool = cache.pool
    holders = Counter(page for sequence in runtime.scheduler.running for page in sequence.table.pages)
    cached = [page for page in cache._index.pages.values() if page not in holders]
    assert all(page.refs == holders[page] for page in (*holders, *cached))
    assert (num_used(pool), num_cached(pool)) == (len(holders), len(cached))
    slots = [page.slot for page in (*holders, *cached)] + pool._free[0] + pool._free[1]
    assert sorted(slots) == list(range(-pool.memory.num_packed, pool.memory.num_exact))
    assert all(page.label.key in cache._policy for page in cached), "a cached page can never be evicted"


def test_a_long_prompt_is_prefilled_in_chunks_between_decodes(open_runtime):
    runtime = open_runtime(prefill_chunk=64, draft=False)
    Job(runtime, tokens(5), max_tokens=6)
    runtime.scheduler.step()
    steps = count_computed(runtime)
    Job(runtime, tokens(150, 1), max_tokens=2)
    run_all(runtime)
    assert steps == [[1, 64], [1, 64], [1, 22], [1, 1], [1]]


def test_a_prefix_shared_within_a_batch_is_computed_once(open_runtime):
    runtime = open_runtime()
    steps = count_computed(runtime)
    jobs = [Job(runtime, tokens(96) + tokens(5, seed), max_tokens=1) for seed in range(1, 7)]
    run_all(runtime)
    assert [job.cached_tokens for job in jobs] == [0] + [96] * 5
    assert sum(map(sum, steps)) == 96 + 6 * 5


def test_no_more_than_max_batch_run_at_once(open_runtime):
    runtime = open_runtime(max_batch=3)
    steps = count_computed(runtime)
    jobs = [Job(runtime, tokens(4, seed), n=2) for seed in range(5)]
    run_all(runtime)
    assert max(map(len, steps)) == 3
    assert all(len(job.token_ids(choice)) == 8 for job in jobs for choice in (0, 1))


@pytest.mark.parametrize("may_store", [True, False])
def test_choices_share_the_prompt_and_copy_on_write(may_store, open_runtime, tiny_truth):
    runtime = open_runtime(draft=False)
    job = Job(runtime, tokens(70), Scope(may_store=may_store), n=4)
    runtime.scheduler.step()
    assert num_used(runtime.scheduler.pager.pool) == 3
    runtime.scheduler.step()
    assert num_used(runtime.scheduler.pager.pool) == 2 + 4
    run_all(runtime)
    assert len({tuple(job.token_ids(choice)) for choice in range(4)}) == 4
    assert job.kl_from(tiny_truth) < 1e-4


def test_preempted_sequences_resume_with_the_same_tokens(open_runtime):
    crowded, roomy = open_runtime(pool_size=6 * PAGE_BYTES), open_runtime()
    jobs = [Job(crowded, tokens(20, seed), max_tokens=100) for seed in range(5)]
    preempted = watch_preemptions(crowded)
    run_all(crowded)
    assert preempted
    assert [job.token_ids() for job in jobs] == [
        run(roomy, job.prompt, max_tokens=100).token_ids() for job in jobs
    ]
    assert [job.cached_tokens for job in jobs] == [0] * 5


def test_a_prompt_that_fills_the_pool_runs_twice(open_runtime):
    runtime = open_runtime(pool_size=2 * PAGE_BYTES)
    first, second = run(runtime, tokens(60)), run(runtime, tokens(60))
    assert second.cached_tokens == 59
    assert first.token_ids() == second.token_ids()
    assert len(first.token_ids()) == 4


def test_a_request_that_cannot_fit_fails_alone(open_runtime):
    runtime, heard = open_runtime(pool_size=3 * PAGE_BYTES), []
    large, small = Job(runtime, tokens(80)), Job(runtime, tokens(40, 1))
    large.generation.listener = heard.append
    runtime.scheduler.pager.pool.allocate()  # as pinned documents would
    run_all(runtime)
    assert "does not fit the pool" in str(heard[0])
    assert len(small.token_ids()) == 8


def test_cancelling_frees_pages_and_keeps_the_prefix(open_runtime):
    runtime = open_runtime(max_batch=1)
    running, waiting = Job(runtime, tokens(50), max_tokens=500), Job(runtime, tokens(50, 1))
    runtime.scheduler.step()
    running.generation.is_cancelled = waiting.generation.is_cancelled = True
    runtime.scheduler.step()
    assert not runtime.scheduler.has_work
    assert num_used(runtime.scheduler.pager.pool) == 0
    assert (len(running.pieces), len(waiting.pieces)) == (1, 0)
    assert run(runtime, [*tokens(50), 1]).cached_tokens == 50


class KeepEnds:
    """Stands in for a pruner: the first 4 tokens and the last 36."""

    def kept(self, num_tokens):
        return min(num_tokens, 40)

    def prune(self, token_ids, keys, values, queries):
        assert queries.shape == (2, 4, 32, 12)
        assert keys.shape == values.shape == (2, 2, len(token_ids), 12)
        return tuple(np.concatenate([side[:, :, :4], side[:, :, -36:]], axis=2) for side in (keys, values))


def test_pruned_pages_keep_their_positions_and_stay_private(open_runtime, tiny_truth):
    import torch

    runtime = open_runtime(prefill_chunk=90)
    runtime.scheduler._pruner = KeepEnds()
    job = Job(runtime, tokens(200), max_tokens=40)
    while not job.pieces:
        runtime.scheduler.step()
    assert num_used(runtime.scheduler.pager.pool) == 2
    run_all(runtime)

    whole = job.prompt + job.token_ids()
    is_seen = torch.ones(239, 239).tril().bool()
    is_seen[200:, 4:164] = False
    with torch.no_grad():
        truth = tiny_truth(torch.tensor([whole[:-1]]), attention_mask=is_seen[None, None]).logits[0, 199:]
    assert mean_kl(truth.numpy(), job.logits) < 1e-4

    runtime.scheduler._pruner = None
    exact = run(runtime, whole)
    assert exact.cached_tokens == 200
    assert exact.kl_from(tiny_truth) < 1e-4


requests = st.tuples(
    st.just("request"),
    st.integers(0, 2),  # which text
    st.sampled_from([1, 31, 32, 33, 64, 70, 128, 130]),  # how much of it
    st.integers(0, 2),  # tokens of its own
    st.sampled_from([1, 2, 33, 50]),
    st.integers(1, 3),
    st.builds(
        Scope, st.sampled_from("ab"), tags=st.sampled_from([(), ("x",)]), may_store=st.sampled_from([1, 1, 0])
    ),
)
others = st.tuples(st.sampled_from(["step", "step", "cancel", "purge"]), st.integers(1, 40))


@pytest.mark.parametrize("mode", ["exact", "offloaded", "int4", "pruned"])
@settings(max_examples=40)
@given(
    operations=st.lists(requests | others, min_size=8, max_size=30), eviction=st.sampled_from(["auto", "lfu"])
)
def test_pages_add_up_and_answers_hold_under_random_operations(mode, operations, eviction, tiny):
    store = open_store("memory") if mode in ("offloaded", "int4") else None
    settings = {"threads": 1, "kv": "int4" if mode == "int4" else "auto"}
    options = EngineOptions(
        pool_size=8 * PAGE_BYTES, prefill_chunk=48, max_batch=4, eviction=eviction, **settings
    )
    runtime, alone = Runtime(str(tiny), options, store), Runtime(str(tiny), EngineOptions(**settings), None)
    if mode == "pruned":
        runtime.scheduler._pruner = alone.scheduler._pruner = KeepEnds()
    jobs = []
    for name, number, *rest in operations:
        if name == "request":
            length, num_own, max_tokens, n, scope = rest
            prompt = tokens(130, number)[:length] + tokens(num_own, len(jobs))
            jobs.append(Job(runtime, prompt, scope, max_tokens=max_tokens, n=n))
        elif name == "cancel" and jobs:
            jobs[number % len(jobs)].generation.is_cancelled = True
        elif name == "purge":
            selector = Selector(tags=("x",)) if number % 2 else Selector(tenant="a")
            runtime.scheduler.pager.cache.purge(selector, runtime.clock())
        for _ in range(number if name == "step" else 0):
            runtime.scheduler.step()
            check_pages(runtime)
    run_all(runtime)
    check_pages(runtime)
    assert num_used(runtime.scheduler.pager.pool) == 0

    for job in (job for job in jobs if not job.generation.is_cancelled):
        sampling = job.generation.sampling
        assert len(job.pieces) == sampling.max_tokens * sampling.n
        if mode != "int4":  # there, which pages are still exact depends on the order of events
            cold = run(
                alone, job.prompt, scope=Scope(may_store=False), max_tokens=min(sampling.max_tokens, 3)
            )
            assert mean_kl(cold.logits, job.logits[:3]) < 1e-4
    for opened in (runtime, alone, store):
        if opened is not None:
            opened.close()
