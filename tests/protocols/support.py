"""Requests and replies for the tests, and the official SDKs as readers of a reply."""

import json
import warnings

import anthropic
import httpx2
import openai

from rehit.protocols.base import JSON_TYPE, Answer
from rehit.protocols.registry import api_named
from rehit.protocols.sse import SSE

HI = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "chat": {"model": "m", "messages": HI},
    "completions": {"model": "m", "prompt": "Hi"},
    "responses": {"model": "m", "input": HI},
    "messages": {"model": "m", "max_tokens": 9, "messages": HI},
    "embeddings": {"model": "m", "input": "Hi"},
}
TEXT_APIS = ("chat", "completions", "responses", "messages")
USAGE = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def parse(name, headers=None, ignore=(), **fields):
    return api_named(name).parse(json.dumps(REQUESTS[name] | fields).encode(), headers or {}, ignore)


def identity(name, **fields):
    query = parse(name, **fields)
    assert not query.bypass
    return query.identity


def read(name, reply, **fields):
    """Judge a plain reply, given as an object, or a stream, given as bytes."""
    if isinstance(reply, bytes):
        return api_named(name).read(parse(name, **{"stream": True} | fields), SSE.content_type, reply)
    return api_named(name).read(parse(name, **fields), JSON_TYPE, json.dumps(reply).encode())


def render(name, answer, **fields):
    assert isinstance(answer, Answer)
    rendered = api_named(name).render(parse(name, **fields), answer)
    return rendered and rendered[1]


def stream(*events):
    """An event's `type` is also its name."""
    blocks = []
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        blocks.append(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
    return "".join(blocks).encode()


def chunk(delta=None, finish=None, index=0, **extra):
    choices = [] if delta is None else [{"index": index, "delta": delta, "finish_reason": finish}]
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": choices,
    } | extra


def chat_reply(finish="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant"} | message, "finish_reason": finish}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": USAGE,
    }


def message_reply(*blocks, stop="end_turn"):
    envelope = {"id": "msg", "type": "message", "role": "assistant", "model": "m", "stop_sequence": None}
    usage = {"input_tokens": 5, "output_tokens": 7}
    return envelope | {"content": list(blocks), "stop_reason": stop, "usage": usage}


def response_reply(*items, status="completed"):
    envelope = {"id": "resp", "object": "response", "created_at": 1, "model": "m", "error": None}
    usage = {"input_tokens": 5, "output_tokens": 7, "total_tokens": 12}
    return envelope | {"status": status, "output": list(items), "usage": usage}


def output_message(*parts):
    return {
        "type": "message",
        "id": "msg",
        "role": "assistant",
        "status": "completed",
        "content": list(parts),
    }


def output_text(text, **extra):
    return {"type": "output_text", "text": text, "annotations": []} | extra


def client_of(name, *pieces, status=200):
    """An SDK client whose every call is answered by these pieces of a body."""

    def answer(request):
        content_type = JSON_TYPE if b"".join(pieces).startswith(b"{") else SSE.content_type
        return httpx2.Response(status, headers={"content-type": content_type}, content=iter(pieces))

    kind = anthropic.Anthropic if name == "messages" else openai.OpenAI
    http_client = httpx2.Client(transport=httpx2.MockTransport(answer))
    return kind(api_key="k", base_url="http://sdk.invalid", http_client=http_client, max_retries=0)


def accumulated(name, *pieces):
    """What the SDK's own accumulator makes of a stream."""
    with warnings.catch_warnings(action="ignore"):  # of unknown types, and that completions are old
        return _accumulated(name, client_of(name, *pieces))


def _accumulated(name, client):
    if name == "chat":
        with client.chat.completions.stream(**REQUESTS[name]) as events:
            events.until_done()
            final = events.current_completion_snapshot
    elif name == "responses":
        with client.responses.stream(**REQUESTS[name]) as events:
            final = events.get_final_response()
    elif name == "messages":
        with client.messages.stream(**REQUESTS[name]) as events:
            final = events.get_final_message()
    else:
        choices = [
            c for part in client.completions.create(**REQUESTS[name], stream=True) for c in part.choices
        ]
        text = "".join(choice.text for choice in choices)
        return {"choices": [{"text": text, "finish_reason": choices[-1].finish_reason}]}
    return final.model_dump()


def substance(name, reply):
    """What a caller acts on, less the empty fields and the SDK's own additions."""
    if name == "chat":
        return _bare([[c["message"], c["finish_reason"], c.get("logprobs")] for c in reply["choices"]])
    if name == "completions":
        return [[choice["text"], choice["finish_reason"]] for choice in reply["choices"]]
    if name == "responses":
        return _bare([reply["output"], reply["status"]])
    return _bare([reply["content"], reply["stop_reason"], reply["usage"]])


def _bare(value):
    if isinstance(value, dict):
        return {
            name: item if name == "input" else _bare(item)
            for name, item in value.items()
            if item not in (None, "", []) and name not in ("index", "parsed", "parsed_arguments")
        }
    return [_bare(item) for item in value] if isinstance(value, list) else value
