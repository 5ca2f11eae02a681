import asyncio
import threading
import time

import pytest

from rehit.core.entry import Scope, Selector
from rehit.pipeline.exchange import Call, Request, UpstreamError
from tests.support.gateway import Gateway, is_hit, text_of, wait_for
from tests.support.provider import Provider
from tests.upstreams.routing.support import chat, until

BROKE = UpstreamError("broke off")


@pytest.mark.parametrize(
    "fault",
    [
        {"is_down": True},
        {"status": 503},
        {"status": 500},
        {"status": 429},
        {"pieces": [BROKE]},
        {"pieces": []},
    ],
)
async def test_a_call_moves_before_its_first_byte(make_fleet, fault):
    fleet = make_fleet(2)
    vars(fleet.replicas[0]).update(fault)
    assert await fleet.ask("Be brief", "Hi") == 1
    assert len(fleet.replicas[0].calls) == 1
    assert fleet.column("in_flight") == [0, 0]
    assert all(body.is_closed for body in fleet.replicas[0].bodies)


async def test_a_call_stays_after_its_first_byte(make_fleet):
    fleet, received = make_fleet(2), []
    fleet.replicas[0].pieces = [b"Hel", BROKE]
    reply = await fleet.router.send(fleet.call(chat("Be brief", "Hi")))
    with pytest.raises(UpstreamError):
        async for chunk in reply.body:
            received.append(chunk)
    await reply.body.aclose()
    assert (received, fleet.replicas[1].calls, fleet.column("in_flight")) == ([b"Hel"], [], [0, 0])


async def test_the_callers_own_error_is_not_tried_elsewhere(make_fleet):
    fleet = make_fleet(2)
    fleet.replicas[0].status = 400
    assert await fleet.ask("Be brief", "Hi") == 0


@pytest.mark.parametrize("is_cached_route", [False, True])
async def test_what_may_have_effects_moves_only_if_it_never_arrived(make_fleet, is_cached_route):
    fleet = make_fleet(3, "round-robin")
    fleet.replicas[0].is_down, fleet.replicas[1].status = True, 503
    call = Call(Request("POST", "/v1/files", "", [], b""), Scope())
    if is_cached_route:
        call = fleet.call({"input": "Hi", "conversation": "c"}, "responses")
    assert (await fleet.router.send(call)).status == 503
    assert [len(replica.calls) for replica in fleet.replicas] == [1, 1, 0]


async def test_when_all_fail_the_caller_sees_why(make_fleet):
    fleet = make_fleet(5)
    for replica in fleet.replicas:
        replica.status = 503
    assert (await fleet.router.send(fleet.call(chat("a", "Hi")))).status == 503
    assert sum(fleet.column("requests")) == 3
    for replica in fleet.replicas:
        replica.is_down = True
    with pytest.raises(UpstreamError, match="cannot be reached"):
        await fleet.ask("b", "Hi")
    fleet.replicas[3].is_down, fleet.replicas[3].status = False, 200
    assert await fleet.ask("c", "Hi") == 3


async def test_a_call_that_breaks_replicas_reaches_only_three(make_fleet):
    fleet = make_fleet(6)
    fleet.replicas[0].is_down = True
    for replica in fleet.replicas:
        replica.pieces = [BROKE]
    reply = await fleet.router.send(fleet.call(chat("a", "Hi")))
    with pytest.raises(UpstreamError, match="broke off"):
        await anext(reply.body)
    assert sum(len(replica.bodies) for replica in fleet.replicas) == 3


async def test_a_cancelled_call_is_no_load(make_fleet):
    fleet = make_fleet(2)
    fleet.replicas[0].is_frozen = True
    task = asyncio.create_task(fleet.ask("Be brief", "Hi"))
    await until(lambda: fleet.column("in_flight") == [1, 0])
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert (fleet.column("in_flight"), fleet.column("failures")) == ([0, 0], [0, 0])


async def test_health_checks_take_a_replica_out_and_bring_it_back_empty(make_fleet):
    fleet = make_fleet(2, interval=0.01)
    assert await fleet.ask("A long document. " * 99, "Hi") == 0
    fleet.replicas[0].is_down = True
    await until(lambda: fleet.column("healthy") == [False, True])
    assert {await fleet.ask("Other", f"Hi {number}") for number in range(3)} == {1}
    assert len(fleet.replicas[0].calls) == 1
    fleet.replicas[0].is_down = False
    await until(lambda: fleet.column("healthy") == [True, True])
    await fleet.ask("A long document. " * 99, "Hi")
    assert fleet.column("prefix_share")[0] == 0
    assert 0 in {await fleet.ask(f"New {number}", "Hi") for number in range(9)}


async def test_calls_that_wait_on_a_frozen_replica_move(make_fleet):
    fleet = make_fleet(2, interval=0.01)
    fleet.replicas[0].is_frozen = True
    assert await fleet.ask("Be brief", "Hi") == 1
    assert (len(fleet.replicas[0].calls), fleet.column("in_flight")) == (1, [0, 0])


async def test_a_call_on_a_replica_that_was_only_busy_finishes_there(make_fleet):
    fleet = make_fleet(2, interval=0.01)
    busy, other = fleet.replicas
    busy.is_frozen, send = True, other.send

    async def as_slow(call):
        reply = await send(call)
        if call.request.path != "/health":
            await asyncio.Event().wait()
        return reply

    other.send = as_slow
    asked = asyncio.create_task(fleet.ask("A long document", "Hi"))
    await until(lambda: other.calls)
    busy.thawed.set()
    assert (await asked, len(busy.calls), fleet.column("in_flight")) == (0, 1, [0, 0])


@pytest.mark.parametrize(
    "header",
    [
        (b"retry-after", b"30"),
        (b"retry-after-ms", b"30000"),
        (b"retry-after", b"Fri, 01 Jan 2100 00:00:00 GMT"),
    ],
)
async def test_retry_after_keeps_that_tenant_from_that_replica(make_fleet, monkeypatch, header):
    fleet = make_fleet(2, "round-robin")
    limited = fleet.replicas[0]
    limited.status, limited.headers = 429, [header]
    assert ({await fleet.ask("a", "Hi") for _ in range(6)}, len(limited.calls)) == ({1}, 1)
    limited.status = 200
    assert {await fleet.ask("a", "Hi", scope=Scope(tenant="other")) for _ in range(2)} == {0, 1}
    later = time.monotonic() + 601
    monkeypatch.setattr("rehit.upstreams.routing.replica.monotonic", lambda: later)
    assert {await fleet.ask("a", "Hi") for _ in range(2)} == {0, 1}


async def test_a_stored_response_is_found_after_a_restart_and_after_a_purge(make_fleet):
    before = make_fleet(3, "round-robin")
    for _ in range(3):
        await before.send(before.call({"input": "Hi"}, "responses"))
    await before.router.aclose()
    continued = before.call({"input": "Go on", "previous_response_id": "resp_2"}, "responses")
    after = make_fleet(3, "round-robin")
    assert (await after.send(continued), after.column("requests")) == (2, [0, 0, 1])
    after.store.purge(Selector())
    after.replicas[0].status, after.replicas[1].is_down = 404, True
    assert await after.send(continued) == 2


async def test_a_note_that_waits_for_the_store_holds_up_no_other_call(make_fleet, monkeypatch):
    fleet, threads = make_fleet(2, is_shared=True), []
    put_many = fleet.store.put_many

    def watched(entries):
        threads.append(threading.current_thread())
        return put_many(entries)

    monkeypatch.setattr(fleet.store, "_writes_through", True)
    monkeypatch.setattr(fleet.store, "put_many", watched)
    await fleet.ask("Be brief", "Hi")
    await make_fleet(2, is_shared=True).ask("Be brief", "Hi", "Hello", "Why?")
    assert len(threads) == 3
    assert threading.current_thread() not in threads


def test_through_the_gateway(tmp_path):
    with Provider() as first, Provider() as second:
        first.answer, second.answer = (lambda _: "first"), (lambda _: "second")
        upstreams = ("--upstream", first.url, "--upstream", second.url)
        with Gateway(tmp_path, *upstreams, config="[health_check]\ninterval = 0.05\n") as gateway:

            def ask(name, *contents):
                return gateway.post("/v1/chat/completions", chat(name * 2000, *contents) | {"stream": True})

            assert [text_of(ask(name, "Hi")) for name in "ab"] == ["first", "second"]
            assert [text_of(ask(name, "Hi", "Hello", "Why?")) for name in "ba"] == ["second", "first"]
            first.close()
            assert is_hit(ask("a", "Hi"))
            assert text_of(ask("a", "Hi", "Hello", "How?")) == "second"
            wait_for(lambda: [replica["healthy"] for replica in gateway.stats()["replicas"]] == [False, True])
