"""An entry of any chat API reads as a conversation, in Chromium on a real gateway."""

import json

import pytest
from playwright.sync_api import expect

from tests.gateway.dashboard.steps import EXACT, button, show_entries, store_answer
from tests.support.gateway import cache_status
from tests.support.provider import Scripted, chat_reply

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
URL, QUESTION = f"data:image/png;base64,{PIXEL}", "What is the weather here?"
ARGUMENTS, RESULT = {"city": "Zürich"}, {"sky": "clear"}
TEXT = {"type": "text", "text": QUESTION}
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}


def turn(role, *content, field="content"):
    return {"role": role, field: list(content)}


CHAT = [
    turn("user", {"type": "image_url", "image_url": {"url": URL}}, TEXT),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": json.dumps(RESULT)},
]
CLAUDE = [
    turn(
        "user",
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}},
        TEXT,
    ),
    turn("assistant", {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}),
    turn("user", {"type": "tool_result", "tool_use_id": "c", "content": json.dumps(RESULT)}),
]
RESPONSES = [
    turn("user", {"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}),
    {"type": "function_call", "call_id": "c", **CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": json.dumps(RESULT)},
]
GEMINI = [
    turn("user", {"inlineData": {"mimeType": "image/png", "data": PIXEL}}, {"text": QUESTION}, field="parts"),
    turn("model", {"functionCall": {"name": "weather", "args": ARGUMENTS}}, field="parts"),
    turn("user", {"functionResponse": {"name": "weather", "response": RESULT}}, field="parts"),
]
CONVERSE = [
    turn("user", {"image": {"format": "png", "source": {"bytes": PIXEL}}}, {"text": QUESTION}),
    turn("assistant", {"toolUse": {"toolUseId": "c", "name": "weather", "input": ARGUMENTS}}),
    turn("user", {"toolResult": {"toolUseId": "c", "content": [{"json": RESULT}]}}),
]
OLLAMA = [
    {"role": "user", "content": QUESTION, "images": [PIXEL]},
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]},
    {"role": "tool", "tool_name": "weather", "content": json.dumps(RESULT)},
]
REQUESTS = {
    "/v1/chat/completions": {"model": "m", "messages": CHAT},
    "/v1/responses": {"model": "m", "input": RESPONSES, "store": False},
    "/v1/messages": {"model": "m", "max_tokens": 9, "messages": CLAUDE},
    "/v1beta/models/m:generateContent": {"contents": GEMINI},
    "/model/m/converse": {"messages": CONVERSE},
    "/model/anthropic.m/invoke": {
        "anthropic_version": "bedrock-2023-05-31",
        "max_tokens": 9,
        "messages": CLAUDE,
    },
    "/api/chat": {"model": "m", "stream": False, "messages": OLLAMA},
    "/v2/chat": {"model": "m", "messages": CHAT},
}


def test_every_chat_api_shows_its_image_question_call_and_result(open_page, gateway, provider):
    provider.answer = lambda _: "It is sunny."
    for path, body in REQUESTS.items():
        assert "stored" in cache_status(gateway.post(path, body, EXACT)), path
    page = open_page(gateway)
    rows, detail = show_entries(page), page.locator("#detail")
    expect(rows).to_have_count(len(REQUESTS))
    for row in rows.all():
        assert row.inner_text().strip().startswith(QUESTION) and PIXEL[:9] not in row.inner_text()
        row.click()
        expect(detail).to_be_visible()
        assert detail.locator(".message h3").all_inner_texts() == [
            "user",
            "assistant",
            "tool",
            "stored answer",
        ]
        texts = [QUESTION, '{\n  "city": "Zürich"\n}', '{\n  "sky": "clear"\n}', "It is sunny."]
        assert detail.locator(".message .text").all_inner_texts() == texts
        assert detail.locator(".call .label").inner_text() == "Calls weather"
        expect(detail.locator(".user img")).to_have_js_property("naturalWidth", 1)
        button(page, "Close").click()


def test_an_answer_that_calls_a_tool_and_an_image_by_url_that_is_never_fetched(open_page, gateway, provider):
    provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=[CALL])))
    image = {"type": "image_url", "image_url": {"url": f"{provider.url}/photo.png"}}
    tools = [{"type": "function", "function": {"name": "weather"}}]
    store_answer(gateway, "", {"Rehit-TTL": "1h"}, messages=[turn("user", image, TEXT)], tools=tools)
    page = open_page(gateway)
    rows = show_entries(page)
    expect(rows).to_contain_text('weather({ "city": "Zürich" })')
    rows.click()
    expect(page.locator("#detail .answer .call")).to_have_text('Calls weather{ "city": "Zürich" }')
    expect(page.locator("#detail .attachment")).to_contain_text("/photo.png")


@pytest.mark.parametrize("text", ["iPhone שלי לא נטען מאז Monday?", "iPhone الخاص بي لا يعمل منذ Monday?"])
def test_a_right_to_left_sentence_that_opens_in_latin_reads_from_the_right(
    open_page, gateway, provider, text
):
    provider.answer = lambda _: f"This first line is wholly in English.\n{text}"
    store_answer(gateway, text)
    page = open_page(gateway)
    rows = show_entries(page)
    starts_on_the_right = """(node) => {
        const range = document.createRange(), text = node.firstChild;
        const left = (at) => {
            range.setStart(text, at);
            range.setEnd(text, at + 1);
            return range.getBoundingClientRect().left;
        };
        return left(0) > left(text.length - 3);
    }"""
    assert rows.locator(".preview").first.evaluate(starts_on_the_right)
    rows.click()
    lines = page.locator("#detail .message .line")
    expect(lines).to_have_count(3)
    assert [line.evaluate(starts_on_the_right) for line in lines.all()] == [True, False, True]
