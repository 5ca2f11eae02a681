"""An answer that its caller cannot use is delivered and not kept, so that a retry can heal it."""

import json

import openai
import pydantic
import pytest
from msgspec.structs import replace

from rehit.core.entry import Selector
from rehit.pipeline.usability import schemas
from rehit.protocols.base import SchemaCheck
from tests.support.gateway import chat_request
from tests.support.provider import Provider, Scripted, chat_chunk, chat_ending, chat_reply, streamed

AGE = {"type": "object", "properties": {"age": {"type": "integer", "minimum": 0}}, "required": ["age"]}
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    f"/v1/{r}" for r in ("chat/completions", "completions", "responses", "messages")
)
TOOLS = {"tools": [{"type": "function", "function": {"name": "save", "parameters": AGE}}]}
JSON_MODE = {"response_format": {"type": "json_object"}}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": schema}}}


def chat(fields, text, **options):
    return CHAT, chat_request("A", **fields), chat_reply(text, **options)


def chat_call(fields, name, arguments):
    calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}]
    return chat(fields, None, tool_calls=calls, finish_reason="tool_calls")


def completion(fields):
    return (
        COMPLETIONS,
        {"model": "m", "prompt": "A", **fields},
        {"choices": [{"text": "Hel", "finish_reason": "length"}]},
    )


def response(fields, item, cut=None):
    if "name" not in item:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", **item}]}
    ending = (
        {"status": "incomplete", "incomplete_details": {"reason": cut}} if cut else {"status": "completed"}
    )
    return RESPONSES, {"model": "m", "input": "A", **fields}, {"output": [item], **ending}


def response_call(name, arguments):
    tools = [{"type": "function", "name": "save", "parameters": AGE}]
    return response({"tools": tools}, {"type": "function_call", "name": name, "arguments": arguments})


def message(fields, block, reason="end_turn"):
    return (
        MESSAGES,
        chat_request("A", max_tokens=9, **fields),
        {"content": [{"type": "text", **block}], "stop_reason": reason},
    )


def message_call(name, given, reason="tool_use"):
    return message(
        {"tools": [{"name": "save", "input_schema": AGE}]},
        {"type": "tool_use", "name": name, "input": given},
        reason,
    )


RESPONSE_SCHEMA = {"text": {"format": {"type": "json_schema", "name": "p", "schema": AGE}}}
MESSAGE_SCHEMA = {"output_config": {"format": {"type": "json_schema", "schema": AGE}}}
UNUSABLE = [
    chat(JSON_MODE, '{"a":'),
    chat(with_schema(AGE), '{"age": -5}'),
    chat(with_schema({"$defs": {"p": AGE}, "$ref": "#/$defs/p"}), "{}"),
    chat(with_schema({"type": "string", "format": "date"}), '"soon"'),
    chat({"guided_json": json.dumps(AGE)}, '{"age": "old"}'),
    chat_call(TOOLS, "save", '{"city": "Os'),
    chat_call(TOOLS, "save", '{"age": -5}'),
    chat_call(TOOLS, "delete", '{"age": 5}'),
    chat_call({}, "save", "{}"),
    chat_call(TOOLS | {"tool_choice": "none"}, "save", '{"age": 5}'),
    chat(TOOLS | {"tool_choice": "required"}, "I would rather not."),
    chat({}, "Some text", finish_reason="content_filter"),
    chat({}, None, refusal="I cannot help."),
    chat({}, "Hel", finish_reason="length"),
    chat({"max_tokens": 5}, "Hel", finish_reason="model_length"),
    chat({"max_tokens": 5}, "<think>Let me", finish_reason="length"),
    chat({"max_tokens": 5} | JSON_MODE, "12", finish_reason="length"),
    completion({"max_tokens": None}),
    response(RESPONSE_SCHEMA, {"text": '{"age": -5}'}),
    response({}, {"type": "refusal", "refusal": "No."}),
    response({}, {"text": "Hel"}, cut="max_output_tokens"),
    response_call("save", "{}"),
    response_call("delete", '{"age": 5}'),
    message(MESSAGE_SCHEMA, {"text": '{"age": -5}'}),
    message({}, {"text": "I was"}, "refusal"),
    message({}, {"text": "Hel"}, "model_context_window_exceeded"),
    message_call("save", {"age": -5}),
    message_call("save", {"age": 5}, "max_tokens"),
]
USABLE = [
    chat(JSON_MODE, ' {"a": 1}\n'),
    chat(with_schema(AGE), '{"age": 5}'),
    chat(with_schema({"type": "string", "format": "date-time"}), '"2026-01-02T10:00:00"'),
    chat(with_schema({"type": "no such type"}), "{}"),
    chat_call(TOOLS, "save", '{"age": 5}'),
    chat_call(TOOLS | JSON_MODE, "save", '{"age": 5}'),
    chat_call({"tools": [{"type": "function", "function": {"name": "now"}}]}, "now", ""),
    chat(TOOLS, "No tool is needed."),
    chat({"max_tokens": 5}, "Hel", finish_reason="length"),
    completion({}),
    response(RESPONSE_SCHEMA, {"text": '{"age": 5}'}),
    response({"max_output_tokens": 16}, {"text": "Hel"}, cut="max_output_tokens"),
    response_call("save", '{"age": 5}'),
    message(MESSAGE_SCHEMA, {"text": '{"age": 5}'}),
    message({}, {"text": "Hel"}, "max_tokens"),
    message_call("save", {"age": 5}),
]


async def test_unusable_answers_are_delivered_and_only_usable_ones_are_kept(rig):
    rig.start()
    for number, (path, request, reply) in enumerate([*UNUSABLE, *USABLE]):
        rig.provider.script.clear()
        rig.provider.script += [Scripted(reply)] * 2
        first, second = [await rig.post(path, request, {"rehit-namespace": str(number)}) for _ in range(2)]
        assert json.loads(first[2]) == json.loads(second[2]) == reply
        assert second[:2] == (("miss", "unusable") if number < len(UNUSABLE) else ("hit", "exact")), (
            request,
            reply,
        )


async def test_a_stream_is_checked_whole(rig):
    rig.start()
    for age, outcome in (("-5", "miss"), ("5", "miss"), ("6", "hit")):
        chunks = [chat_chunk({"content": piece}) for piece in ('{"age": ', age, "}")]
        rig.provider.script.append(streamed([*chunks, *chat_ending()]))
        assert (await rig.ask(stream=True, **with_schema(AGE)))[0] == outcome


async def test_a_reference_is_never_fetched(rig):
    with Provider() as elsewhere:
        fields = with_schema({"$ref": f"{elsewhere.url}/schema.json"})
        rig.start().provider.answer = lambda _: "{}"
        assert [(await rig.ask(**fields))[0] for _ in range(2)] == ["miss", "hit"]
        assert elsewhere.calls == []


async def test_a_schema_that_would_take_years_is_given_up_and_later_checks_work(monkeypatch):
    monkeypatch.setattr(schemas, "CHECK_SECONDS", 0.5)
    levels = {f"l{n}": {"allOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(60)}
    endless = {"$defs": levels | {"l60": {"type": "object"}}, "$ref": "#/$defs/l0"}
    validator = schemas.SchemaValidator()
    try:
        assert await validator.all_fit([SchemaCheck(endless, {})])
        monkeypatch.setattr(schemas, "CHECK_SECONDS", 60)
        assert not await validator.all_fit([SchemaCheck(AGE, {"age": -5})])
    finally:
        validator.close()


async def test_a_vector_of_zeros_is_delivered_and_not_kept(rig):
    rows = [{"index": 0, "embedding": [0.0, -0.0, 0.0]}, {"index": 1, "embedding": [0.0, 0.0, 0.5]}]
    rig.start().provider.script.append(Scripted({"data": rows, "model": "m"}))
    request = {"model": "m", "input": ["A", "B"]}
    _, detail, body = await rig.post("/v1/embeddings", request)
    assert (detail, json.loads(body)["data"][0]["embedding"]) == ("unusable", [0, 0, 0])
    await rig.post("/v1/embeddings", request)
    assert rig.provider.calls[-1].json["input"] == ["A"]


@pytest.mark.parametrize(("age", "status"), [(5, 200), (-5, 504)])
async def test_an_unchecked_entry_of_an_earlier_release_is_served_only_if_usable_and_stays(rig, age, status):
    rig.start().provider.answer = lambda _: '{"age": 1}'
    await rig.ask(**with_schema(AGE))
    (entry,) = rig.store.scan(Selector())
    meta = {name: value for name, value in entry.meta.items() if name != "checked"}
    old = replace(entry, meta=meta, value=json.dumps(chat_reply(f'{{"age": {age}}}')).encode())
    rig.store.put(old)
    for _ in range(3):
        await rig.ask(headers={"cache-control": "only-if-cached"}, **with_schema(AGE))
        assert rig.reply.status == status
    assert rig.store.get(entry.key).value == old.value


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0)


def test_real_clients_recover_from_one_bad_answer(start_gateway, provider):
    from langchain_openai import ChatOpenAI

    url = start_gateway("--upstream", provider.url).url + "/v1"
    provider.answer = lambda _: '{"age": %d}' % (-5 if len(provider.calls) % 2 else 40)  # noqa: UP031

    model = ChatOpenAI(model="m", base_url=url, api_key="sk-one").with_structured_output(Person)
    retrying = model.with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    assert [retrying.invoke("Who?") for _ in range(2)] == [Person(age=40)] * 2

    completions = openai.OpenAI(base_url=url, api_key="sk-one").chat.completions
    request = chat_request("And who?", response_format=Person)
    with pytest.raises(pydantic.ValidationError):
        completions.parse(**request)
    assert [completions.parse(**request).choices[0].message.parsed.age for _ in range(2)] == [40, 40]
    assert len(provider.calls) == 4
