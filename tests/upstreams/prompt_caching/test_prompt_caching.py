import asyncio
import json
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.prompt_caching import traffic
from benchmarks.prompt_caching.provider import CachingProvider, Clock, call_for
from benchmarks.prompt_caching.traffic import relative_cost, request, text
from rehit.core.entry import Scope, Selector
from rehit.pipeline.exchange import Reply
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from rehit.upstreams.prompt_caching.options import PromptCacheOptions
from rehit.upstreams.prompt_caching.upstream import PromptCaching
from tests.support.gateway import Gateway
from tests.support.provider import Provider, Scripted

DOCUMENT = text("document", 5000)
MARK = {"cache_control": {"type": "ephemeral"}}


class Rig:
    def __init__(self, store, clock):
        self.store, self.clock, self.provider = store, clock, CachingProvider(clock)
        self.upstream = PromptCaching(self.provider, store)

    async def is_changed(self, body, scope=None, api_name="messages"):
        self.clock.now += 1
        call = call_for(body, self.clock, scope, api_name)
        self.reply = await self.upstream.send(call)
        return self.provider.bodies[-1] != call.request.body


@pytest.fixture
def rig():
    clock = Clock()
    with open_store("memory", StoreOptions(clock=clock)) as store:
        yield Rig(store, clock)


def chats(count, num_turns):
    return chain.from_iterable(traffic.chat(f"chat {number}", num_turns) for number in range(count))


async def test_a_chat_over_a_document_costs_a_quarter():
    assert await relative_cost(traffic.chat()) <= 0.25
    assert await relative_cost(traffic.chats_at_once(12)) <= 0.25


async def test_separate_questions_cache_the_document_and_not_themselves():
    assert await relative_cost(traffic.questions()) <= 0.22


async def test_traffic_that_never_repeats_costs_no_more():
    assert await relative_cost(traffic.one_offs(30)) == 1
    assert await relative_cost(traffic.one_offs(150), after=chats(30, 3)) <= 1.02


async def test_it_learns_whether_a_turn_will_be_followed():
    assert await relative_cost(traffic.chat("last", 2), after=chats(30, 2)) < 0.7
    assert await relative_cost(chats(40, 2)) < 1


async def test_slow_chats_get_the_long_lifetime_and_slower_ones_nothing():
    assert await relative_cost(traffic.chat(), gap_seconds=600) < 0.4
    assert await relative_cost(traffic.chat(), gap_seconds=4000) == 1


async def test_a_turn_of_more_blocks_than_the_provider_looks_back():
    results = [[{"type": "text", "text": f"result {turn} {n}"} for n in range(30)] for turn in range(19)]
    assert await relative_cost(request(DOCUMENT, *results[: 2 * n + 1]) for n in range(10)) < 0.4


async def test_a_changing_start_is_never_marked(rig):
    for number in range(5):
        assert not await rig.is_changed(request(f"Time: {number} {DOCUMENT}", "Hi"))


async def test_a_short_prompt_is_left_alone(rig):
    for number in range(3):
        assert not await rig.is_changed(request("Be brief", f"Hi {number}"))
    assert PromptCacheOptions().min_tokens_of("claude-opus-4-5-20251101") == 4096
    assert PromptCacheOptions(min_tokens={"claude*": 7}).min_tokens_of("claude-opus-4-5") == 7


@pytest.mark.parametrize(
    "body",
    [
        request(DOCUMENT, "Hi") | MARK,
        request(DOCUMENT, [{"type": "text", "text": "Hi"} | MARK]),
        request(DOCUMENT, [{"type": "tool_result", "content": [{"type": "text", "text": "Hi"} | MARK]}]),
        request(DOCUMENT, "Hi") | {"tools": [{"name": "f"} | MARK]},
    ],
)
async def test_the_callers_own_breakpoints_are_left_alone(rig, body):
    assert not any([await rig.is_changed(body) for _ in range(3)])


async def test_only_breakpoints_are_added(rig):
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {"z": 10**30, "cache_control": "\ud800"}}
    body = request(DOCUMENT, "Hi", [use], "Go on")
    assert [await rig.is_changed(body) for _ in range(2)] == [False, True]
    body["messages"][-1]["content"] = [{"type": "text", "text": "Go on"} | MARK]
    assert json.dumps(json.loads(rig.provider.bodies[-1])) == json.dumps(body)


async def test_tenants_no_store_and_purges(rig):
    body, tagged = request(DOCUMENT, "Hi"), Scope("a", tags=("t",))
    assert not await rig.is_changed(body, Scope("a", may_store=False))
    assert not await rig.is_changed(body, tagged)
    assert not await rig.is_changed(body, Scope("b"))
    assert not await rig.is_changed(body, Scope("a", may_store=False))
    rig.store.purge(Selector(tags=("t",)))
    assert not await rig.is_changed(body, tagged)
    assert await rig.is_changed(body, Scope("b"))


async def test_an_upstream_that_refuses_breakpoints_still_answers(rig):
    async def send(call):
        rig.provider.bodies.append(call.request.body)
        return Reply(400 if b"cache_control" in call.request.body else 200, [], b"{}")

    rig.provider.send = send
    for body in traffic.chat(num_turns=5):
        assert not await rig.is_changed(body)
        assert rig.reply.status == 200
    assert len(rig.provider.bodies) == 6


async def test_it_stops_paying_for_writes_that_are_never_read(rig):
    for body in traffic.chat():
        rig.provider.entries.clear()
        is_changed = await rig.is_changed(body)
    assert not is_changed
    assert rig.provider.cost < 1.07 * rig.provider.plain_cost


async def test_a_burst_pays_for_one_write(rig):
    async def send(call):
        rig.provider.bodies.append(call.request.body)
        await asyncio.sleep(0)
        return Reply(200, [], b"{}")

    rig.provider.send = send
    await asyncio.gather(*(rig.upstream.send(call_for(body, rig.clock)) for body in traffic.questions(9)))
    assert sum(b"cache_control" in body for body in rig.provider.bodies) == 1


@pytest.mark.parametrize(
    ("api_name", "field", "kind"), [("chat", "messages", "text"), ("responses", "input", "input_text")]
)
async def test_openai_models_that_take_breakpoints(rig, api_name, field, kind):
    async def send(call):
        rig.provider.bodies.append(call.request.body)
        return Reply(200, [], b"{}")

    rig.provider.send = send
    for model, expected in (("gpt-4o", [False, False]), ("gpt-5.6-sol", [False, True])):
        turns = [[{"role": "system", "content": DOCUMENT}, {"role": "user", "content": q}] for q in "ab"]
        assert [
            await rig.is_changed({"model": model, field: t}, api_name=api_name) for t in turns
        ] == expected
    part = {"type": kind, "text": DOCUMENT, "prompt_cache_breakpoint": {"mode": "explicit"}}
    assert json.loads(rig.provider.bodies[-1])[field] == [{"role": "system", "content": [part]}, turns[1][1]]


BLOCKS = st.sampled_from(
    [{"type": "text", "text": t} for t in ("", "a", "b", DOCUMENT)] + [{"type": "thinking", "thinking": "hm"}]
)


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 1, 400, 4000]), st.integers(0, 9), st.lists(BLOCKS, max_size=3)),
        max_size=25,
    )
)
def test_the_provider_accepts_every_placement(steps):
    async def run():
        clock, contents = Clock(), []
        with open_store("memory", StoreOptions(clock=clock)) as store:
            rig = Rig(store, clock)
            for gap, num_kept, blocks in steps:
                clock.now += gap
                contents = [*contents[:num_kept], blocks]
                await rig.is_changed(request(DOCUMENT, *contents))
            assert len(rig.provider.bodies) == len(steps)

    asyncio.run(run())


def test_stats_count_the_providers_cache_at_its_real_price(tmp_path):
    config = '[prices."claude*"]\ninput = 1\ncache_read = 0.1\ncache_write = 1.25\n'
    rules = CachingProvider(Clock())

    class Billed(list):
        """A script whose next reply is billed by the rules."""

        def __bool__(self):
            return True

        def popleft(self):
            usage = rules.bill(provider.calls[-1].json)
            return Scripted(
                {"content": [{"type": "text", "text": "OK"}], "stop_reason": "end_turn", "usage": usage}
            )

    with (
        Provider() as provider,
        Gateway(tmp_path, "--upstream", provider.url, "--prompt-caching", "auto", config=config) as gateway,
    ):
        provider.script = Billed()
        for body in traffic.chat():
            assert gateway.post("/v1/messages", body).status_code == 200
        stats = gateway.stats()
    assert rules.cost <= 0.25 * rules.plain_cost
    assert stats["money_spent"] == pytest.approx(rules.cost / 1e6)
    assert stats["provider_cache"]["money_saved"] == pytest.approx((rules.plain_cost - rules.cost) / 1e6)
