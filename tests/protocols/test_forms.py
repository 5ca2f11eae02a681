"""A stream answers a plain request, and the reverse, only where nothing is lost."""

import json

import pytest

from rehit.protocols.base import Answer
from rehit.protocols.registry import find_api
from rehit.protocols.sse import parse_events
from tests.protocols.support import (
    USAGE,
    WITH_USAGE,
    accumulated,
    chat_reply,
    chunk,
    message_reply,
    output_message,
    output_text,
    read,
    render,
    response_reply,
    stream,
    substance,
)

CALLS = [
    {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": '{"a": "é"}'}}
    for name in ("f", "g")
]
LOGPROBS = {"content": [{"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}]}
CITATION = {"type": "char_location", "cited_text": "x", "document_index": 0}
REASONING_USAGE = USAGE | {"completion_tokens_details": {"reasoning_tokens": 40}}


def with_choice(reply, **fields):
    return reply | {"choices": [reply["choices"][0] | fields]}


def chunks_of(body):
    return [json.loads(data) for _, data in parse_events(body)[:-1]]


def plain_from(*chunks, finish="stop"):
    answer = read("chat", stream(*chunks, chunk({}, finish), chunk(usage=USAGE), "[DONE]"), **WITH_USAGE)
    body = render("chat", answer)
    return body and json.loads(body)


def block_stream(block, *deltas, stop="end_turn"):
    return stream(
        {"type": "message_start", "message": message_reply(stop=None)},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "ping"},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": stop},
            "usage": {"output_tokens": 9, "input_tokens": None},
        },
        {"type": "message_stop"},
    )


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("chat", chat_reply("tool_calls", content=None, tool_calls=CALLS)),
        ("chat", chat_reply(content="Hi", reasoning_content="hm", extra_content={"signature": "s"})),
        ("chat", chat_reply(content=None, refusal="No")),
        ("chat", with_choice(chat_reply(content="Hi"), logprobs=LOGPROBS, stop_reason=7) | {"new": [1]}),
        (
            "completions",
            {"id": "c", "choices": [{"index": 0, "text": "Hi", "finish_reason": "length"}], "usage": USAGE},
        ),
        (
            "messages",
            message_reply(
                {"type": "thinking", "thinking": "hm", "signature": "sig"},
                {"type": "redacted_thinking", "data": "xyz"},
                {"type": "text", "text": "Hi", "citations": [CITATION]},
                {"type": "tomorrows_block", "payload": [1]},
                {"type": "tool_use", "id": "t", "name": "f", "input": {"b": 10**30, "a": None}},
                stop="tool_use",
            ),
        ),
        (
            "responses",
            response_reply(
                {
                    "type": "reasoning",
                    "id": "r",
                    "encrypted_content": "e",
                    "summary": [{"type": "summary_text", "text": "hm"}],
                },
                output_message(output_text("Hi", annotations=[{"type": "file_path", "file_id": "f"}])),
                {"type": "function_call", "id": "fc", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "tomorrows_item", "id": "x", "payload": [1]},
            ),
        ),
    ],
)
def test_plain_to_stream_and_back(name, reply):
    body = render(name, read(name, reply), **WITH_USAGE)
    assert substance(name, accumulated(name, body)) == substance(name, reply)
    again = json.loads(render(name, read(name, body, **WITH_USAGE)))
    assert substance(name, again) == substance(name, reply)
    assert all(again[field] == reply[field] for field in reply if field != "choices")


def test_parallel_calls_in_interleaved_pieces():
    openings = [
        call | {"index": i, "function": call["function"] | {"arguments": ""}} for i, call in enumerate(CALLS)
    ]
    pieces = [{"index": i, "function": {"arguments": text}} for text in ('{"a": ', '"é"}') for i in (1, 0)]
    reply = plain_from(*(chunk({"tool_calls": [p]}) for p in openings + pieces), finish="tool_calls")
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": None, "tool_calls": CALLS}


@pytest.mark.parametrize("number", [{}, {"index": 0}])
def test_calls_without_numbers_of_their_own_stay_apart(number):
    reply = plain_from(*(chunk({"tool_calls": [call | number]}) for call in CALLS))
    assert reply["choices"][0]["message"]["tool_calls"] == CALLS


def test_interleaved_choices_and_a_character_split_between_chunks():
    pieces = [(1, "b"), (0, "\ud83d"), (1, "B"), (0, "\ude00")]
    reply = plain_from(*(chunk({"content": text}, index=i) for i, text in pieces), chunk({}, "length", 1))
    assert [(c["message"]["content"], c["finish_reason"]) for c in reply["choices"]] == [
        ("😀", "stop"),
        ("bB", "length"),
    ]


@pytest.mark.parametrize("delta", [{"new_text": "ha"}, {"token_ids": [5]}, {"audio": {"data": "AAAA"}}])
def test_an_unknown_field_in_pieces_is_not_guessed_at(delta):
    assert plain_from(chunk({"content": "a"} | delta), chunk({"content": "b"} | delta)) is None


def test_an_infinite_logprob_survives():
    piece = chunk({"content": "a"})
    piece["choices"][0]["logprobs"] = {"content": [{"logprob": float("-inf")}]}
    assert plain_from(piece)["choices"][0]["logprobs"] == piece["choices"][0]["logprobs"]


def test_a_reply_without_usage_answers_no_form_that_promises_it():
    answer = read("chat", stream(chunk({"content": "Hi"}, "stop"), "[DONE]"))
    assert render("chat", answer, stream=True) == answer.body
    assert render("chat", answer) is render("chat", answer, **WITH_USAGE) is None
    plain = read("chat", chat_reply(content="Hi") | {"usage": None})
    assert render("chat", plain, **WITH_USAGE) is None
    assert render("chat", plain, stream=True)


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (chat_reply(content="Hi") | {"usage": REASONING_USAGE}, {}),
        (stream(chunk({"content": "Hi"}, "stop"), chunk(usage=REASONING_USAGE), "[DONE]"), WITH_USAGE),
    ],
)
def test_a_usage_chunk_comes_only_on_request(reply, fields):
    answer = read("chat", reply, **fields)
    counted = [c for c in chunks_of(render("chat", answer, **WITH_USAGE)) if c.get("usage")]
    assert [(c["choices"], c["usage"]) for c in counted] == [([], REASONING_USAGE)]
    assert all(c["choices"] and "usage" not in c for c in chunks_of(render("chat", answer, stream=True)))


def test_usage_on_the_finishing_chunk_answers_every_form():
    answer = read("chat", stream(chunk({"content": "Hi"}, "stop", usage=USAGE), "[DONE]"))
    assert chunks_of(render("chat", answer, **WITH_USAGE))[-1] == chunk(usage=USAGE)
    assert json.loads(render("chat", answer))["usage"] == USAGE


def test_sound_is_not_converted():
    assert render("chat", read("chat", chat_reply(audio={"id": "a", "data": "AAAA"})), stream=True) is None


def test_message_usage_is_cumulative():
    answer = read(
        "messages", block_stream({"type": "text", "text": ""}, {"type": "text_delta", "text": "Hi"})
    )
    assert json.loads(render("messages", answer))["usage"] == {"input_tokens": 5, "output_tokens": 9}


@pytest.mark.parametrize(
    "body",
    [
        block_stream({"type": "tomorrows_block"}, {"type": "tomorrows_delta", "x": 1}),
        block_stream(
            {"type": "tool_use", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"a'},
            stop="max_tokens",
        ),
    ],
)
def test_a_message_stream_that_has_no_plain_form_answers_only_streams(body):
    answer = read("messages", body)
    assert render("messages", answer, stream=True) == body
    assert render("messages", answer) is None


def test_an_unstored_response_does_not_answer_a_caller_who_may_continue_from_its_id():
    reply = response_reply(output_message(output_text("Hi")))
    assert render("responses", read("responses", reply, store=False)) is None
    assert json.loads(render("responses", read("responses", reply), store=False)) == reply


def test_response_items_that_the_last_event_omits_are_recovered():
    item = output_message(output_text("Hi"))
    body = stream(
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response_reply()},
    )
    assert json.loads(render("responses", read("responses", body)))["output"] == [item]


def test_recorded_exchanges(shared_data):
    num_converted = 0
    for line in (shared_data / "exchanges.jsonl").read_text().splitlines():
        row = json.loads(line)
        api, body = find_api("POST", row["path"]), row["body"].encode()
        query = api.parse(json.dumps(row["request"]).encode(), {})
        answer = api.read(query, row["content_type"], body)
        is_cacheable = row["status"] == 200 and not query.bypass and isinstance(answer, Answer)
        is_chained = "previous_response_id" in row["request"]  # the labels predate the caching of chains
        assert is_cacheable == (row["cacheable"] or is_chained), row["name"]
        if not is_cacheable or api.name == "embeddings":
            continue
        assert api.render(query, answer) == (row["content_type"], body)
        assert api.is_ending(body) == query.stream, row["name"]
        other = api.parse(json.dumps(row["request"] | {"stream": not query.stream}).encode(), {})
        assert other.identity == query.identity
        converted = api.render(other, answer)
        assert (converted is None) == (answer.usage is None), row["name"]
        if converted:
            streamed, plain = (body, converted[1]) if query.stream else (converted[1], body)
            ours, theirs = json.loads(plain), accumulated(api.name, streamed)
            assert _comparable(api.name, ours) == _comparable(api.name, theirs), row["name"]
            num_converted += 1
    assert num_converted > 20


def _comparable(name, reply):
    """The OpenAI SDK also joins labels that a server repeats on every chunk."""
    for choice in reply["choices"] if name == "chat" else ():
        message = choice["message"]
        for owner in (message, *(message.get("reasoning_details") or ())):
            for label in ("role", "channel", "format"):
                owner.pop(label, None)
    return substance(name, reply)
