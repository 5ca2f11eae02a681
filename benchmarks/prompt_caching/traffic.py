"""Kinds of traffic. Each yields request bodies."""

from benchmarks.prompt_caching.provider import CachingProvider, Clock, call_for
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from rehit.upstreams.prompt_caching.upstream import PromptCaching

TURN_TOKENS = 100
DOCUMENT_TOKENS = 100 * TURN_TOKENS


def text(name, num_tokens):
    return (f"{name} " * num_tokens * 4)[: num_tokens * 4]


def request(system, *contents):
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)
    ]
    return {"model": "claude-sonnet-5", "max_tokens": 100, "system": system, "messages": turns}


def chat(name="chat", num_turns=20):
    """The question and the answer are each a hundredth of the document."""
    contents = [text(f"{name} message {number}", TURN_TOKENS) for number in range(2 * num_turns)]
    for turn in range(num_turns):
        yield request(text(name, DOCUMENT_TOKENS), *contents[: 2 * turn + 1])


def chats_at_once(count=30):
    for requests in zip(*(chat(f"chat {number}") for number in range(count)), strict=True):
        yield from requests


def questions(count=20):
    for number in range(count):
        yield request(text("manual", DOCUMENT_TOKENS), text(f"question {number}", TURN_TOKENS))


def one_offs(count=200):
    for number in range(count):
        yield from chat(f"one-off {number}", 1)


def pairs(count=200):
    for number in range(count):
        yield from chat(f"pair {number}", 2)


def always_marked(bodies):
    """What a caller gets by asking the provider to cache every prompt."""
    return (body | {"cache_control": {"type": "ephemeral"}} for body in bodies)


async def relative_cost(bodies, gap_seconds=2.0, after=()):
    """The input cost through the gateway's planner, over the cost without caching. `after` is sent first."""
    clock = Clock()
    provider = CachingProvider(clock)
    with open_store("memory", StoreOptions(clock=clock)) as store:
        upstream = PromptCaching(provider, store)
        for batch in (after, bodies):
            provider.cost = provider.plain_cost = 0
            for body in batch:
                clock.now += gap_seconds
                num_sent = len(provider.bodies)
                reply = await upstream.send(call_for(body, clock))
                assert (reply.status, len(provider.bodies)) == (200, num_sent + 1), reply.body
        await upstream.aclose()
    return provider.cost / provider.plain_cost
