"""Learning under a budget, on a help desk's traffic."""

import random

import pytest

from rehit.admin.purging import purge
from rehit.core.prices import Price
from tests.semantic.support import canned, questions, topic_of, word_vectors

TRAFFIC = questions(800)
WARM_UP, LATER = TRAFFIC[:400], TRAFFIC[400:]


async def drive(worker, traffic, **options):
    return [await worker.ask(question, **options) for question, _ in traffic]


def hit_rate(replies):
    return sum(got.is_hit for got in replies) / len(replies)


@pytest.fixture
async def start(desk):
    desk.answer_with(canned)
    return lambda **options: desk.start(
        **{"embedder": word_vectors, "max_error": 0.05, "judge": "local"} | options
    )


async def test_it_says_that_it_is_learning_then_hits_and_shows_its_audits(start):
    worker = await start(prices={"m": Price(input=1e6, output=0)})
    assert worker.stats()["learning"]
    assert {got.detail for got in await drive(worker, WARM_UP[:20])} == {"learning"}
    assert worker.stats()["learning"]
    replies = await drive(worker, WARM_UP[20:])
    assert hit_rate(replies[-200:]) > 0.5
    assert all(got.text == canned(question) for got, (question, _) in zip(replies, WARM_UP[20:], strict=True))
    stats = worker.stats()
    audits = sum(got.detail == "audit" for got in replies)
    assert not stats["learning"] and stats["audits"] > 0
    assert audits == stats["audits"] + stats["prompted_audits"]
    assert (stats["audit_tokens"], stats["audit_money"]) == (15 * audits, 10 * audits)
    assert (
        stats["audited_error"] == 0 == stats["audited_error_interval"][0] < stats["audited_error_interval"][1]
    )
    assert [tenant["audits"] for tenant in stats["tenants"].values()] == [stats["audits"]]


async def test_what_is_learned_is_per_tenant_survives_a_restart_and_is_purged(start):
    worker = await start()
    await drive(worker, WARM_UP, headers={"rehit-tags": "desk"})
    assert {got.detail for got in await drive(worker, LATER[:5], key="sk-two")} == {"learning"}
    tighter = await drive(worker, LATER[5:25], headers={"rehit-max-error": "0.0005", "rehit-tags": "desk"})
    assert not hit_rate(tighter)

    restarted = await start()
    assert hit_rate(await drive(restarted, LATER[25:75], headers={"rehit-tags": "desk"})) > 0.5
    purge(restarted.store, tag="desk")
    worker.store.flush()
    for each, traffic in ((worker, LATER[75:80]), (restarted, LATER[80:85])):
        assert {got.detail for got in await drive(each, traffic)} == {"learning"}


async def test_canned_answers_choose_the_local_judge_and_hit_as_often(start, provider):
    local = hit_rate(await drive(await start(), WARM_UP, key="sk-two"))
    worker = await start(judge="auto")
    assert hit_rate(await drive(worker, WARM_UP)) >= local - 0.02 > 0.3
    assert sum(b"<question>" in call.body for call in provider.calls) <= 5
    stats = worker.stats()
    assert {tenant["judge"] for tenant in stats["tenants"].values()} == {"local"}
    assert stats["advice"] is None and worker.matcher.problem is None


async def test_answers_that_vary_never_hit_under_the_local_judge_and_stats_say_why(start, provider):
    provider.answer = None
    worker = await start()
    assert not hit_rate(await drive(worker, WARM_UP[:250]))
    assert "--judge auto" in worker.stats()["advice"]


async def test_it_stops_when_answers_turn_unpredictable(start, desk):
    worker = await start(audit_rate=0.2)
    await drive(worker, WARM_UP)
    desk.answer_with(lambda question: f"Ticket {random.Random(question).randrange(10**9)}")
    assert hit_rate((await drive(worker, LATER[:250]))[-100:]) < 0.05
    assert worker.stats()["audits_wrong"] > 0


async def test_a_judge_function_that_sometimes_errs_is_outvoted(start, desk):
    desk.answer_with(lambda question: f"{topic_of(question)} {random.Random(question).random()}")
    chance = random.Random(0)

    def judge(question, stored, new):
        return stored.split()[0] == new.split()[0] and chance.random() > 0.1

    worker = await start(judge=judge)
    replies = await drive(worker, WARM_UP)
    assert hit_rate(replies[-150:]) > 0.3
    assert all(got.text.split()[0] == topic for got, (_, topic) in zip(replies, WARM_UP, strict=True))
    assert worker.stats()["judge_calls"] > 50
