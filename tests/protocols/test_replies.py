"""Which replies may be stored, what they cost, and how errors look."""

import json

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.prices import Usage
from rehit.protocols.base import Answer, Unstorable
from rehit.protocols.registry import api_named
from rehit.protocols.sse import parse_events
from tests.protocols.support import (
    REQUESTS,
    TEXT_APIS,
    USAGE,
    WITH_USAGE,
    accumulated,
    chat_reply,
    chunk,
    client_of,
    message_reply,
    output_message,
    output_text,
    parse,
    read,
    render,
    response_reply,
    stream,
    substance,
)
from tests.protocols.test_keys import VALUES

TEXT = {"type": "text", "text": "Hi"}
HEL = chunk({"role": "assistant", "content": "Hel"})
STOP = chunk({}, "stop")
OPENING = {"type": "message_start", "message": message_reply(stop=None)}
CUT_SHORT = response_reply(output_message(output_text("Hel")), status="incomplete")


def whole_stream(name):
    return render(name, api_named(name).compose(parse(name), "Héllo\n\ndata: [DONE]\n\n"), **WITH_USAGE)


@pytest.mark.parametrize(
    ("name", "reply", "reason"),
    [
        ("chat", {"error": {"message": "no"}}, "error"),
        ("chat", {"hello": 1}, "malformed"),
        ("chat", [], "malformed"),
        ("chat", chat_reply() | {"choices": []}, "empty"),
        ("chat", chat_reply(content=" \n"), "empty"),
        ("chat", chat_reply("length", content=None, reasoning_content="hm", tool_calls=[]), "empty"),
        ("chat", chat_reply(None, content="Hi"), "unfinished"),
        ("chat", chat_reply("abort", content="Hi"), "unfinished"),
        ("chat", chat_reply("error", content="Hi"), "error"),
        ("chat", b"", "cut"),
        ("chat", stream(HEL), "cut"),
        ("chat", stream(HEL, STOP), "unfinished"),
        ("chat", stream(HEL, "[DONE]"), "unfinished"),
        ("chat", stream(HEL, STOP, {"error": {"code": 400}}, "[DONE]"), "error"),
        ("chat", stream(HEL) + b"event: error\ndata: oops\n\n", "error"),
        ("chat", stream(HEL, chunk({"content": "b"}, index=1), STOP, "[DONE]"), "unfinished"),
        ("chat", stream(HEL, "{", STOP, "[DONE]"), "malformed"),
        ("chat", stream(HEL, "[DONE]", STOP), "malformed"),
        ("completions", {"choices": [{"text": "", "finish_reason": "stop"}]}, "empty"),
        ("responses", response_reply(status="failed"), "error"),
        ("responses", CUT_SHORT, "unfinished"),
        ("responses", response_reply({"type": "clock_call"}), "hosted-tool"),
        ("responses", response_reply({"type": "reasoning"}, output_message(output_text(""))), "empty"),
        ("responses", stream({"type": "response.incomplete", "response": CUT_SHORT}), "unfinished"),
        ("responses", stream({"type": "response.failed", "response": response_reply()}), "error"),
        ("responses", stream({"type": "error", "message": "no"}), "error"),
        ("messages", {"type": "error", "error": {"type": "overloaded_error"}}, "error"),
        ("messages", message_reply(), "empty"),
        ("messages", message_reply({"type": "thinking", "thinking": "hm"}, stop="max_tokens"), "empty"),
        ("messages", message_reply(TEXT, stop="pause_turn"), "unfinished"),
        ("messages", message_reply(TEXT, stop="schema_enforcement_failed"), "unfinished"),
        ("messages", stream(OPENING, {"type": "error", "error": {"type": "api_error"}}), "error"),
        ("messages", stream(OPENING, {"type": "message_stop"}), "unfinished"),
    ],
)
def test_unfit_replies(name, reply, reason):
    assert read(name, reply).reason == reason


def test_a_stream_is_cut_while_a_choice_or_the_usage_is_owed():
    assert read("chat", stream(HEL, STOP), n=2).reason == "cut"
    assert read("chat", stream(HEL, STOP), **WITH_USAGE).reason == "cut"


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("chat", chat_reply(content=None, refusal="No")),
        ("chat", chat_reply("length", content='{"a":')),
        ("chat", chat_reply(content="\ud83d")),
        ("responses", response_reply(output_message({"type": "refusal", "refusal": "No"}))),
        ("messages", message_reply(stop="refusal")),
        ("messages", message_reply(TEXT, stop="max_tokens")),
    ],
)
def test_refusals_and_token_limits_are_answers(name, reply):
    answer = read(name, reply)
    assert (answer.usage, answer.version) == (Usage(5, 7), "m")


@pytest.mark.parametrize("name", TEXT_APIS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_stream_that_stops_at_any_byte_is_not_stored(name, newline):
    api, query = api_named(name), parse(name, **WITH_USAGE)
    body = whole_stream(name).replace(b"\n", newline)
    assert isinstance(api.read(query, "text/event-stream", body), Answer)
    assert api.is_ending(body)
    for size in range(len(body) - len(newline) + 1):
        is_only_done_missing = name in ("chat", "completions") and size > body.rindex(b"}")
        outcome = api.read(query, "text/event-stream", body[:size])
        assert outcome.reason == "cut" or (is_only_done_missing and outcome.reason == "unfinished")
        assert not api.is_ending(body[:size])


@pytest.mark.parametrize("name", TEXT_APIS)
@given(data=st.data())
def test_an_sdk_reads_a_stream_split_at_any_byte(name, data):
    body = whole_stream(name)
    cut = data.draw(st.integers(0, len(body)))
    plain = json.loads(render(name, read(name, body, **WITH_USAGE)))
    assert substance(name, accumulated(name, body[:cut], body[cut:])) == substance(name, plain)


def test_a_last_event_longer_than_the_tail_is_an_ending():
    body = render(
        "responses", read("responses", response_reply(output_message(output_text("x" * 99_999)))), stream=True
    )
    assert api_named("responses").is_ending(body[-65536:])


@pytest.mark.parametrize("name", [*TEXT_APIS, "embeddings"])
@given(value=VALUES, other=VALUES)
def test_reading_and_rendering_never_raise(name, value, other):
    api = api_named(name)
    reply = dict.fromkeys(("choices", "content", "output", "data"), value) | {"usage": other}
    for body in (json.dumps(reply).encode(), stream(reply, "[DONE]")):
        assert isinstance(api.read(parse(name, stream=True), "", body), Unstorable)
        for form in ("json", "stream"):
            api.render(parse(name, stream=form == "json"), Answer(body=body, content_type="", form=form))


def test_a_plain_reply_to_a_streaming_call_is_stored_as_plain():
    body = json.dumps(chat_reply(content="Hi")).encode()
    assert api_named("chat").read(parse("chat", stream=True), "application/json", body).form == "json"


def test_event_grammar():
    body = b"\xef\xbb\xbf: note\n\n\nevent:a\r\ndata: 1\rdata:  2\nid: 3\n\n\n\n"
    body += b"data: \xe2\x80\xa8\n\ndata: lost\n"
    assert parse_events(body) == [(b"a", b"1\n 2"), (b"", b"\xe2\x80\xa8")]


def test_cached_tokens_mean_the_same_for_every_provider():
    openai_usage, anthropic_usage = api_named("chat").usage, api_named("messages").usage
    expected = Usage(input=20, output=1, cache_read=80)
    details = {"cached_tokens": 80}
    assert (
        openai_usage({"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": details})
        == expected
    )
    assert (
        openai_usage({"input_tokens": 100, "output_tokens": 1, "input_tokens_details": details}) == expected
    )
    assert (
        openai_usage({"prompt_tokens": 100, "completion_tokens": 1, "prompt_cache_hit_tokens": 80})
        == expected
    )
    assert (
        anthropic_usage({"input_tokens": 20, "output_tokens": 1, "cache_read_input_tokens": 80}) == expected
    )


def test_cache_writes_and_missing_counts():
    openai_usage, anthropic_usage = api_named("chat").usage, api_named("messages").usage
    written = {"cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 4}}
    assert anthropic_usage({"input_tokens": 1} | written) == Usage(1, 0, 0, 5, 4)
    assert openai_usage(USAGE | {"prompt_tokens_details": {"cache_write_tokens": 4}}) == Usage(1, 7, 0, 4)
    assert openai_usage(USAGE | {"prompt_tokens_details": None, "total_tokens": 20}) == Usage(5, 15)
    assert openai_usage({}) is anthropic_usage(None) is None


def test_the_sdks_read_error_bodies():
    client = client_of("chat", api_named("chat").error_body(400, "Why"), status=400)
    with pytest.raises(openai.BadRequestError, match="Why") as caught:
        client.chat.completions.create(**REQUESTS["chat"])
    assert caught.value.type == "invalid_request_error"
    client = client_of("messages", api_named("messages").error_body(413, "Why"), status=413)
    with pytest.raises(anthropic.APIStatusError, match="Why") as caught:
        client.messages.create(**REQUESTS["messages"])
    assert caught.value.body["error"]["type"] == "request_too_large"
