"""The semantic cache, pinned answers, the dashboard, `explain` and `replay` work for every chat API."""

import json

import pytest

from tests.protocols.native import CASES
from tests.support.gateway import Gateway, cache_status, rehit, wait_for
from tests.support.provider import Provider

STORED, ASKED = "How do I reset my password?", "Please, what is the way to reset my password?"
ANSWER, PINNED = "Open the app and choose a new one.", "From nine to five."


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "faq.csv").write_text(f"question,answer\nWhen are you open?,{PINNED}\n")
    assert rehit(folder, "import", "--faq", "faq.csv", "--model", "*", "--store", "store").returncode == 0
    flags = "--semantic", "--similarity", 0.7, "--audit-rate", 0, "--record", "log.jsonl"
    with Provider() as provider, Gateway(folder, "--upstream", provider.url, *flags) as gateway:
        provider.answer = lambda _: ANSWER
        yield gateway


def ask(gateway, case, question, stream=False):
    """What the cache did, and the text of the answer."""
    reply = gateway.post(case.paths[stream], case.body(stream, question))
    api, query = case.parse(stream)
    return cache_status(reply), api.answer_text(api.read(query, reply.headers["content-type"], reply.content))


@pytest.mark.parametrize("name", CASES)
def test_paraphrases_pinned_answers_and_the_dashboard(gateway, name):
    case = CASES[name]
    key = ask(gateway, case, STORED)[0]["key"]
    for question, expected in ((ASKED, ("semantic", ANSWER)), ("When are you open?", ("pinned", PINNED))):
        status, text = ask(gateway, case, question, stream=True)
        assert (status["detail"], text) == expected
    shown = wait_for(lambda: gateway.admin(f"api/entry?key={key}").json())
    assert (shown["prompt"], shown["answer"]) == ([{"role": "user", "text": STORED}], ANSWER)


def test_replay_reads_their_log(gateway):
    log = gateway.folder / "log.jsonl"
    for case in CASES.values():
        for stream in (False, True):
            ask(gateway, case, "Where is the zebra?", stream)
    wait_for(lambda: log.read_text().count("zebra") == 2 * len(CASES))
    lines = [line for line in log.read_text().splitlines(keepends=True) if "zebra" in line]
    assert {json.loads(line)["answer"] for line in lines} == {ANSWER}
    (gateway.folder / "zebra.jsonl").write_text("".join(lines))
    assert "50.00%" in rehit(gateway.folder, "replay", "zebra.jsonl", "--no-semantic").stdout


@pytest.mark.parametrize(
    ("name", "system"),
    [
        ("gemini", lambda text: {"systemInstruction": {"parts": [{"text": text}]}}),
        ("converse", lambda text: {"system": [{"text": text}]}),
    ],
)
def test_explain_finds_a_timestamp_and_a_rule_for_it(tmp_path, name, system):
    for file, time in (("a.json", "2026-01-02T03:04:05Z"), ("b.json", "2026-01-02T03:09:11Z")):
        (tmp_path / file).write_text(json.dumps(CASES[name].body(**system(f"Be brief. It is {time}."))))
    assert "[[ignore]]" in rehit(tmp_path, "explain", "a.json", "b.json").stdout
