import random

import pytest

from benchmarks.routing import mooncake
from rehit.core.entry import Scope, Selector
from rehit.pipeline.exchange import Call, Request
from tests.upstreams.routing.support import chat

SYSTEM = "Follow the house rules. " * 400


def history(name, turn):
    return [f"{name} says {number}" for number in range(2 * turn + 1)]


async def converse(fleets, order):
    """The share of follow-up turns that stayed, and each replica's conversations."""
    homes, turns, stays, pick = {}, {}, [], random.Random(0)
    for name in order:
        turn = turns[name] = turns.get(name, -1) + 1
        replica = await pick.choice(fleets).ask(SYSTEM, *history(name, turn))
        if turn:
            stays.append(replica == homes[name])
        homes[name] = replica
    return sum(stays) / len(stays), [list(homes.values()).count(r.number) for r in fleets[0].replicas]


async def test_round_robin(make_fleet):
    fleet = make_fleet(3, "round-robin")
    assert [await fleet.ask(SYSTEM, "Hi") for _ in range(6)] == [0, 1, 2, 0, 1, 2]


async def test_least_loaded_counts_a_stream_until_it_closes(make_fleet):
    fleet = make_fleet(2, "least-loaded")
    busy = await fleet.ask(SYSTEM, "Hi", stays_open=True)
    assert {await fleet.ask(SYSTEM, "Hi") for _ in range(5)} == {1 - busy}
    assert sorted(fleet.column("in_flight")) == [0, 1]


@pytest.mark.parametrize("count", [2, 3, 4, 8])
@pytest.mark.parametrize("arrange", [list, sorted, lambda order: random.Random(1).sample(order, len(order))])
async def test_a_shared_system_prompt_spreads_while_conversations_stay(make_fleet, count, arrange):
    stayed, conversations = await converse([make_fleet(count)], arrange(list(range(10 * count)) * 4))
    assert stayed == 1
    assert min(conversations) >= 6 and max(conversations) <= 13


async def test_a_dozen_conversations_reach_every_replica(make_fleet):
    _, conversations = await converse([make_fleet(4)], list(range(12)) * 2)
    assert min(conversations) >= 2


async def test_conversations_stay_across_gateways(make_fleet):
    fleets = [make_fleet(4, is_shared=True) for _ in range(3)]
    stayed, conversations = await converse(fleets, list(range(40)) * 4)
    assert stayed >= 0.9
    assert max(conversations) <= 16


async def test_questions_about_a_document_go_to_one_replica(make_fleet):
    fleet, homes = make_fleet(3), {}
    for number in range(120):
        document = f"Document {number % 6}. " * 200
        replica = await fleet.ask("Be brief", f"{document} Question {number}")
        assert homes.setdefault(document, replica) == replica
    assert fleet.column("requests") == [40, 40, 40]
    assert min(fleet.column("prefix_share")) > 0.8


async def test_a_little_used_document_is_not_copied_to_an_idle_replica(make_fleet):
    fleet = make_fleet(2)
    assert {await fleet.ask(SYSTEM, *history(name, turn)) for name in "abc" for turn in range(5)} == {0}
    assert await fleet.ask("Another document", "Hi") == 1


async def test_a_warmed_prefix_is_not_one_endless_conversation(make_fleet):
    fleet = make_fleet(2)
    await fleet.ask(SYSTEM, "Example")
    for number in range(40):
        await fleet.ask(SYSTEM, "Example", "Its answer", f"Question {number}")
    assert max(fleet.column("requests")) <= 25


async def test_a_conversation_leaves_a_swamped_replica(make_fleet):
    fleet = make_fleet(2)
    replicas = [await fleet.ask(SYSTEM, *history("a", turn), stays_open=True) for turn in range(12)]
    assert replicas == [0] * 9 + [1] * 3


@pytest.mark.parametrize("other", [Scope("b"), Scope("a", "other namespace")])
async def test_another_tenants_prefix_draws_nothing(make_fleet, other):
    fleet = make_fleet(2, is_shared=True)
    first = await fleet.ask(SYSTEM, "Hi", scope=Scope("a"))
    assert await fleet.ask(SYSTEM, "Hi", "Hello", "Why?", scope=other) != first


async def test_no_store_leaves_no_prefix(make_fleet):
    fleet = make_fleet(2, is_shared=True)
    first = await fleet.ask(SYSTEM, "Hi", scope=Scope(may_store=False))
    assert not list(fleet.store.scan(Selector()))
    assert await fleet.ask(SYSTEM, "Hi", "Hello", "Why?") != first


@pytest.mark.parametrize(
    ("selector", "is_forgotten"),
    [
        (Selector(), True),
        (Selector(tenant="a"), True),
        (Selector(namespace="n", model="m"), True),
        (Selector(tags=("t",)), True),
        (Selector(tenant="b"), False),
        (Selector(tenant="a", tags=("other",)), False),
    ],
)
@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_purge_erases_the_prefixes_that_it_picks(make_fleet, selector, is_forgotten, is_shared):
    fleet, scope = make_fleet(2, is_shared=is_shared), Scope("a", "n", ("t",))
    first = await fleet.ask(SYSTEM, "Hi", scope=scope)
    fleet.store.purge(selector)
    assert (await fleet.ask(SYSTEM, "Hi", "Hello", "Why?", scope=scope) != first) == is_forgotten


async def test_a_call_that_began_before_a_purge_leaves_no_prefix(make_fleet):
    fleet = make_fleet(2)
    call = fleet.call(chat(SYSTEM, "Hi"))
    fleet.store.purge(Selector())
    assert await fleet.send(call) != await fleet.ask(SYSTEM, "Hi")


async def test_state_is_sought_where_it_was_made(make_fleet):
    fleet = make_fleet(3, "round-robin")
    for _ in range(3):
        await fleet.send(fleet.call({"input": "Hi"}, "responses"))
    continued = fleet.call({"input": "Go on", "previous_response_id": "resp_1"}, "responses")
    fetched = Call(Request("GET", "/v1/responses/resp_1", "", [], b""), Scope())
    assert [await fleet.send(call) for call in (continued, fetched, continued)] == [1, 1, 1]
    step = fleet.call({"inputs": [], "parameters": {"sequence_id": 7}}, "kserve")
    assert len({await fleet.send(step) for _ in range(4)}) == 1


async def test_a_production_trace(shared_data):
    rows = mooncake.read_trace(shared_data / "traces" / "mooncake_conversation.jsonl.gz")[:1500]
    ours, round_robin = [await mooncake.simulate(rows, policy) for policy in ("cache-aware", "round-robin")]
    assert ours.hits >= 3 * round_robin.hits
    assert ours.busiest <= 1.3 and ours.stayed >= 0.9
