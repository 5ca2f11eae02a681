import json
from decimal import Decimal

import pytest

from rehit.core.errors import InputError
from rehit.files.rows import Row
from rehit.pipeline.options import PipelineOptions
from rehit.replay.formats import Logged, read_requests, requests_in
from rehit.replay.keying import Keyer

HI = [{"role": "user", "content": "Hi"}]


def read(fields, unit="line", is_json=True):
    return requests_in(Row(fields, "f", 1, unit), is_json=is_json)


def said(fields):
    (logged,) = read(fields)
    return [message["content"] for message in json.loads(logged.body)["messages"]]


def test_a_question_keeps_the_rest_of_its_prompt():
    assert said({"instruction": "Translate", "input": "Hi"}) == ["Translate\n\nHi"]
    assert said({"instruction": "Sing", "input": ""}) == ["Sing"]
    assert said({"question": "Who?", "context": "Ann left."}) == ["Ann left.\n\nWho?"]
    assert said({"query": "Why?", "history": [["Hi", "Hello"]]}) == ["Hi", "Hello", "Why?"]


def test_a_tables_system_prompt_and_tools_count():
    cells = {
        "model": "m",
        "messages": json.dumps(HI),
        "system": "Be brief",
        "tools": '[{"type": "function"}]',
    }
    body = json.loads(read(cells, is_json=False)[0].body)
    assert body["messages"] == [{"role": "system", "content": "Be brief"}, *HI]
    assert body["tools"] == [{"type": "function"}]


def test_a_workbook_reads_like_its_csv():
    (sheet,) = read({"No.": 7, "model": "m", "prompt": "Hi", "temperature": 0}, "row", False)
    (text,) = read({"No.": "7", "model": "m", "prompt": "Hi", "temperature": "0"}, is_json=False)
    assert (sheet.path, sheet.body) == (text.path, text.body)


def test_a_table_of_texts_to_embed():
    (logged,) = read({"model": "text-embedding-3-small", "text": "Hi"}, is_json=False)
    assert (logged.path, json.loads(logged.body)["input"]) == ("/v1/embeddings", "Hi")


@pytest.mark.parametrize("text", ["id,Question\n1,Hi\n2,Hi\n", "question\nHi\nHi\n"])
def test_a_table_saved_as_txt(tmp_path, text):
    (tmp_path / "q.txt").write_text(text)
    assert [json.loads(logged.body)["messages"] for logged in read_requests(tmp_path / "q.txt")] == [HI, HI]


def test_a_dialogues_cost_counts_once():
    assert [logged.cost for logged in read({"turns": ["A", "B"], "cost": 1})] == [0.5, 0.5]


def test_no_dialogue_is_lost_in_silence():
    assert len(read({"conversations": [{"from": "Human", "value": "Hi"}]})) == 1
    with pytest.raises(InputError, match="no turn by the user"):
        read({"conversations": [{"from": "customer", "value": "Hi"}]})


def test_a_value_that_json_lacks_is_a_bad_row():
    with pytest.raises(InputError, match="row 1: the request cannot be written"):
        read({"model": "m", "messages": HI, "weight": Decimal(1), "blob": object()}, "row", False)


def test_the_model_may_come_from_the_path():
    logged = Logged("/openai/deployments/hr/chat/completions", json.dumps({"messages": HI}).encode())
    assert Keyer(PipelineOptions()).read(logged).query.model == "hr"
