"""Hung calls, slow replies and large requests hold up nobody else, and leave nothing in memory."""

import asyncio
import gc
import json
import threading
import time

import pytest

from rehit.pipeline.exchange import Request, whole_body
from rehit.pipeline.options import Exclusion
from rehit.protocols import json_text
from rehit.protocols.base import BadRequest
from rehit.protocols.ignore import IgnoreRule
from tests.support.gateway import chat_request
from tests.support.provider import Scripted, chat_reply

CHAT = "/v1/chat/completions"
REQUESTS = [
    (CHAT, chat_request("A")),
    (CHAT, chat_request("A", stream=True)),
    ("/v1/embeddings", {"model": "e", "input": ["A", "B"]}),
]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


async def leave(task):
    await asyncio.sleep(0.05)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


@pytest.mark.parametrize(("path", "body"), REQUESTS)
@pytest.mark.parametrize("leases", [False, True])
async def test_a_retry_gets_a_call_of_its_own_while_others_wait_on_a_hung_one(rig, path, body, leases):
    rig.start(leases=leases)
    rig.provider.script.append(Scripted(gate=threading.Event()))
    first, other = (asyncio.create_task(rig.post(path, body)) for _ in range(2))
    await until(lambda: rig.provider.calls)
    await leave(first)
    *_, retried = await asyncio.wait_for(rig.post(path, body), 60)
    assert (rig.reply.status, len(rig.provider.calls)) == (200, 2)
    if path == CHAT:
        assert (await asyncio.wait_for(other, 60))[2] == retried
    await leave(other)
    await rig.pipeline.background.drain(0)


@pytest.mark.parametrize(("path", "body"), REQUESTS)
async def test_a_call_that_hangs_in_another_process_blocks_no_retry_and_no_stream(rig, path, body):
    rig.provider.script.append(Scripted(gate=threading.Event()))
    hanging = rig.start(leases=True).pipeline
    hung = asyncio.create_task(rig.post(path, body))
    await until(lambda: rig.provider.calls)
    rig.start(leases=True)
    if not body.get("stream"):
        await leave(asyncio.create_task(rig.post(path, body)))
    await asyncio.wait_for(rig.post(path, body), 60)
    assert (rig.reply.status, hung.done()) == (200, False)
    await leave(hung)
    for pipeline in (hanging, rig.pipeline):
        await pipeline.background.drain(0)


async def test_blank_lines_reach_the_client_while_the_upstream_works(rig):
    done, answer = threading.Event(), json.dumps(chat_reply("late")).encode()
    rig.start().provider.script.append(Scripted([b"\n", done, answer]))
    headers = [(b"authorization", b"Bearer sk-one")]
    request = Request("POST", CHAT, "", headers, json.dumps(chat_request("A")).encode())
    reply = await asyncio.wait_for(rig.pipeline.handle(request, rig.upstream), 60)
    assert await anext(aiter(reply.body)) == b"\n"
    done.set()
    assert await whole_body(reply) == answer
    assert await rig.ask("A") == ("hit", "exact", "late")


@pytest.mark.parametrize(
    ("path", "body", "script"),
    [(*asked, script) for asked in REQUESTS for script in ("answer", "error", "break")]
    + [(*REQUESTS[0], "leave")],
)
async def test_a_request_is_freed_without_the_collector(rig, path, body, script):
    rig.start()
    scripted = {
        "error": Scripted({"error": {}}, 500),
        "break": Scripted([b"{"], drop=True),
        "leave": Scripted(gate=threading.Event()),
    }
    rig.provider.script.extend([scripted[script]] if script in scripted else [])
    gc.collect()
    gc.disable()
    try:
        asked = asyncio.create_task(rig.post(path, {**body, "marker": "only in this test"}))
        await until(lambda: rig.provider.calls)
        await (leave(asked) if script == "leave" else asked)
        asked = rig.reply = None
        await rig.settle()
        await until(
            lambda: not any(type(held) is Request and b"only in" in held.body for held in gc.get_objects())
        )
    finally:
        gc.enable()


async def test_a_large_request_is_parsed_off_the_event_loop_and_still_hits(rig):
    threads = []
    rig.start(exclude=[lambda body, answer: threads.append(threading.current_thread())])
    assert [(await rig.ask("word " * 100_000))[0] for _ in range(2)] == ["miss", "hit"]
    assert threads[0] is not threading.current_thread()


async def test_an_email_pattern_on_a_long_run_of_hex_stalls_nothing(rig):
    email, digits = r"[\w.+-]+@[\w-]+\.[\w.]+", "3f" * 100_000
    rig.start(exclude=[Exclusion(pattern="x" + email)], ignore=[IgnoreRule(pattern=email, roles=("user",))])
    began = time.process_time()
    asked = [await rig.ask(f"{digits} @ {name}@example.com") for name in ("ann", "bob", "xavier")]
    assert [outcome for outcome, *_ in asked] == ["miss", "hit", "bypass"]
    assert time.process_time() - began < 10  # backtracking takes minutes


def test_millions_of_values_are_refused_unparsed_and_the_same_inside_a_text_are_not():
    with pytest.raises(BadRequest, match="objects and arrays") as refusal:
        json_text.load_request(b'{"a\\"":[' + b"{}," * 1_000_000 + b"{}]}")
    assert refusal.value.status == 413
    value = {"a": '\\"{},' * 1_100_000, "b": ["\\"]}
    assert json_text.load_request(json.dumps(value).encode()) == (value, True)


def test_a_long_reply_is_read_and_written_in_pieces_with_the_same_result():
    rows = [{"index": index, "embedding": [index / 7] * 5000} for index in range(20)]
    for reply in ({"data": rows}, {"object": "list", "data": rows, "text": "a" * 2_000_000, "n": {"m": 1}}):
        assert json_text.loads(json.dumps(reply).encode()) == reply
        assert json_text.dumps_with_rows(reply, "data", iter(rows)) == json_text.dumps(reply)
