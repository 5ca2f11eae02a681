"""Streams as they arrive, as they break, and as callers share them."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.gateway import cache_status, chat_request, is_hit, text_of, wait_for
from tests.support.provider import Scripted, chat_chunk, chat_ending, chat_reply, event, streamed

HEL, LO = chat_chunk({"role": "assistant", "content": "Hel"}), chat_chunk({"content": "lo"})


@contextmanager
def opened(gateway, text="A", **fields):
    body = chat_request(text, stream=True, **fields)
    with gateway.client.stream(
        "POST", "/v1/chat/completions", json=body, headers={"authorization": "Bearer sk-one"}
    ) as reply:
        yield reply, reply.iter_raw()


def test_a_miss_is_relayed_before_the_upstream_ends_and_replayed_byte_for_byte(gateway, upstream):
    gate = threading.Event()
    rest = [
        chat_chunk({"role": "assistant", "content": "né"}, index=1),
        b": keep-alive\r\n\r\n",
        LO,
        chat_chunk({}, "stop", index=1),
        *chat_ending(),
    ]
    whole = b"".join(rest)
    split = whole.index("é".encode()) + 1
    upstream.script.append(streamed([HEL, gate, whole[:split], 0.01, whole[split:-9], 0.01, whole[-9:]]))
    with opened(gateway, n=2) as (reply, chunks):
        assert next(chunks) == HEL
        assert "stored" not in cache_status(reply)
        gate.set()
        assert b"".join(chunks) == whole
    again = gateway.ask("A", stream=True, n=2)
    assert is_hit(again)
    assert again.content == HEL + whole


@pytest.mark.parametrize("drop", [False, True])
def test_a_cut_stream_fails_visibly_and_is_not_stored(gateway, upstream, drop):
    upstream.script.append(streamed([HEL], drop=drop))
    got = []
    with opened(gateway) as (_, chunks), pytest.raises(httpx2.RemoteProtocolError):
        for chunk in chunks:
            got.append(chunk)
    assert got == [HEL]
    assert text_of(gateway.ask("A", stream=True)) == "answer 2"


def test_an_error_event_is_relayed_and_not_stored(gateway, upstream):
    chunks = [HEL, event({"error": {"message": "overloaded"}}), event("[DONE]")]
    upstream.script.append(streamed(chunks))
    assert gateway.ask("A", stream=True).content == b"".join(chunks)
    assert not is_hit(gateway.ask("A", stream=True))


def test_a_client_that_leaves_ends_the_call_and_leaves_no_fragment(gateway, upstream):
    upstream.script.append(streamed([HEL, threading.Event(), LO, *chat_ending()]))
    with opened(gateway) as (_, chunks):
        next(chunks)
    wait_for(lambda: upstream.abandoned)
    assert text_of(gateway.ask("A", stream=True)) == "answer 2"


def test_a_stream_left_open_after_its_ending_is_stored(gateway, upstream):
    upstream.script.append(streamed([HEL, *chat_ending(), threading.Event()]))
    assert text_of(gateway.ask("A", stream=True)) == "Hel"
    assert is_hit(gateway.ask("A", stream=True))


def test_a_late_joiner_gets_all_of_it_even_when_the_first_caller_leaves(gateway, upstream):
    gate = threading.Event()
    upstream.script.append(streamed([HEL, gate, LO, *chat_ending()], headers={"set-cookie": "__cf_bm=1"}))
    first = opened(gateway)
    _, first_chunks = first.__enter__()
    next(first_chunks)
    with opened(gateway) as (reply, chunks):
        assert cache_status(reply)["collapsed"]
        assert "set-cookie" not in reply.headers
        first.__exit__(None, None, None)
        threading.Timer(0.2, gate.set).start()
        assert b"".join(chunks) == b"".join([HEL, LO, *chat_ending()])
    gateway.client.cookies.clear()
    assert is_hit(gateway.ask("A", stream=True))
    assert len(upstream.calls) == 1


@pytest.mark.parametrize(
    "failure",
    [event({"error": {"message": "overloaded"}}), b"".join(chat_ending(finish_reason="content_filter"))],
    ids=["error", "filtered"],
)
def test_a_retry_does_not_join_a_stream_that_has_failed_and_is_still_open(gateway, upstream, failure):
    gate = threading.Event()
    upstream.script.append(streamed([HEL + failure, gate]))
    with opened(gateway) as (_, chunks):
        assert next(chunks) == HEL + failure
        with opened(gateway) as (retry, _):
            gate.set()
            assert "collapsed" not in cache_status(retry)
    assert len(upstream.calls) == 2


def test_fifty_equal_requests_make_one_call(gateway, upstream):
    upstream.gate = threading.Event()
    with ThreadPoolExecutor(50) as pool:
        futures = [pool.submit(gateway.ask, "A") for _ in range(50)]
        wait_for(lambda: upstream.calls)
        threading.Timer(0.3, upstream.gate.set).start()
        replies = [future.result() for future in futures]
    assert {text_of(reply) for reply in replies} == {"answer 1"}
    assert len(upstream.calls) == 1
    assert any("collapsed" in cache_status(reply) for reply in replies)


def test_two_tenants_at_the_same_moment_make_two_calls(gateway, upstream):
    upstream.gate = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(gateway.ask, "A", key=key) for key in ("sk-one", "sk-two")]
        wait_for(lambda: len(upstream.calls) == 2)
        upstream.gate.set()
    assert {text_of(future.result()) for future in futures} == {"answer 1", "answer 2"}


def test_a_purge_keeps_out_the_answer_in_flight_and_later_callers_do_not_join_it(gateway, upstream):
    gate = threading.Event()
    upstream.script.append(Scripted(chat_reply("before the purge"), gate=gate))
    tagged = {"rehit-tags": "doc"}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(gateway.ask, "A", tagged)
        wait_for(lambda: upstream.calls)
        gateway.purge(tag="doc")
        assert text_of(gateway.ask("A", tagged)) == "answer 2"
        gate.set()
        assert text_of(slow.result()) == "before the purge"
    assert "stored" not in cache_status(slow.result())
    assert text_of(gateway.ask("A", tagged)) == "answer 2"


def test_a_slow_client_holds_back_the_upstream_instead_of_filling_memory(gateway, upstream):
    chunk = chat_chunk({"content": "x" * 1_000_000})
    upstream.script.append(streamed([HEL, *[chunk] * 120, *chat_ending()]))
    with opened(gateway) as (_, chunks):
        size, seen = len(next(chunks)), []

        def has_stalled():
            seen.append(upstream.sent_bytes)
            return len(seen) > 50 and seen[-50] == seen[-1] > 30_000_000

        wait_for(has_stalled)
        assert upstream.sent_bytes < 90_000_000
        assert size + sum(map(len, chunks)) == upstream.sent_bytes
    assert gateway.stats()["entries"] == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_a_stream_finish_and_be_stored(start_gateway, provider, workers):
    gateway, gate = start_gateway("--upstream", provider.url, "--workers", workers), threading.Event()
    provider.script.append(streamed([HEL, gate, LO, *chat_ending()]))
    with opened(gateway) as (_, chunks):
        next(chunks)
        gateway.process.send_signal(signal.SIGTERM)
        threading.Timer(0.5, gate.set).start()
        assert b"".join(chunks).endswith(b"[DONE]\n\n")
    assert gateway.process.wait(60) == 0
    assert text_of(start_gateway("--upstream", provider.url).ask("A", stream=True)) == "Hello"


def test_workers_make_one_call_between_them(start_gateway, provider):
    gateway = start_gateway("--upstream", provider.url, "--workers", 3)
    provider.gate = threading.Event()
    embeddings = json.dumps({"model": "m", "input": ["A", "B"]}).encode()
    with ThreadPoolExecutor(40) as pool:
        chats = [pool.submit(gateway.ask, "A") for _ in range(20)]
        vectors = [pool.submit(gateway.post, "/v1/embeddings", embeddings) for _ in range(20)]
        wait_for(lambda: len(provider.calls) >= 2)
        threading.Timer(0.5, provider.gate.set).start()
    assert (
        len({future.result().content for future in chats})
        == len({future.result().content for future in vectors})
        == 1
    )
    assert len(provider.calls) == 2
    wait_for(lambda: gateway.stats()["requests"] == 40)
