import pytest

from rehit.admin.purging import purge
from rehit.admin.stats import read_stats
from rehit.core.prices import Price
from rehit.pipeline.options import RefreshOptions
from tests.support.provider import Scripted


def control(directives):
    return {"cache-control": directives}


@pytest.mark.parametrize("memory_bytes", [0, 10**7])
@pytest.mark.parametrize(("options", "headers"), [({"ttl": 60}, {}), ({}, {"rehit-ttl": "60"})])
async def test_neither_hits_nor_promotion_renew_a_life(rig, memory_bytes, options, headers):
    await rig.start(memory_bytes, **options).ask(headers=headers)
    rig.start(memory_bytes, **options)
    outcomes = []
    for step in (30, 29, 2):
        rig.now += step
        outcomes.append(await rig.ask())
    assert outcomes == [("hit", "exact", "answer 1")] * 2 + [("miss", "expired", "answer 2")]


async def test_age_and_the_callers_own_limits(rig):
    await rig.start(ttl=100).ask()
    rig.now += 50
    assert (await rig.ask(headers=control("max-age=60")))[0] == "hit"
    assert (b"age", b"50") in rig.reply.headers
    assert await rig.ask(headers=control("min-fresh=60, only-if-cached")) == ("", None, None)
    assert await rig.ask(headers=control("max-age=40")) == ("request", "too-old", "answer 2")
    assert await rig.ask(headers=control("max-age=0")) == ("request", "too-old", "answer 3")
    rig.now += 130
    assert await rig.ask(headers=control("max-stale=60")) == ("hit", "stale", "answer 3")
    assert await rig.ask(headers=control("max-stale=20")) == ("miss", "expired", "answer 4")


async def test_stale_while_revalidate_serves_the_old_answer_and_fetches_one_new(rig):
    await rig.start(ttl=10).ask()
    rig.now += 15
    for _ in range(3):
        assert await rig.ask(headers=control("stale-while-revalidate=10")) == ("hit", "stale", "answer 1")
    await rig.settle()
    assert await rig.ask() == ("hit", "exact", "answer 2")
    rig.now += 25
    assert await rig.ask(headers=control("stale-while-revalidate=10")) == ("miss", "expired", "answer 3")


@pytest.mark.parametrize(
    ("status", "grace", "served"), [(503, 10, True), (503, 2, False), (429, 10, False), (None, 10, True)]
)
async def test_stale_if_error(rig, status, grace, served):
    await rig.start(ttl=10).ask()
    rig.now += 15
    if status:
        rig.provider.script.append(Scripted({"error": {"message": "no"}}, status))
    else:
        rig.provider.close()
    outcome = await rig.ask(headers=control(f"stale-if-error={grace}"))
    assert outcome == (("hit", "stale", "answer 1") if served else ("miss", "expired", None))
    assert read_stats(rig.store)["requests"] == 2


async def test_stale_embeddings(rig):
    body = {"model": "m", "input": "A"}
    await rig.start(ttl=10).post("/v1/embeddings", body)
    rig.now += 15
    rig.provider.script.append(Scripted({"error": {"message": "no"}}, 503))
    assert (await rig.post("/v1/embeddings", body, control("stale-if-error=10")))[:2] == ("hit", "stale")
    assert (await rig.post("/v1/embeddings", body, control("stale-while-revalidate=10")))[:2] == (
        "hit",
        "stale",
    )
    await rig.settle()
    assert (await rig.post("/v1/embeddings", body))[:2] == ("hit", "exact")


async def test_a_pinned_answer_neither_expires_nor_is_replaced(rig):
    await rig.start(ttl=10).ask()
    key = dict(rig.reply.headers)[b"cache-status"].decode().split('"')[1]
    rig.store.set_pinned(key, True)
    await rig.ask(headers=control("no-cache"))
    rig.now += 10**6
    assert await rig.ask() == ("hit", "pinned", "answer 1")
    assert purge(rig.store, key=key) == {"answer": 1}


async def make_popular(rig, text, key="sk-one"):
    for _ in range(3):
        assert (await rig.ask(text, key=key))[0] == "hit"
    await rig.settle()


async def test_a_popular_entry_is_renewed_ahead_within_the_limit(rig):
    rig.start(ttl=100, refresh=RefreshOptions(min_hits=3, ahead=0.2, tokens_per_hour=20))
    for text in "ABC":
        await rig.ask(text)
    rig.now += 90
    await make_popular(rig, "A")
    await make_popular(rig, "B")
    await rig.ask("C")
    assert rig.provider.calls[-1].headers["authorization"] == "Bearer sk-one"
    rig.now += 20
    assert [(await rig.ask(text))[0] for text in "ABC"] == ["hit", "miss", "miss"]
    assert read_stats(rig.store)["background_calls"] == {"refresh": 1}


@pytest.mark.parametrize(("prices", "calls"), [({}, 1), ({"m": Price(1e6)}, 1), ({"m": Price(1)}, 2)])
async def test_a_limit_on_money_renews_only_what_is_known_to_fit(rig, prices, calls):
    await rig.start(ttl=100, prices=prices, refresh=RefreshOptions(3, 0.2, money_per_hour=1)).ask()
    rig.now += 90
    await make_popular(rig, "A")
    assert len(rig.provider.calls) == calls


async def test_a_limit_on_money_knows_list_prices(rig):
    rig.provider.version = "gpt-4o"
    await rig.start(ttl=100, refresh=RefreshOptions(3, 0.2, money_per_hour=1)).ask()
    rig.now += 90
    await make_popular(rig, "A")
    assert len(rig.provider.calls) == 2
