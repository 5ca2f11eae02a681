"""Every path asks `decide`, so all of them must treat an entry alike."""

import asyncio
import json

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rehit.core.entry import Selector
from rehit.pipeline.exchange import Reply, Request, whole_body
from rehit.pipeline.options import PipelineOptions, RefreshOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.pipeline.reply import status
from rehit.replay.formats import Logged
from rehit.replay.traffic import Traffic
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from tests.support.gateway import chat_request

TTL = 100
OPTIONS = PipelineOptions(ttl=TTL, keep_stale=1000, refresh=RefreshOptions(tokens_per_hour=0))
CHAT = ("/v1/chat/completions", json.dumps(chat_request("A")).encode())
EMBEDDING = ("/v1/embeddings", b'{"model": "m", "input": "A"}')

ENTRY_STATES = {
    "usual": lambda entry: entry,
    "pinned": lambda entry: replace(entry, pinned=True),
    "unreadable": lambda entry: replace(entry, value=b"?", meta={}),
    "full of tags": lambda entry: replace(entry, tags=tuple(map(str, range(1000)))),
    "absent": None,
}
TIMED = ("max-age", "min-fresh", "max-stale", "stale-while-revalidate", "stale-if-error")
DIRECTIVES = st.sampled_from(["no-cache", "no-store", "only-if-cached", "max-stale"]) | st.builds(
    "{}={}".format, st.sampled_from(TIMED), st.sampled_from([0, 30, 80, 500])
)
CACHE_CONTROL = st.lists(DIRECTIVES, max_size=3).map(", ".join)
AGES = st.sampled_from([1, 50, 99, 101, 150, 400, 900])


class CountingUpstream:
    service = "counting"

    def __init__(self):
        self.num_calls, self.is_failing = 0, False

    async def send(self, call):
        self.num_calls += 1
        message = {"role": "assistant", "content": f"answer {self.num_calls}"}
        body = {
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "data": [{"index": 0, "embedding": [float(self.num_calls)]}],
        }
        headers = [(b"content-type", b"application/json")]
        return Reply(503 if self.is_failing else 200, headers, json.dumps(body).encode())


async def outcome(route, is_warm, state, age, cache_control, is_failing=False):
    """Stores an answer, puts its entry in a state, and reports what a later request does."""
    now, upstream = [1000.0], CountingUpstream()
    headers = [(b"authorization", b"Bearer sk-one")]
    request = Request("POST", route[0], "", [*headers, (b"cache-control", cache_control.encode())], route[1])
    with open_store("memory", StoreOptions(clock=lambda: now[0])) as store:
        pipeline = Pipeline(store, OPTIONS)
        await pipeline.handle(replace(request, headers=headers), upstream)
        await pipeline.handle(request, upstream)  # from now on, the fast path knows these bytes
        await pipeline.aclose()
        (entry,) = store.scan(Selector())
        store.delete([entry.key])
        if ENTRY_STATES[state]:
            store.put(ENTRY_STATES[state](entry))
        now[0] += age
        upstream.num_calls, upstream.is_failing = 0, is_failing

        pipeline = pipeline if is_warm else Pipeline(store, OPTIONS)
        begun = pipeline.begin(request, upstream)
        reply = begun if isinstance(begun, Reply) else await begun()
        await whole_body(reply)
        await pipeline.aclose()
        was_written = any(entry.created_at == now[0] for entry in store.scan(Selector()))
    member = status.parameters(reply.headers)
    member.pop("key", None)
    return (reply.status, member, upstream.num_calls, was_written), begun is reply


@settings(max_examples=300)
@given(st.sampled_from(list(ENTRY_STATES)), AGES, CACHE_CONTROL, st.booleans())
def test_the_fast_path_the_full_path_and_embeddings_agree(state, age, cache_control, is_failing):
    case = (state, age, cache_control, is_failing)
    fast, was_fast = asyncio.run(outcome(CHAT, True, *case))
    full, _ = asyncio.run(outcome(CHAT, False, *case))
    per_input, _ = asyncio.run(outcome(EMBEDDING, False, *case))
    assert fast == full == per_input
    _, member, num_calls, _ = full
    if member.get("detail") in ("exact", "pinned") and not num_calls:
        assert was_fast  # or this test would not reach the fast path


@given(st.booleans(), st.sampled_from([1, 50, 99]), CACHE_CONTROL.filter(lambda text: "fresh" not in text))
def test_replay_counts_a_hit_just_where_the_gateway_serves_one(is_stored, age, cache_control):
    (_, member, *_), _ = asyncio.run(
        outcome(CHAT, False, "usual" if is_stored else "absent", age, cache_control)
    )
    for path, body in (CHAT, EMBEDDING):
        traffic = Traffic(OPTIONS, 0)
        if is_stored:
            traffic.add(Logged(path, body, {}, time=1000.0))
        traffic.add(Logged(path, body, {"cache-control": cache_control}, time=1000.0 + age))
        (stream,) = traffic.layers.values()
        assert len(stream.uses) - stream.num_keys == ("hit" in member)


async def test_an_expired_entry_says_so_on_every_api():
    for route in (CHAT, EMBEDDING):
        (_, member, *_), _ = await outcome(route, False, "usual", TTL + 1, "")
        assert member["detail"] == "expired"
