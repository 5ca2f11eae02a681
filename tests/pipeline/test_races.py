"""What happens to an entry while the upstream is still answering."""

import asyncio
import threading

import pytest

from rehit.admin.purging import purge
from rehit.pipeline.lookup.version_history import CONFIRMING_ANSWERS
from tests.support.provider import Scripted, chat_reply, event, streamed

EMBEDDINGS = "/v1/embeddings"
REFRESH = {"cache-control": "no-cache"}


async def held(rig, request, reply=None):
    """Starts the request, and returns what lets the upstream answer it."""
    gate, before = threading.Event(), len(rig.provider.calls)
    if reply is None:
        rig.provider.gate = gate
    else:
        reply.gate = gate
        rig.provider.script.append(reply)
    task = asyncio.create_task(request)
    while len(rig.provider.calls) == before:
        await asyncio.sleep(0.002)

    def release():
        gate.set()
        return task

    return release


async def test_a_tag_added_during_a_refresh_stays(rig):
    await rig.start().ask()
    release = await held(rig, rig.ask(headers=REFRESH), Scripted(chat_reply("new")))
    await rig.ask(headers={"rehit-tags": "b"})
    await release()
    assert purge(rig.store, tag="b") == {"answer": 1}


@pytest.mark.parametrize("memory_bytes", [0, 10**7])
async def test_a_slow_answer_does_not_replace_a_later_one(rig, memory_bytes):
    release = await held(
        rig.start(memory_bytes), rig.ask(headers={"rehit-tags": "a"}), Scripted(chat_reply("slow"))
    )
    await rig.ask(headers=REFRESH)
    await release()
    assert await rig.ask() == ("hit", "exact", "answer 2")
    assert purge(rig.store, tag="a") == {"answer": 1}


async def test_a_slow_answer_of_a_retired_version_is_not_served(rig):
    rig.start().provider.version = "v1"
    await rig.ask("first")
    release = await held(rig, rig.ask(), Scripted(chat_reply("slow", model="v1")))
    rig.provider.version = "v2"
    for number in range(CONFIRMING_ANSWERS):
        await rig.ask(str(number))
    await release()
    assert [(await rig.ask(text))[0] for text in ("0", "A")] == ["hit", "miss"]


async def test_a_joiner_does_not_inherit_the_refusal_of_a_field_it_never_sent(rig):
    refusal = Scripted({"error": {"message": "no such tier"}}, 400)
    release = await held(rig.start(), rig.ask(service_tier="bogus"), refusal)
    joiner = asyncio.create_task(rig.ask())
    await asyncio.sleep(0.01)
    assert (await release())[2] is None
    assert (await joiner)[2] == "answer 2"


async def test_a_caller_who_joins_while_the_entry_is_written_adds_its_tags(rig, monkeypatch):
    put, writing, may_write = rig.start().store.aput_many, asyncio.Event(), asyncio.Event()

    async def slow_put(entries):
        writing.set()
        await may_write.wait()
        return await put(entries)

    monkeypatch.setattr(rig.store, "aput_many", slow_put)
    first = asyncio.create_task(rig.ask())
    await writing.wait()
    joiner = asyncio.create_task(rig.ask(headers={"rehit-tags": "doc"}))
    await asyncio.sleep(0)
    may_write.set()
    assert await first == await joiner
    assert purge(rig.store, tag="doc") == {"answer": 1}


async def test_a_refreshed_embedding_keeps_its_tags(rig):
    body = {"model": "m", "input": "A"}
    await rig.start().post(EMBEDDINGS, body, {"rehit-tags": "doc"})
    await rig.post(EMBEDDINGS, body, REFRESH)
    assert purge(rig.store, tag="doc") == {"embedding": 1}


async def test_a_purge_of_a_joiners_tag_keeps_out_the_embedding_in_flight(rig):
    body = {"model": "m", "input": "A"}
    release = await held(rig.start(), rig.post(EMBEDDINGS, body))
    joiner = asyncio.create_task(rig.post(EMBEDDINGS, body, {"rehit-tags": "doc"}))
    await asyncio.sleep(0.01)
    rig.now += 1
    purge(rig.store, tag="doc")
    await asyncio.gather(release(), joiner)
    rig.store.flush()
    assert (await rig.post(EMBEDDINGS, body))[0] == "miss"


async def test_vectors_of_two_versions_never_share_a_reply_even_if_none_retires(rig):
    rig.start(retire_versions=False).provider.version = "v1"
    await rig.post(EMBEDDINGS, {"model": "m", "input": "A"})
    rig.provider.version = "v2"
    await rig.post(EMBEDDINGS, {"model": "m", "input": ["A", "B"]})
    assert [call.json["input"] for call in rig.provider.calls[1:]] == [["B"], ["A"]]


async def test_text_that_looks_like_a_streams_ending_does_not_end_it(rig):
    body = {"model": "m", "max_tokens": 9, "stream": True, "messages": [{"role": "user", "content": "A"}]}
    rig.start().provider.answer = lambda _: "word"
    stream = (await rig.post("/v1/messages", body))[2].replace(b'"word"', b'"message_stop"')
    cut = stream.index(b"event: content_block_stop")
    pings = [step for _ in range(30) for step in (event({"type": "ping"}, "ping"), 0.002)]
    rig.provider.script.append(streamed([stream[:cut], *pings, stream[cut:]]))
    assert (await rig.post("/v1/messages", body, REFRESH))[2].endswith(stream[cut:])


async def test_processes_do_not_queue_for_an_answer_that_cannot_be_stored(rig):
    pipelines = [rig.start(leases=True).pipeline for _ in range(3)]

    async def ask(pipeline):
        rig.pipeline = pipeline
        return await rig.ask()

    release = await held(rig, ask(pipelines[0]), Scripted({"error": {"message": "no"}}, 500))
    rig.provider.gate = threading.Event()
    waiters = asyncio.gather(*map(ask, pipelines[1:]))
    await asyncio.sleep(0.2)
    await release()
    async with asyncio.timeout(60):
        while len(rig.provider.calls) < 3:
            await asyncio.sleep(0.01)
    rig.provider.gate.set()
    assert all(text for _, _, text in await waiters)
