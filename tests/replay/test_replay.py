import gzip
import itertools
import json
import re
import tracemalloc
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.replay import curves
from rehit.replay.analysis import ReplayOptions, replay
from rehit.replay.simulate import BELADY, Keys, simulate
from tests.core.eviction.workloads import zipf
from tests.support.gateway import chat_request

POLICIES = {"lru", "lfu", "s3fifo", "gdsf", "learned", "auto"}


@pytest.fixture
def report(run):
    def report(*arguments):
        result = run("replay", *arguments, "--json", "--semantic-limit", 0)
        assert result.status == 0, result.err
        return result.json | {layer["name"]: layer for layer in result.json["layers"]}

    return report


def rate(found, policy):
    (run,) = (run for run in found["runs"] if run["policy"] == policy)
    return run["hit_rate"]


def test_a_trace_counts_only_unbroken_prefixes(report, write):
    chains = [1, 2, 3], [1, 2, 4], [5, 6], [1, 2, 3]
    found = report(
        write("t.jsonl", *({"input_length": 512 * len(ids), "hash_ids": ids} for ids in chains)),
        "--capacity",
        3,
    )
    assert {run["policy"] for run in found["runs"]} == POLICIES
    assert (found["ceiling"], rate(found, "lru"), found["belady"][0]["hit_rate"]) == (5 / 11, 3 / 11, 5 / 11)
    assert found["prefix"]["tokens_saved"] == 5 * 512


def test_the_published_figures_of_a_mooncake_trace(report, shared_data):
    trace = shared_data / "traces" / "mooncake_synthetic.jsonl.gz"
    found = report(trace, "--capacity", "5,000", "--eviction", "lru", "--eviction", "auto")
    assert found["ceiling"] == pytest.approx(0.6396, abs=5e-5)
    assert rate(found, "lru") == pytest.approx(0.279, abs=5e-4)
    assert 0.96 * rate(found, "lru") <= rate(found, "auto") <= found["belady"][0]["hit_rate"]


def test_keys_are_the_gateways_own(report, write):
    hi = chat_request("Hi")
    same = [
        dict(reversed(hi.items())),
        hi | {"stream": True, "store": True},
        hi | {"timestamp": 5, "id": "row"},
    ]
    other = [
        hi | {"top_k": 5},
        hi | {"model": "m2"},
        hi | {"tenant": "t"},
        {"body": hi, "headers": {"Rehit-Sample": 2}},
    ]
    never = [hi | {"web_search_options": {"a": 1}}] * 2
    found = report(write("r.jsonl", hi, *same, *other, *never))
    assert (found["exact"]["hits"], found["exact"]["bypassed"], found["ceiling"]) == (
        3,
        {"hosted-tool": 2},
        0.3,
    )


def test_rules_and_prices_come_from_the_configuration(report, write, tmp_path):
    usage = {"prompt_tokens": 1000, "completion_tokens": 500}
    rows = [
        chat_request(text, trace=n) | {"usage": usage}
        for n, text in enumerate(["Hi", "Hi", "Hi", "pin 1", "pin 1"])
    ]
    assert report(write("r.jsonl", *rows))["ceiling"] == 0
    config = (
        "[prices]\nm = {input = 2, output = 4}\n[[ignore]]\nfield = 'trace'\n[[exclude]]\npattern = 'pin'"
    )
    (tmp_path / "rehit.toml").write_text(config)
    exact = report("r.jsonl")["exact"]
    assert (exact["hits"], exact["tokens_saved"], exact["money_saved"]) == (2, 3000, 0.008)
    assert exact["bypassed"] == {"rule": 2}


def test_a_batch_file_fills_each_layer(report, write):
    def line(url, body):
        return {"custom_id": f"c{next(ids)}", "method": "POST", "url": url, "body": body}

    ids, system = itertools.count(), {"role": "system", "content": "Be brief. " * 200}
    chats = [{"model": "m", "messages": [system, {"role": "user", "content": text}]} for text in "aab"]
    batches = [{"model": "e", "input": texts} for texts in (["A", "B"], ["B", "C", "A"])]
    lines = [line("/v1/chat/completions", body) for body in chats] + [
        line("/v1/embeddings", body) for body in batches
    ]
    found = report(write("batch.jsonl", *lines, line("/v1/vector_stores", {"name": "x"})))
    assert [(found[name]["hits"], found[name]["lookups"]) for name in ("exact", "embedding", "prefix")] == [
        (1, 3),
        (2, 5),
        (7, 14),
    ]
    assert "1 requests go to routes" in found["notes"][0]


QUESTIONS = ["Où est-ce?", "Hi; you", "Où est-ce?", "Hi; you", "Bye"]
QUOTED = [f'"{text}"' for text in QUESTIONS]


def _cell(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("q.csv", "\n".join(["question", *QUOTED]).encode()),
        (
            "q.csv",
            "\r\n".join(
                ["Support log", "", "ID;Prompt", *(f"{n};{q}" for n, q in enumerate(QUOTED)), ";"]
            ).encode("utf-16"),
        ),
        (
            "q.csv",
            "\n".join(
                ["model,messages", *(f"m,{_cell(chat_request(q)['messages'])}" for q in QUESTIONS)]
            ).encode(),
        ),
        (
            "q.csv",
            "\n".join(
                ["id,Request", *(f"{n},{_cell(chat_request(q))}" for n, q in enumerate(QUESTIONS))]
            ).encode(),
        ),
        ("q.txt", "\n\n".join(QUESTIONS).encode("utf-8-sig")),
        ("q.jsonl.gz", gzip.compress("\n".join(json.dumps({"Text": q}) for q in QUESTIONS).encode())),
        ("q.json", json.dumps([chat_request(q) for q in QUESTIONS], indent=2).encode()),
        ("q.jsonl", "\n".join(json.dumps({"model": "m", "input": q}) for q in QUESTIONS).encode()),
        (
            "q.jsonl",
            "\n".join(json.dumps({"custom_id": "c", "params": chat_request(q)}) for q in QUESTIONS).encode(),
        ),
    ],
    ids=range(9),
)
def test_every_form_of_a_file_gives_the_same_figures(report, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    found = report(name)
    assert (found["requests"], found["layer"], found["ceiling"]) == (5, "exact", 0.4)


def test_a_questions_other_columns_do_not_get_in_the_way(report, tmp_path):
    (tmp_path / "q.csv").write_text(
        "Date,URL,Question,Cost,Latency ms\n" + "01/02/2026,/help,Hi,$0.25,1500\n" * 3
    )
    found = report("q.csv")
    assert [found["exact"][name] for name in ("hits", "money_saved", "seconds_saved")] == [2, 0.5, 3]
    assert "No ttl was tried" in found["notes"][0] and "q.csv, line 2" in found["notes"][0]


@pytest.mark.parametrize(("start", "hour"), [(1.7e9, 3600), (1.7e12, 3.6e6), (46_000, 1 / 24)])
def test_times_are_read_in_their_unit(report, write, start, hour):
    rows = ({"question": "Hi", "timestamp": start + 2 * hour * number} for number in range(2))
    assert list(report(write("q.jsonl", *rows))["exact"]["hit_rate_by_ttl"].values()) == [0, 0, 0.5, 0.5, 0.5]


def test_paraphrases_go_through_the_real_matcher(run, write):
    asked = [
        ("How do I reset my password?", "reset"),
        ("What is the weather like on Mars?", "mars"),
        ("Please, what is the way to reset my password?", "reset"),
        ("Tell me, what is the weather like up on Mars?", "another answer"),
    ]
    for labels, wrong_hits in ((True, 1), (False, None)):
        write("q.jsonl", *({"question": text, "label": label if labels else None} for text, label in asked))
        layers = run("replay", "q.jsonl", "--json", "--similarity", 0.7).json["layers"]
        assert [layers[1][name] for name in ("name", "hits", "wrong_hits")] == ["semantic", 2, wrong_hits]


def test_a_matcher_that_cannot_load_leaves_the_other_layers(run, write, tmp_path):
    (tmp_path / "model").mkdir()
    write("q.jsonl", *({"question": text} for text in ("Hello", "Goodbye", "Hello")))
    found = run("replay", "q.jsonl", "--json", "--embedder", tmp_path / "model").json
    assert found["ceiling"] == 1 / 3 and "semantic layer was not measured" in found["notes"][0]


def test_a_dialogue_is_a_request_for_each_turn(report, write):
    history = [{"user": "A", "bot": "a"}, {"user": "B", "bot": "b"}]
    shared = [{"from": "human", "value": "A"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "B"}]
    found = report(write("d.jsonl", {"history": history}, {"conversations": shared}, {"turns": ["A", "C"]}))
    assert (found["requests"], found["exact"]["hits"]) == (6, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "a"', "line 2"),
        ('{"other": 1}', "Fields found: 'other'"),
        ('{"question": ""}', "is empty"),
        ('{"messages": 5}', "must be a list"),
        ('{"question": "a", "cost": -1}', "must be an amount"),
        ('{"url": "/v1/chat/completions", "body": {"input": "a"}}', "not a request to"),
        ('{"hash_ids": [1, 1.5]}', "whole numbers"),
        ('{"hash_ids": [1]}', "cannot be replayed together"),
        ('{"rehit_log": 2}', "has version 2"),
        ('{"custom_id": "c", "response": {}}', "batch's output"),
    ],
)
def test_a_bad_row_is_named_or_skipped(run, report, tmp_path, line, cause):
    (tmp_path / "f.jsonl").write_text(f'{{"question": "a"}}\n{line}\n{{"question": "a"}}\n')
    result = run("replay", "f.jsonl")
    assert result.status == 1 and "f.jsonl, line 2" in result.err and cause in result.err
    found = report("f.jsonl", "--skip-bad-rows")
    assert (found["skipped_rows"], found["ceiling"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["empty.jsonl"], "holds no requests"),
        (["absent.jsonl"], "Cannot read absent.jsonl"),
        (["f.jsonl", "--capacity", "0"], "from 1"),
        (["f.jsonl", "--eviction", "fifo"], "one of lru"),
        (["f.jsonl", "--html", "f.jsonl"], "would overwrite"),
        (["f.jsonl", "--html", "no/page.html"], "folder that exists"),
    ],
)
def test_bad_arguments_get_a_message(run, write, arguments, complaint):
    write("empty.jsonl"), write("f.jsonl", {"question": "a"})
    result = run("replay", *arguments)
    assert result.status and complaint in result.err


def test_the_advice_is_a_configuration_that_loads(run, report, write, tmp_path):
    rows = [{"question": f"q{number // 3}", "time": 1.7e9 + 1000 * number} for number in range(90)]
    found = report(write("f.jsonl", *rows))
    assert {item["setting"]: item["value"] for item in found["recommended"]} == {
        "eviction": "auto",
        "max_size": "10MB",
        "ttl": "1h",
    }
    assert found["exact"]["hit_rate_by_ttl"]["5m"] == 0
    table = run("replay", "f.jsonl", "--no-semantic").out
    assert "ceiling 66.67%" in table and "belady" in table
    (tmp_path / "rehit.toml").write_text(table.partition("Recommended rehit.toml")[2])
    assert run("replay", "f.jsonl", "--no-semantic").status == 0


def test_the_page_stands_alone_and_keeps_text_as_text(report, write, tmp_path):
    name = write(
        "<b>.jsonl", *({"question": f"q{key}", "cost": key + 1} for key in zipf(200, 40)), {"<i>": 1}
    )
    report(name, "--html", "out.html", "--skip-bad-rows")
    page = (tmp_path / "out.html").read_text()
    assert page.count("<svg") == 2 and page.count("<polyline") == 2 * len(POLICIES) + 1
    assert "&lt;b&gt;.jsonl" in page and "&lt;i&gt;" in page
    assert not re.search(r"<script|<link|src=|url\(|https?:", page)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9), st.integers(1, 3))
def test_beladys_bound_is_the_best_of_all_choices(uses, capacity):
    best = {frozenset(): 0}
    for key in uses:
        later = {}
        for held, hits in best.items():
            for kept in itertools.combinations(held | {key}, min(len(held | {key}), capacity)):
                later[frozenset(kept)] = max(later.get(frozenset(kept), 0), hits + (key in held))
        best = later
    assert simulate(Keys(uses, [0] * 5), BELADY, capacity).hits == max(best.values())


def test_sampled_runs_in_other_processes_agree_with_full_ones(monkeypatch):
    numbers = {}
    uses = array("I", [numbers.setdefault(key, len(numbers)) for key in zipf(40_000, 20_000)])
    stream, plan = Keys(uses, [0.0] * len(numbers)), curves.SimulationPlan(["lru"], [], lambda *_: None)
    full = curves.key_curves("exact", stream, len(uses), plan)
    monkeypatch.setattr(curves, "MAX_USES", 5000)
    monkeypatch.setattr(curves, "_USES_WORTH_PROCESSES", 0)
    sampled = curves.key_curves("exact", stream, len(uses), plan)
    assert sampled.note and not full.note and sampled.ceiling == full.ceiling
    assert [run.hit_rate for run in sampled.runs] == pytest.approx(
        [run.hit_rate for run in full.runs], abs=0.04
    )


def test_bodies_are_not_held(tmp_path):
    with (tmp_path / "big.jsonl").open("w") as file:
        for number in range(150):
            image = {
                "type": "image_url",
                "image_url": {"url": f"data:image/png;base64,{number}{'A' * 100_000}"},
            }
            print(json.dumps(chat_request([image])), file=file)
    tracemalloc.start()
    try:
        found = replay([tmp_path / "big.jsonl"], ReplayOptions(max_questions=0, policies=("lru",)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.requests == 150 and peak < 4_000_000
