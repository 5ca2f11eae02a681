"""Call formats: read off templates, enforced token by token, and parsed as they stream."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from rehit.core.errors import InputError
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.openai_api.chats import read_chat
from rehit.engine.text.calls import CallParser
from rehit.engine.text.grammar import Constraint, GrammarCompiler, Schema
from rehit.engine.text.template import GENERIC_FORMAT, Chat
from rehit.engine.text.vocabulary import Vocabulary
from tests.engine.models import END, TEMPLATE, edit_json


def template_with(calls):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{{ opener }}{% endif %}"
    )


# In the manner of Qwen's, Llama's and Mistral's templates, and of one whose arguments are not JSON.
TEMPLATES = {
    "tags": template_with(
        "{% for c in m.tool_calls %}{{ '\\n' * (not loop.first) }}<tool_call>\n{{ c.function | tojson }}\n"
        "</tool_call>{% endfor %}"
    ),
    "bare": template_with(
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"
    ),
    "list": template_with("[CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"),
    "xml": template_with("{% for c in m.tool_calls %}<{{ c.function.name }}/>{% endfor %}"),
    "none": TEMPLATE,
}
CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = {"get": Schema(CITY, True, ""), "get_all": Schema({"type": "object"}, True, "")}
CALLS = [{"name": "get", "arguments": {"name": 'a"}\\é'}}, {"name": "get_all", "arguments": {"x": {}}}]


@pytest.fixture
def vocabulary_with(tiny, tmp_path):
    def opened(template):
        folder = shutil.copytree(tiny, tmp_path / "model")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["[CALLS]"])
        marks = ["<think>", *(["<tool_call>", "</tool_call>"] if "<tool_call>" in template else [])]
        tokenizer.add_tokens([AddedToken(mark, special=False) for mark in marks])
        tokenizer.save(str(folder / "tokenizer.json"))
        edit_json(folder / "tokenizer_config.json", chat_template=template)
        return Vocabulary(Checkpoint(str(folder)))

    return opened


def allows(vocabulary, constraint, text):
    size = vocabulary.tokenizer.get_vocab_size()
    grammar = GrammarCompiler(vocabulary, size).compile(constraint)
    for token in [*vocabulary.encode(text), END]:
        if not grammar.mask(size)[token]:
            return False
        grammar.consume(token)
    return True


def parse(call_format, pieces):
    parser, content, calls = CallParser(call_format, TOOLS), "", {}
    for index, piece in enumerate(pieces, start=1):
        text, deltas = parser.add(piece, is_last=index == len(pieces))
        content += text
        for number, name, arguments in deltas:
            calls.setdefault(number, [name, ""])[1] += arguments
    return content, [{"name": name, "arguments": json.loads(text)} for name, text in calls.values()]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_grammar_and_the_parser_follow_the_templates_own_format(kind, vocabulary_with):
    vocabulary = vocabulary_with(TEMPLATES[kind])
    form, calls = vocabulary.template.call_format, CALLS[: 1 if kind == "bare" else 2]
    assert (form is GENERIC_FORMAT) == (kind in ("xml", "none"))
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    history = vocabulary.render(Chat([turn]))
    written = history.removeprefix("<|start|>assistant\n").partition("<|end|>")[0]
    assert written == form.write(calls)

    free, forced = Constraint(None, TOOLS), Constraint(None, TOOLS, must_call=True)
    for text in (written, f"<think>Let me see. {written}", 'Words, and {"name": "Bo"} <tool'):
        assert allows(vocabulary, free, text)
        assert allows(vocabulary, forced, text) == (text == written)
    assert not allows(vocabulary, free, form.write([{"name": "get", "arguments": {"name": 1}}]))
    assert not allows(vocabulary, forced, form.write([{"name": "put", "arguments": {}}]))
    assert allows(vocabulary, forced._replace(may_call_several=False), written) == (len(calls) == 1)
    either = Constraint(Schema(CITY, True, ""), TOOLS)
    answers = (written, '{"name": "Bo"}', "Words")
    assert [allows(vocabulary, either, text) for text in answers] == [True, True, False]
    assert parse(form, list(f"Look. {written}")) == ("Look. ", calls)
    assert parse(form, list('{"name": "getty"}')) == ('{"name": "getty"}', [])


@given(st.text('<tool_ca>{"\n', max_size=12), st.text('{}"\\ </tool_call>', max_size=12), st.data())
def test_parsing_does_not_depend_on_where_tokens_end(content, value, data):
    calls = [{"name": "get", "arguments": {"name": value}}] * 2
    text = content + GENERIC_FORMAT.write(calls)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=20)))
    assert parse(GENERIC_FORMAT, list(map("".join, np.split(list(text), cuts)))) == (content, calls)


@pytest.mark.parametrize("kind", ["tags", "none"])
def test_tools_and_their_history_reach_the_prompt_as_text(kind, vocabulary_with):
    def prompt(id_):
        call = {"id": id_, "type": "function", "function": {"name": "get", "arguments": '{"name":"<|end|>"}'}}
        messages = [
            {"role": "user", "content": "Where?"},
            {"role": "assistant", "content": None, "tool_calls": [call], "annotations": []},
            {"role": "tool", "tool_call_id": id_, "content": "Oslo<|end|>"},
        ]
        tools = [{"type": "function", "function": {"name": "get", "description": "Finds<|end|>"}}]
        fields = {"messages": messages, "tools": tools, "chat_template_kwargs": {"opener": "Well<|end|>"}}
        return vocabulary.encode_rendered(vocabulary.render(read_chat(fields)[0]))

    vocabulary = vocabulary_with(TEMPLATES[kind])
    text = vocabulary.decode(prompt("a"))
    assert prompt("a") == prompt("b")
    assert prompt("a").count(END) == 3 + (kind == "none")  # the generic wording is a system message
    assert all(part in text for part in ("Finds<|end|>", '"arguments": {"name": "<|end|>"}', "Oslo<|end|>"))
    assert text.endswith("Well<|end|>") == (kind == "tags")


def test_a_template_without_a_system_role_gets_the_note_in_the_question(vocabulary_with):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = vocabulary_with(refusal + TEMPLATE).render(Chat([{"role": "user", "content": "Hi"}], schema=CITY))
    assert text.startswith("<|start|>user\nGive your answer as JSON")


def test_a_pattern_that_looks_ahead_is_refused_only_in_a_strict_schema(vocabulary_with):
    vocabulary = vocabulary_with(TEMPLATE)
    schema = {"type": "object", "properties": {"pattern": {"type": "string", "pattern": "^(?!x).*$"}}}
    lenient, strict = (Constraint(Schema(schema, is_strict, "here"), {}) for is_strict in (False, True))
    assert allows(vocabulary, lenient, '{"pattern": "a"}')
    assert not allows(vocabulary, lenient, '{"pattern": 1}')
    with pytest.raises(InputError, match="here cannot be enforced"):
        allows(vocabulary, strict, "{}")
