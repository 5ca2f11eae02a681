import csv
import json
from pathlib import Path

import pytest

from rehit.core.prices import Usage
from rehit.replay.formats import read_requests

HI = [{"role": "user", "content": "Hi"}]
BODY = {"model": "m", "messages": HI, "temperature": 0}
MESSAGE = {"role": "assistant", "content": "Hello"}
REPLY = {"choices": [{"message": MESSAGE}], "usage": {"prompt_tokens": 6, "completion_tokens": 4}}
NOON, TIME = "2026-03-01T12:00:00Z", 1_772_366_400
LOGS = {
    "LiteLLM's callback": {
        "call_type": "acompletion",
        "startTime": TIME,
        "model": "m",
        "metadata": {"team": "t"},
        "messages": HI,
        "model_parameters": {"temperature": 0, "extra_body": {}},
        "response": REPLY,
    },
    "LiteLLM's spend log": {
        "call_type": "acompletion",
        "startTime": NOON,
        "model": "m",
        "messages": "{}",
        "user": "ann",
        "proxy_server_request": json.dumps(BODY | {"litellm_call_id": "1", "metadata": {"headers": {}}}),
        "response": json.dumps(REPLY),
    },
    "Langfuse's API": {
        "type": "GENERATION",
        "traceId": "t",
        "startTime": NOON,
        "model": "m",
        "input": HI,
        "modelParameters": {"temperature": 0, "max_tokens": "inf"},
        "output": MESSAGE,
        "usage": {"input": 6, "output": 4, "unit": "TOKENS"},
    },
    "Langfuse's export": {
        "type": "GENERATION",
        "trace_id": "t",
        "start_time": NOON,
        "provided_model_name": "m",
        "input": json.dumps({"messages": HI}),
        "model_parameters": '{"temperature": "0"}',
        "output": json.dumps(MESSAGE),
        "usage_details": {"input": 6, "output": 4},
    },
    "Helicone": {"request_id": "1", "request_created_at": NOON, "request_body": BODY, "response_body": REPLY},
    "home-made": {"ts": NOON, "session_id": "s", "host": "a", **BODY, "tools": None, "response": REPLY},
}


@pytest.fixture
def report(run):
    def report(name, *flags):
        result = run("replay", name, "--no-semantic", "--eviction", "lru", "--json", *flags)
        assert result.status == 0, result.err
        return result.json

    return report


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize("fields", LOGS.values(), ids=LOGS)
def test_each_tools_row_gives_the_request_that_was_sent(tmp_path, fields, suffix):
    with (path := tmp_path / f"log.{suffix}").open("w", newline="") as file:
        if suffix == "csv":
            cells = [json.dumps(cell) if isinstance(cell, dict | list) else cell for cell in fields.values()]
            csv.writer(file).writerows([fields, cells])
        else:
            json.dump(fields, file)
    (logged,) = read_requests(path)
    assert (logged.path, json.loads(logged.body)) == ("/v1/chat/completions", BODY)
    assert (logged.time, logged.answer, logged.usage) == (TIME, "Hello", Usage(6, 4))


@pytest.mark.parametrize("tool", ["own", "langfuse", "helicone", "litellm-spend", "litellm-payload"])
def test_logs_of_ten_calls_and_two_questions(report, shared_data, tool):
    assert report(shared_data / "files" / f"log-{tool}.jsonl")["ceiling"] == 0.8


def test_the_report_says_what_became_of_each_column(report, write):
    span = {"type": "SPAN", "traceId": "t", "input": {"step": 1}}
    assert report(write("log.jsonl", LOGS["Langfuse's API"], span))["columns"] == [
        "log.jsonl: The request is taken from model, input, modelParameters. Also read: startTime, output, "
        "usage. Passed over: type, traceId. Rows that are not calls to a model: 1."
    ]


@pytest.mark.parametrize("messages", ["{}", [{"role": "user", "content": "redacted-by-litellm"}]])
def test_rows_without_their_prompts_are_not_called_repeats(run, write, messages):
    row = {
        "call_type": "acompletion",
        "id": 1,
        "model": "m",
        "messages": messages,
        "proxy_server_request": "{}",
    }
    result = run("replay", write("log.jsonl", row, row))
    assert result.status and "store_prompts_in_spend_logs" in result.err


def test_a_failed_call_stores_nothing(report, write):
    rows = [LOGS["Helicone"] | {"response_status": status} for status in (429, 200, 200, 200)]
    assert report(write("log.jsonl", *rows))["ceiling"] == 0.5


def test_a_chosen_column_goes_before_a_usual_name(report, write):
    rows = [{"question": f"Q{at}", "Frage": "Hi"} for at in range(4)]
    assert report(write("log.jsonl", *rows), "--column", "question=frage")["ceiling"] == 0.75


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-01 12:00:00,000", "2026/3/1 12:00", "01.03.2026 12:00", "2026-03-01 12:00:00 UTC"),
        *("Sun, 01 Mar 2026 13:00:00 +0100", "March 1, 2026 12:00 PM", "1-Mar-26 12:00", "20260301T120000Z"),
        *("[01/Mar/2026:12:00:00 +0000]", "1772366400", "46082.5", "1,772,366,400,000"),
    ],
)
def test_usual_spellings_of_a_date(tmp_path, text):
    (tmp_path / "log.csv").write_text(f'time,question\n"{text}",Hi\n')
    assert [logged.time for logged in read_requests(tmp_path / "log.csv")] == [TIME]


def test_the_order_of_day_and_month_is_never_guessed(tmp_path, report):
    def first_time(*dates, **options):
        (tmp_path / "log.csv").write_text("time,question\n" + "".join(f"{day} 12:00,Hi\n" for day in dates))
        return next(read_requests(tmp_path / "log.csv", **options)).time

    assert first_time("01/03/2026", "13/03/2026") == first_time("3/1/26", "3/13/26") == TIME
    assert first_time("03/01/2026", "03/02/2026", day_first=False) == TIME
    assert first_time("03/01/2026", "03/02/2026") is None
    assert any("--date-order" in note for note in report("log.csv")["notes"])
    assert report("log.csv", "--date-order", "mdy")["layers"][0]["hit_rate_by_ttl"]["7d"] == 0.5
    assert report("log.csv", "--date-order", "dmy")["layers"][0]["hit_rate_by_ttl"]["7d"] == 0


@pytest.fixture
def import_faq(run, tmp_path):
    def import_faq(text, *flags):
        (tmp_path / "faq.csv").write_text(text)
        return run("import", "--faq", "faq.csv", "--model", "m", "--store", "store", *flags)

    return import_faq


def test_an_faqs_columns_can_be_named_or_numbered(import_faq):
    rows = "Wann, bitte?;Um neun.\nWo?;Hier.\n"
    assert "--column question=HEADING" in import_faq(f"Frage;Antwort\n{rows}").err
    named = "--column", "question=Frage", "--column", "answer=antwort"
    assert "Pinned 2 rows" in import_faq(f"Frage;Antwort\n{rows}", *named).out
    assert "Pinned 2 rows" in import_faq(rows, "--column", "question=1", "--column", "answer=2").out
    assert "no column 'Frage'" in import_faq("question,answer\nA,B\n", *named).err
    assert "question, answer" in import_faq(rows, "--column", "frage=1").err


def test_an_faqs_bad_rows_can_be_skipped_and_are_listed(import_faq):
    text = "question,answer\nA,1\nA,2\nB,3,4\nC,\nD,5\n"
    assert "--skip-bad-rows" in import_faq(text).err
    result = import_faq(text, "--skip-bad-rows")
    assert "Pinned 2 rows" in result.out
    assert [line.split(":")[0] for line in result.err.splitlines()] == [
        f"Skipped faq.csv, line {line}" for line in (3, 4, 5)
    ]


def test_the_columns_of_pairs_can_be_named(tmp_path):
    from rehit.semantic.pairs import read_pairs

    (tmp_path / "pairs.csv").write_text("x,b,similar\nA,B,1\nA,C,maybe\nA,D,no\n")
    skipped = []
    pairs = read_pairs(tmp_path / "pairs.csv", chosen={"a": "x"}, on_bad=skipped.append)
    assert (pairs, [error.line for error in skipped]) == ([("A", "B", True), ("A", "D", False)], [3])


def test_a_log_that_release_0_1_0_recorded(report):
    log = Path(__file__).parents[1] / "releases" / "0.1.0" / "traffic.jsonl"
    found = report(log)
    assert (found["requests"], found["ceiling"], found["causes"]["hit_rate_if_fixed"]) == (10, 0.2, 0.5)
    assert {cause["kind"] for cause in found["causes"]["causes"]} == {"sampled", "keys", "end-user"}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("tool", "paging"),
    [
        ("Langfuse's API", {"meta": {"page": 1}}),
        ("Helicone", {"error": None}),
        ("LiteLLM's spend log", {"total": 4, "page": 1, "page_size": 2, "total_pages": 2}),
    ],
)
def test_pages_saved_from_a_tools_api(tmp_path, tool, paging, indent):
    page = json.dumps({"data": [LOGS[tool]] * 2} | paging, indent=indent)
    (tmp_path / "log.json").write_text(f"{page}\n{page}\n")
    assert [json.loads(logged.body) for logged in read_requests(tmp_path / "log.json")] == [BODY] * 4


@pytest.mark.parametrize("field", ["contents", "messages"])
def test_the_models_column_counts_where_the_body_names_no_model(report, write, field):
    body = {
        "contents": {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]},
        "messages": {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {}},
    }[field]
    rows = [{"request_body": body, "request_model": model} for model in "aabb"]
    assert report(write("log.jsonl", *rows))["ceiling"] == 0.5


def test_a_call_that_litellm_refused_does_not_stop_the_replay(report, write):
    good = LOGS["LiteLLM's spend log"]
    refused = good | {"call_type": "", "status": "failure", "proxy_server_request": "{}"}
    found = report(write("log.jsonl", refused, good, good))
    assert found["ceiling"] == 0.5 and "not calls to a model: 1." in found["columns"][0]


def test_the_report_warns_of_prompts_that_litellm_cut_short(report, write):
    messages = [{"role": "user", "content": "A... (litellm_truncated skipped 500 chars) ...Z"}]
    row = LOGS["LiteLLM's spend log"] | {"proxy_server_request": BODY | {"messages": messages}}
    assert "cut short: 2." in report(write("log.jsonl", row, row))["columns"][0]


def test_a_log_of_samples_alone_does_not_ask_for_prices(report, write):
    row = BODY | {"model": "gpt-4o-mini", "temperature": 1}
    assert not any("No price" in note for note in report(write("log.jsonl", row, row))["notes"])


def test_a_timestamp_in_the_system_field_of_a_single_prompt_is_found(report, write):
    bodies = [{"model": "m", "system": f"Now: 2026-03-01T12:00:0{at}Z", "prompt": "Hi"} for at in range(4)]
    rows = [{"path": "/api/generate", "body": body} for body in bodies]
    assert report(write("log.jsonl", *rows))["causes"]["hit_rate_if_fixed"] == 0.75
