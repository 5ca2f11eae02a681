import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from rehit.core.errors import InputError
from rehit.training import TokenDataset
from tests.training.conftest import CHAT_TEMPLATE
from tests.training.dataset.test_chat import learned

TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
WITH_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}" + CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}CALL {{ call.function | tojson }}{% endfor %}",
)
NO_SYSTEM = CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TOOL_CHATS = {
    "ShareGPT": {
        "system": "Be brief.",
        "tools": json.dumps([TOOL]),
        "conversations": [
            {"from": "human", "value": "Tide?"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "0.4 m"},
            {"from": "gpt", "value": "It is out."},
        ],
    },
    "OpenAI": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [
            say("system", "Be brief."),
            say("user", text_parts("Tide?")),
            say(
                "assistant",
                None,
                tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"port":"Brest"}'}}],
            ),
            say("tool", "0.4 m", tool_call_id="1"),
            say("assistant", "It is out."),
        ],
    },
    "Anthropic": {
        "system": "Be brief.",
        "tools": [{"name": "tide", "input_schema": TOOL["parameters"]}],
        "messages": [
            say("user", "Tide?"),
            say("assistant", [{"type": "tool_use", "id": "1", "name": "tide", "input": CALL["arguments"]}]),
            say("user", [{"type": "tool_result", "tool_use_id": "1", "content": text_parts("0.4 m")}]),
            say("assistant", text_parts("It is out.")),
        ],
    },
}


@pytest.fixture
def read(build, tokenizer, tmp_path):
    """Builds a row or a file with `chat` alone. Gives each text, and the part of it that is learned."""

    def read(row, **options):
        path = tmp_path / "a.json" if isinstance(row, dict) else row
        if isinstance(row, dict):
            path.write_text(json.dumps([row]))
        data = TokenDataset(build(path, chat=True, **options).out)
        return [(tokenizer.decode(item["input_ids"]), learned(tokenizer, item)) for item in data]

    return read


@pytest.mark.parametrize("form", TOOL_CHATS)
@pytest.mark.parametrize(
    ("template", "call"),
    [
        (WITH_TOOLS, f"CALL {json.dumps(CALL)}"),
        (CHAT_TEMPLATE, f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
        (NO_SYSTEM, f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
    ],
    ids=["own", "no tools", "no system"],
)
def test_nothing_of_a_chat_with_tools_is_lost_and_calls_are_learned(read, form, template, call):
    [(text, answers)] = read(TOOL_CHATS[form], chat_template=template)
    assert answers == f"{call}<|end|>\nIt is out.<|end|>\n"
    assert all(text.count(part) == 1 for part in ("Be brief.", json.dumps(TOOL), "Tide?", "0.4 m"))


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add.", "input": "1 2", "output": 3},
        {"Instruction": "Add.", "Context": "1 2", "Response": "3", "category": "sums"},
        {"prompt": "Add.\n\n1 2", "completion": "3"},
        {"instruction": "", "input": "Add.\n\n1 2", "output": "3"},
        {"prompt": [say("user", "Add.\n\n1 2")], "completion": [say("assistant", "3")]},
        {"prompt": "unused", "messages": [say("user", text_parts("Add.", "", "1 2")), say("assistant", "3")]},
    ],
)
def test_a_prompt_and_an_answer_are_a_conversation(read, row):
    assert read(row) == [("<|start|>user\nAdd.\n\n1 2<|end|>\n<|start|>assistant\n3<|end|>\n", "3<|end|>\n")]


def test_alpaca_reads_alike_from_tables(read, tmp_path):
    row = {"system": "Count.", "history": [["1", "2"]], "instruction": "3", "input": "", "output": "4"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    with open(tmp_path / "a.csv", "w", newline="") as file:
        cells = {**row, "history": json.dumps(row["history"])}
        csv.writer(file, delimiter=";").writerows([["Sums"], map(str.title, cells), cells.values()])
    [(text, answers)] = read(row)
    assert text.startswith("<|start|>system\nCount.") and answers == "2<|end|>\n4<|end|>\n"
    assert read(tmp_path / "a.csv") == read(tmp_path / "a.parquet") == [(text, answers)]


def test_turns_of_weight_zero_and_of_a_prompt_are_not_learned(read):
    first, rest = [say("user", "1"), say("assistant", "2")], [say("user", "3"), say("assistant", "4")]
    weighted = {"messages": [first[0], first[1] | {"weight": 0}, *rest]}
    for row in (weighted, {"prompt": [*first, rest[0]], "completion": rest[1:]}):
        assert read(row)[0][1] == "4<|end|>\n"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "Hi"}, "there is no conversation.*Fields found: 'text'"),
        ({"instruction": "Hi", "output": " "}, "there is no conversation"),
        ({"prompt": "a", "question": "b", "answer": "c"}, "both 'prompt' and 'question'"),
        (
            {"messages": [say("user", [{"type": "image_url"}]), say("assistant", "a")]},
            "'image_url', which is not",
        ),
        (
            {"messages": [say("user", "a"), say("function_call", "{}")]},
            "message 2 has a tool call with no name",
        ),
        ({"messages": [say("user", "a"), say("assistant", "b")], "tools": [1]}, "a tool must be an object"),
    ],
)
def test_what_cannot_be_learned_from_is_a_bad_row(read, row, cause):
    with pytest.raises(InputError, match=cause):
        read(row)


def test_shared_files(read, shared_data):
    [(text, answers)] = read(shared_data / "files" / "tool-chat.json")
    assert "sailor" in text and "Oslo" in answers and '{"c": 4}' in text.replace(answers, "")
    assert [len(read(shared_data / "files" / name)) for name in ("alpaca.json", "parts.jsonl")] == [2, 1]
