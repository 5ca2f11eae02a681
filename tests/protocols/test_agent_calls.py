"""Responses chains, replies that expire, a stream's usage, and llama.cpp's dialects, through the pipeline."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.protocols.generic.expiring_urls import usable_until
from rehit.protocols.openai.stream_usage import UsageFilter, takes_usage_option
from rehit.protocols.registry import api_named
from rehit.upstreams.http import HttpUpstream
from tests.protocols.support import (
    HI,
    USAGE,
    chunk,
    output_message,
    output_text,
    parse,
    read,
    response_reply,
    stream,
)
from tests.support.provider import Scripted, streamed

CHAT = "/v1/chat/completions"
NOW = datetime(2030, 1, 1, tzinfo=UTC).timestamp()


async def test_a_rerun_of_a_chain_hits_all_the_way(rig):
    def reply(number):
        return Scripted(
            response_reply(output_message(output_text("Yes")) | {"id": f"msg_{number}"})
            | {"id": f"resp_{number}"}
        )

    async def run(question):
        first = json.loads((await rig.post("/v1/responses", {"model": "m", "input": question}))[2])
        by_id = {"previous_response_id": first["id"], "input": "More"}
        by_item = {"input": [{"type": "item_reference", "id": first["output"][0]["id"]}, *HI]}
        return [(await rig.post("/v1/responses", {"model": "m"} | step))[0] for step in (by_id, by_item)]

    rig.start().provider.script += map(reply, range(6))
    assert [await run(question) for question in "AAB"] == [["miss"] * 2, ["hit"] * 2, ["miss"] * 2]
    assert (await rig.post("/v1/responses", {"input": "A", "conversation": "c"}))[:2] == (
        "bypass",
        "stateful",
    )


def test_a_chained_question_is_not_matched_as_if_it_stood_alone():
    assert (
        api_named("responses").conversation(parse("responses", previous_response_id="resp_1")).is_agent_turn
    )


async def test_tool_search_over_the_requests_own_tools_is_cached(rig):
    tools = [{"type": "tool_search"}, {"type": "function", "name": "weather", "defer_loading": True}]
    search = {"type": "tool_search_call", "execution": "server", "arguments": {"paths": ["weather"]}}
    found = {"type": "tool_search_output", "execution": "server", "tools": tools[1:]}
    call = {"type": "function_call", "name": "weather", "call_id": "c", "arguments": "{}"}
    rig.start().provider.script.append(Scripted(response_reply(search, found, call)))
    request = {"model": "m", "input": "Hi", "tools": tools}
    assert [(await rig.post("/v1/responses", request))[0] for _ in range(2)] == ["miss", "hit"]
    request["tools"] = [*tools, {"type": "mcp", "server_label": "x", "defer_loading": True}]
    assert (await rig.post("/v1/responses", request))[:2] == ("bypass", "hosted-tool")


@pytest.mark.parametrize(
    ("query_string", "seconds"),
    [
        ("se=2030-01-01T02%3A00%3A00Z&ske=2030-01-02T00%3A00%3A00Z&sig=x", 7140),
        ("X-Amz-Date=20291231T235900Z&X-Amz-Expires=160", 90),
        ("X-Goog-Date=20300101T000000Z&X-Goog-Expires=900", 840),
        (f"Expires={NOW + 700:.0f}", 640),
        ("", 3540),
        ("se=2029-01-01", 0),
        ("se=soon", 0),
    ],
)
def test_a_url_says_when_it_expires(query_string, seconds):
    assert usable_until(f"https://images.example/a.png?{query_string}", NOW) == NOW + seconds


async def test_an_image_behind_a_url_lives_no_longer_than_the_url(rig):
    async def draw(seconds_later, **headers):
        rig.now += seconds_later
        rig.provider.script.append(
            Scripted({"data": [{"url": f"https://a.example/?Expires={rig.now + 600:.0f}"}]})
        )
        outcome = await rig.post(
            "/v1/images/generations", {"prompt": "A cat"}, {"rehit-sample": "1"} | headers
        )
        rig.provider.script.clear()
        return outcome[0]

    rig.start()
    assert [await draw(0), await draw(500), await draw(100, **{"cache-control": "max-stale"})] == [
        "miss",
        "hit",
        "miss",
    ]


@pytest.mark.parametrize(
    ("service", "query_string", "is_asked"),
    [
        ("https://api.openai.com", "", True),
        ("https://mine.openai.azure.com", "api-version=2025-04-01-preview", True),
        ("https://mine.openai.azure.com", "api-version=2024-02-01", False),
        ("https://api.mistral.ai", "", False),
        ("https://api.openai.com.example", "", False),
    ],
)
def test_where_usage_is_known_to_be_safe_to_ask_for(service, query_string, is_asked):
    assert takes_usage_option(service, query_string) == is_asked


@given(st.lists(st.integers(0, 700), max_size=9), st.text())
def test_the_usage_is_withheld_however_the_stream_is_split(cuts, text):
    chunks = [chunk({"content": text + '"usage": null,'}), chunk({}, "stop")]
    body = stream(*(one | {"usage": None} for one in chunks), chunk(usage=USAGE), "[DONE]")
    cuts, usage_filter = sorted({0, *cuts}), UsageFilter()
    passed = b"".join(
        usage_filter.feed(body[start:end]) for start, end in zip(cuts, [*cuts[1:], None], strict=True)
    )
    assert (passed + usage_filter.flush(), json.loads(usage_filter.withheld)) == (
        stream(*chunks, "[DONE]"),
        USAGE,
    )


@pytest.fixture
async def openai_rig(rig):
    await rig.upstream.aclose()
    rig.upstream = HttpUpstream(rig.provider.url, "https://api.openai.com")
    return rig.start()


async def test_openais_default_stream_saves_tokens_and_answers_a_plain_call(openai_rig):
    rig, request = openai_rig, {"model": "m", "messages": HI, "stream": True}
    (_, _, first), (outcome, _, second) = [await rig.post(CHAT, request) for _ in range(2)]
    assert (outcome, second, b"usage" in first) == ("hit", first, False)
    usage = json.loads((await rig.post(CHAT, request | {"stream": False}))[2])["usage"]
    with_usage = (await rig.post(CHAT, request | {"stream_options": {"include_usage": True}}))[2]
    assert (usage["total_tokens"], with_usage.count(b'"total_tokens"')) == (15, 1)
    assert [call.json["stream_options"] for call in rig.provider.calls] == [{"include_usage": True}]


async def test_a_refusal_of_the_usage_option_is_not_the_clients_problem(openai_rig):
    openai_rig.provider.script.append(Scripted({"error": {"message": "Unknown: stream_options"}}, 400))
    await openai_rig.ask(stream=True)
    assert openai_rig.reply.status == 200 and "stream_options" not in openai_rig.provider.calls[1].json


def test_mistrals_thinking_does_not_hide_its_answer():
    thinking = chunk({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]})
    said, ending = [chunk({"content": piece}) for piece in ("Ye", "s")], (chunk({}, "stop"), "[DONE]")
    assert api_named("chat").answer_text(read("chat", stream(thinking, *said, *ending))) == "Yes"
    assert read("chat", stream(chunk({"content": ""}), thinking, *ending)).reason == "empty"


async def test_llama_cpps_native_stream_is_delivered(rig):
    body = stream({"index": 0, "content": "Hi", "stop": False}, {"index": 0, "content": "", "stop": True})
    rig.start().provider.script.append(streamed([body]))
    assert (await rig.post("/completions", {"prompt": "Hi", "stream": True}))[2] == body


async def test_llama_cpps_responses_stream_is_stored(rig):
    item = output_message(output_text("Hi"))
    body = stream(
        {"type": "response.created", "response": {"id": "resp", "status": "in_progress"}},
        {"type": "response.output_text.delta", "item_id": "msg", "delta": "Hi"},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response_reply(item)},
    )
    rig.start().provider.script.append(streamed([body]))
    outcomes = [await rig.post("/v1/responses", {"input": "Hi", "stream": True}) for _ in range(2)]
    assert [(outcome, got) for outcome, _, got in outcomes] == [("miss", body), ("hit", body)]
