"""The official SDKs, with nothing changed but the base URL."""

import anthropic
import openai
import pydantic
import pytest

from tests.support.provider import Scripted, chat_chunk, chat_ending, chat_reply, event, streamed, vector_of

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
WITH_USAGE = {"stream_options": {"include_usage": True}}


def gpt(gateway, kind=openai.OpenAI, **options):
    return kind(base_url=f"{gateway.url}/v1", api_key="sk-one", **{"max_retries": 0, **options})


def claude(gateway, kind=anthropic.Anthropic):
    return kind(base_url=gateway.url, api_key="sk-one", max_retries=0)


def chat(gateway, stream):
    with gpt(gateway) as client:
        if not stream:
            reply = client.chat.completions.create(**ASK)
        else:
            with client.chat.completions.stream(**ASK, **WITH_USAGE) as events:
                reply = events.get_final_completion()
    return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.total_tokens


def completion(gateway, stream):
    with gpt(gateway) as client:
        if not stream:
            parts = [client.completions.create(model="m", prompt="Hi")]
        else:
            parts = list(client.completions.create(model="m", prompt="Hi", stream=True, **WITH_USAGE))
    choices = [choice for part in parts for choice in part.choices]
    return "".join(choice.text for choice in choices), choices[-1].finish_reason, parts[-1].usage.total_tokens


def response(gateway, stream):
    with gpt(gateway) as client:
        if not stream:
            reply = client.responses.create(model="m", input="Hi")
        else:
            with client.responses.stream(model="m", input="Hi") as events:
                reply = events.get_final_response()
    return reply.output_text, reply.status, reply.usage.total_tokens


def message(gateway, stream):
    with claude(gateway) as client:
        if not stream:
            reply = client.messages.create(**ASK, max_tokens=9)
        else:
            with client.messages.stream(**ASK, max_tokens=9) as events:
                reply = events.get_final_message()
    return reply.content[0].text, reply.stop_reason, reply.usage.input_tokens + reply.usage.output_tokens


@pytest.mark.parametrize("call", [chat, completion, response, message])
@pytest.mark.parametrize("stream_first", [False, True])
def test_either_form_answers_both(gateway, upstream, call, stream_first):
    results = [call(gateway, stream) for stream in (stream_first, not stream_first, stream_first)]
    assert results[0][::2] == ("answer 1", 15)
    assert results == [results[0]] * 3
    assert len(upstream.calls) == 1


async def test_async_clients(gateway, upstream):
    async with gpt(gateway, openai.AsyncOpenAI) as one, claude(gateway, anthropic.AsyncAnthropic) as other:
        for _ in range(2):
            assert (await one.chat.completions.create(**ASK)).choices[0].message.content == "answer 1"
            chunks = await one.chat.completions.create(**ASK, stream=True)
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "answer 1"
            assert (await one.responses.create(model="m", input="Hi")).output_text == "answer 2"
            async with other.messages.stream(**ASK, max_tokens=9) as events:
                assert await events.get_final_text() == "answer 3"
            assert (await other.messages.create(**ASK, max_tokens=9)).content[0].text == "answer 3"
            assert (await one.embeddings.create(model="m", input="A")).data[0].embedding == vector_of("A")
    assert len(upstream.calls) == 4


def test_a_stream_without_usage_does_not_answer_a_caller_who_is_promised_usage(gateway, upstream):
    with gpt(gateway) as client:
        for _ in range(2):
            chunks = client.chat.completions.create(**ASK, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "answer 1"
            assert chat(gateway, stream=False) == ("answer 2", "stop", 15)
    assert len(upstream.calls) == 2


def test_a_second_run_of_a_conversation_makes_no_calls(gateway, upstream):
    def converse():
        history = []
        with gpt(gateway) as client:
            for question in "ABC":
                history.append({"role": "user", "content": question})
                reply = client.chat.completions.create(model="m", messages=history)
                history.append(reply.choices[0].message.model_dump() | {"usage": reply.usage.model_dump()})
        return history

    assert converse() == converse()
    assert len(upstream.calls) == 3


def test_parallel_tool_calls_that_arrive_in_pieces(gateway, upstream):
    def piece(index, arguments, name=None):
        head = {"id": f"call_{name}", "type": "function"} if name else {}
        function = {"arguments": arguments} | ({"name": name} if name else {})
        return chat_chunk({"tool_calls": [{"index": index, **head, "function": function}]})

    pieces = [piece(0, "", "f"), piece(1, '{"b"', "g"), piece(0, '{"a": 1}'), piece(1, ":  2}")]
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    opening = chat_chunk({"role": "assistant", "content": None})
    upstream.script.append(streamed([opening, *pieces, *chat_ending("m", usage, "tool_calls")]))
    with gpt(gateway) as client:
        tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
        list(client.chat.completions.create(**ASK, tools=tools, stream=True, **WITH_USAGE))
        (choice,) = client.chat.completions.create(**ASK, tools=tools).choices
    calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("call_f", "f", '{"a": 1}'), ("call_g", "g", '{"b":  2}')]
    assert (choice.message.content, choice.finish_reason, len(upstream.calls)) == (None, "tool_calls", 1)


def test_thinking_and_unknown_blocks_survive_a_hit_in_either_form(gateway, upstream):
    content = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "hologram", "depth": 3},
        {"type": "text", "text": "Yes"},
    ]
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": content}
    reply |= {
        "stop_reason": "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }
    upstream.script.append(Scripted(reply))
    with claude(gateway) as client:
        replies = [client.messages.create(**ASK, max_tokens=9) for _ in range(2)]
        with client.messages.stream(**ASK, max_tokens=9) as events:
            replies.append(events.get_final_message())
    for got in replies:
        assert [block.to_dict(exclude_none=True, warnings=False) for block in got.content] == content
    assert len(upstream.calls) == 1


def test_a_streamed_hit_reports_usage_only_when_asked(gateway, upstream):
    usage = {"prompt_tokens": 1, "completion_tokens": 41, "total_tokens": 42}
    usage["completion_tokens_details"] = {"reasoning_tokens": 40}
    upstream.script.append(Scripted(chat_reply("Yes", usage=usage, reasoning_content="Hmm.")))
    with gpt(gateway) as client:
        client.chat.completions.create(**ASK)
        counted = list(client.chat.completions.create(**ASK, stream=True, **WITH_USAGE))
        bare = list(client.chat.completions.create(**ASK, stream=True))
    assert [chunk.usage.completion_tokens_details.reasoning_tokens for chunk in counted if chunk.usage] == [
        40
    ]
    assert not any(chunk.usage for chunk in bare)
    assert (
        "".join(getattr(chunk.choices[0].delta, "reasoning_content", None) or "" for chunk in bare) == "Hmm."
    )
    assert len(upstream.calls) == 1


def test_structured_output_is_the_same_class_after_a_restart(start_gateway, provider):
    class City(pydantic.BaseModel):
        name: str
        people: int

    provider.answer = lambda _: '{"name": "Oslo", "people": 7}'
    for _ in range(2):
        with start_gateway("--upstream", provider.url) as gateway, gpt(gateway) as client:
            parsed = client.chat.completions.parse(**ASK, response_format=City).choices[0].message.parsed
            assert parsed == City(name="Oslo", people=7)
    assert len(provider.calls) == 1


@pytest.mark.parametrize("drop", [False, True])
def test_the_sdks_raise_on_a_cut_stream(gateway, upstream, drop):
    upstream.script.append(streamed([chat_chunk({"role": "assistant", "content": "Hel"})], drop=drop))
    seen = []
    with gpt(gateway) as client, pytest.raises(Exception, match=r"(?i)connection|incomplete"):
        for chunk in client.chat.completions.create(**ASK, stream=True):
            seen.append(chunk.choices[0].delta.content)
    assert seen == ["Hel"]

    opening = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [],
        "usage": {},
    }
    upstream.script.append(
        streamed([event({"type": "message_start", "message": opening}, "message_start")], drop=drop)
    )
    with pytest.raises(Exception, match=r"(?i)connection|incomplete"):
        message(gateway, stream=True)
    assert gateway.stats()["entries"] == 0


def test_the_sdk_does_not_retry_only_if_cached(gateway, upstream):
    before = gateway.stats()["misses"]
    with (
        gpt(gateway, max_retries=2) as client,
        pytest.raises(openai.InternalServerError, match="only-if-cached"),
    ):
        client.chat.completions.create(**ASK, extra_headers={"Cache-Control": "only-if-cached"})
    assert (gateway.stats()["misses"] - before, upstream.calls) == (1, [])
