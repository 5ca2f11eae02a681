"""Drafts save steps, change nothing, and stay with their owner."""

import numpy as np
import pytest

from rehit.core.entry import Layer, Scope, Selector
from rehit.engine.costs import StepCosts
from rehit.engine.drafting.drafter import Drafter
from rehit.engine.text.grammar import Constraint, Schema
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.engine.models import Job, run, run_all, tokens
from tests.engine.test_scheduler import PAGE_BYTES, check_pages, count_computed

ANSWER = list(range(100, 160))  # no token comes twice, so only another source can draft it


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    monkeypatch.setattr(StepCosts, "row_cost", lambda self, num_segments: 0.05)


def count_steps(runtime, prompt=(1, 2, 3), forced=ANSWER, **options):
    steps = count_computed(runtime)
    assert run(runtime, list(prompt), forced=forced, **options).token_ids() == forced
    return len(steps)


@pytest.mark.parametrize("kv", ["auto", "int4"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"frequency_penalty": 0.3, "top_k": 9, "n": 2}])
def test_drafts_right_and_wrong_leave_every_logit_as_it_was(kv, sampling, open_runtime):
    plain, drafting = (open_runtime(kv=kv, draft=draft, threads=3) for draft in (False, True))
    truth = run(plain, tokens(700), max_tokens=150, **sampling)
    guess = [token if index % 19 else 0 for index, token in enumerate(truth.token_ids())]
    steps = count_computed(drafting)
    job = Job(drafting, tokens(700), max_tokens=150, prompt_fields={"prediction": guess}, **sampling)
    while drafting.scheduler.has_work:
        drafting.scheduler.step()
        check_pages(drafting)
    assert sum(len(step) == sampling.get("n", 1) for step in steps) < 75
    assert sorted(job.pieces, key=lambda delta: delta.choice) == sorted(
        truth.pieces, key=lambda delta: delta.choice
    )
    np.testing.assert_array_equal(job.logits, truth.logits)


def test_pages_of_drafted_tokens_are_reused_and_right(open_runtime, tiny_truth):
    runtime = open_runtime(pool_size=4 * PAGE_BYTES)
    assert count_steps(runtime, [*ANSWER[:30], 7, *ANSWER[30:]]) < 20
    job = run(runtime, [*ANSWER[:30], 7, *ANSWER[30:], *ANSWER])
    assert job.cached_tokens == 120
    assert job.kl_from(tiny_truth) < 1e-4


def test_a_stop_sequence_ends_an_answer_inside_a_draft(open_runtime):
    runtime = open_runtime()
    alphabet = runtime.vocabulary.encode("abcdefghijklmnopqrstuvwxyz")
    job = run(runtime, alphabet, forced=alphabet, stop=("mn",))
    assert ("".join(piece.text for piece in job.pieces), len(job.token_ids())) == ("abcdefghijkl", 14)
    check_pages(runtime)


def test_tokens_that_the_grammar_forces_take_no_step_each(open_runtime):
    runtime, texts = open_runtime(), []
    schema = {
        "type": "object",
        "properties": {"a_long_name": {"type": "boolean"}},
        "required": ["a_long_name"],
    }
    constraint = Constraint(Schema(schema | {"additionalProperties": False}, True, ""), {})
    steps = count_computed(runtime)
    for each in (runtime, open_runtime(draft=False)):
        job = run(each, [1], max_tokens=40, prompt_fields={"grammar": each.grammars.compile(constraint)})
        texts.append("".join(piece.text for piece in job.pieces))
    assert texts[0] == texts[1] in ('{"a_long_name": true}', '{"a_long_name": false}')
    assert len(steps) <= 4


def test_an_earlier_answer_drafts_only_for_its_tenant_namespace_and_salt(open_runtime):
    runtime = open_runtime()
    owners = [{}, {"scope": Scope("b")}, {"scope": Scope(namespace="n")}, {"prompt_fields": {"salt": "s"}}]
    assert [count_steps(runtime, **owner) for owner in owners] == [60] * 4
    assert all(count_steps(runtime, **owner) < 12 for owner in owners)


@pytest.mark.parametrize(
    "selector", [Selector(), Selector(tags=("x",)), Selector(key="an answer's"), Selector(layer=Layer.ANSWER)]
)
def test_no_draft_outlives_a_purge(selector, open_runtime):
    runtime, scope = open_runtime(), Scope(tags=("x",))
    count_steps(runtime, scope=scope)
    runtime.scheduler.purge(Selector(tenant="another"), runtime.clock())
    assert count_steps(runtime, scope=scope) < 12
    Job(runtime, [1, 2, 3], scope, forced=ANSWER)  # in flight during the purge
    runtime.scheduler.purge(selector, runtime.clock())
    run_all(runtime)
    assert count_steps(runtime) == 60


def test_no_store_and_expiry_leave_no_draft(open_runtime):
    now = [1e9]
    with open_store("memory", StoreOptions(clock=lambda: now[0])) as store:
        runtime = open_runtime(store=store)
        count_steps(runtime, scope=Scope(may_store=False))
        assert count_steps(runtime, scope=Scope(ttl_seconds=5)) == 60
        now[0] += 6
        assert count_steps(runtime) == 60


def test_drafting_backs_off_when_guesses_fail_or_rows_are_dear():
    token_ids, lengths = tokens(50), []
    drafter = Drafter(token_ids, 50, None)
    for token in np.random.default_rng(1).integers(0, 256, 600).tolist():
        token_ids.append(token)
        lengths.append(len(drafter.draft("", None, 99, 0.06)))
    assert (any(lengths[:50]), sum(lengths[-100:]) <= 3) == (True, True)
    repeating = Drafter(ANSWER + ANSWER[:20], 60, None)
    assert repeating.draft("", None, 9, 0.06) == ANSWER[20:29]
    assert repeating.draft("", None, 9, 0.95) == []
