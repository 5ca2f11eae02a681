import pytest

from rehit.core.prices import Usage
from rehit.protocols.conversation import Turn
from rehit.protocols.registry import api_named
from tests.protocols.support import HI, TEXT_APIS, WITH_USAGE, chat_reply, parse, read, render

HISTORY = [*HI, {"role": "assistant", "content": "Hello"}]


def conversation(name, **fields):
    return api_named(name).conversation(parse(name, **fields))


def asking(name, question, system="Be brief", history=HISTORY):
    turns = [*history, {"role": "user", "content": question}]
    return {
        "chat": {"messages": [{"role": "system", "content": system}, *turns]},
        "responses": {"instructions": system, "input": turns},
        "messages": {"system": system, "messages": turns},
    }[name]


@pytest.mark.parametrize("name", ["chat", "responses", "messages"])
def test_a_conversation_and_its_prefix(name):
    first = conversation(name, **asking(name, "Why?"))
    assert (first.system, first.question) == ("Be brief", "Why?")
    assert first.turns == [Turn("user", "Hi"), Turn("assistant", "Hello")]
    assert not (first.is_agent_turn or first.has_tools or first.has_schema or first.has_media)
    assert conversation(name, **asking(name, "How?")).context == first.context
    fresh = conversation(name, **asking(name, "Why?", history=[]))
    assert (fresh.settings == first.settings, fresh.context == first.context) == (True, False)
    for fields in (asking(name, "Why?", "Be formal"), asking(name, "Why?") | {"model": "other"}):
        other = conversation(name, **fields)
        assert other.settings != first.settings and other.context != first.context
    segments = api_named(name).prefix(parse(name, tools=[{"name": "f"}], **asking(name, "Why?")))
    assert [segment.text for segment in segments] == ['[{"name":"f"}]', "Be brief", "Hi", "Hello", "Why?"]


@pytest.mark.parametrize(
    ("name", "fields", "flag"),
    [
        ("chat", {"messages": [{"role": "tool", "content": "1"}, *HI]}, "is_agent_turn"),
        ("responses", {"input": [{"type": "function_call_output", "output": "1"}, *HI]}, "is_agent_turn"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "is_agent_turn"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "has_media"),
        ("chat", {"response_format": {"type": "json_object"}}, "has_schema"),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "has_schema"),
        ("responses", {"tools": [{"type": "function"}]}, "has_tools"),
    ],
)
def test_flags(name, fields, flag):
    assert getattr(conversation(name, **fields), flag)


@pytest.mark.parametrize("name", TEXT_APIS)
def test_a_composed_answer_is_a_real_one_in_every_form(name):
    api = api_named(name)
    composed = api.compose(parse(name), "Héllo", usage=Usage(3, 4, 5))
    streamed = read(name, render(name, composed, **WITH_USAGE), **WITH_USAGE)
    assert api.answer_text(composed) == api.answer_text(streamed) == "Héllo"
    assert streamed.usage == Usage(3, 4, 5)


def test_calls_and_refusals_are_not_text():
    api = api_named("chat")
    calling = read(
        "chat", chat_reply(content="So", tool_calls=[{"function": {"name": "f", "arguments": "{}"}}])
    )
    assert api.content(calling).calls == ("f({})",)
    assert api.answer_text(calling) is api.answer_text(read("chat", chat_reply(refusal="No"))) is None


@pytest.mark.parametrize("position", [0, 1, 2])
def test_histories_of_different_speakers_have_different_settings(position):
    def settings(name, text="Who am I?"):
        turns = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        turns[position]["name"] = name
        return api_named("chat").conversation(parse("chat", messages=turns)).settings

    assert settings("first") == settings("first", "What is my name?") != settings("second")
