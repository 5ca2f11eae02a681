"""`rehit import --faq`, `rehit calibrate` and `rehit serve --semantic`, as a user runs them."""

import json
import sys

import anthropic
import openai
import openpyxl
import pytest

from rehit.core.errors import InputError
from rehit.semantic.faq.importing import read_faq
from tests.semantic.simulation import Asked, Simulation, judged_pair
from tests.semantic.support import questions, varied
from tests.support.gateway import cache_status, is_hit, rehit, text_of, wait_for
from tests.support.provider import Scripted, chat_reply

FAQ = {"When do you open?": "At nine, every day.", "Do you ship to Norway?": 'Yes;\nsee "Shipping".'}
CSV = (
    "Help page\r\n\r\nQuestion;ANSWER\r\nWhen do you open?;At nine, every day.\r\n"
    ';\r\nDo you ship to Norway?;"Yes;\r\nsee ""Shipping""."\r\n'
)
WITHOUT_NUMPY = (
    sys.executable,
    "-c",
    "import sys; sys.modules['numpy'] = None; from rehit.cli.main import main; main()",
)


def outcome(response):
    return cache_status(response).get("detail") if is_hit(response) else "miss"


def test_a_faq_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode("utf-16"))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in FAQ.items()))
    book = openpyxl.Workbook()
    for row in [("Questions", "Answers"), *FAQ.items(), *FAQ.items()]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [read_faq(tmp_path / name) for name in ("a.csv", "a.jsonl", "a.xlsx")] == [FAQ] * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer\nA?,one\nA? ,two\n", "line 3.*line 2"),
        ("question,answer\nA?,\n", "line 2"),
        ("question,answer\n", "no rows"),
    ],
)
def test_a_bad_faq_names_its_fault(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_faq(tmp_path / "a.csv")


def test_pinned_rows_answer_exact_questions_without_the_extra(tmp_path, start_gateway, provider):
    def pin(*flags):
        arguments = ("import", "--faq", "faq.csv", "--store", gateway.store, "--json", *flags)
        return json.loads(rehit(tmp_path, *arguments, command=WITHOUT_NUMPY).stdout)

    (tmp_path / "faq.csv").write_text(CSV)
    gateway = start_gateway("--upstream", provider.url, command=WITHOUT_NUMPY)
    question = "When do you open?"
    gateway.ask(question)
    tenant = wait_for(
        lambda: (
            rehit(
                tmp_path,
                "inspect",
                cache_status(gateway.ask(question))["key"],
                "--store",
                gateway.store,
                "--json",
            ).stdout
        )
    )
    assert pin("--model", "m", "--tenant", json.loads(tenant)["tenant"]) == {
        "imported": 2,
        "entries": 2,
        "replaced": 1,
    }
    wait_for(lambda: outcome(gateway.ask(question, {"cache-control": "no-store"})) == "pinned")
    assert text_of(gateway.ask(question, stream=True, temperature=0.3)) == FAQ[question]

    def under(system, model="m"):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return outcome(gateway.ask(question, {"cache-control": "no-store"}, messages=turns, model=model))

    assert outcome(gateway.ask(question, {"rehit-tags": "user-42"})) == "pinned"
    assert gateway.purge(tag="user-42") == 0
    assert under("Be brief.") == "pinned"
    for change in (
        {"key": "sk-two"},
        {"model": "other"},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"messages": [{"role": role, "content": question} for role in ("user", "assistant", "user")]},
    ):
        assert outcome(gateway.ask(question, **change)) == "miss", change
    pin("--model", "shop", "--system", "You sell hats.")
    wait_for(lambda: under("You sell hats.", "shop") == "pinned")
    assert under("You sell boats.", "shop") == "miss"


def test_the_gateway_serves_paraphrases_to_the_real_sdks(tmp_path, start_gateway, provider):
    (tmp_path / "faq.csv").write_text(CSV)
    assert rehit(tmp_path, "import", "--faq", "faq.csv", "--model", "m", "--store", "store").returncode == 0
    gateway = start_gateway(
        "--upstream", provider.url, "--semantic", "--similarity", "0.8", "--audit-rate", "0"
    )
    provider.script.append(Scripted(chat_reply("Yes.")))
    assert text_of(gateway.ask("What time do you open?")) == FAQ["When do you open?"]
    assert outcome(gateway.ask("Do you ship to Sweden?")) == "miss"

    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sk-one")
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="sk-one")
    stored, asked = (
        [{"role": "user", "content": f"How {verb} I reset my password?"}] for verb in ("do", "can")
    )
    chat = client.chat.completions.create(model="m", messages=stored).choices[0].message.content
    response = client.responses.create(model="m", input=stored[0]["content"], store=False).output_text
    message = claude.messages.create(model="m", max_tokens=9, messages=stored).content[0].text
    calls = len(provider.calls)
    chunks = client.chat.completions.create(model="m", messages=asked, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == chat
    with client.responses.stream(model="m", input=asked[0]["content"], store=False) as stream:
        assert stream.get_final_response().output_text == response
    with claude.messages.stream(model="m", max_tokens=9, messages=asked) as stream:
        assert stream.get_final_text() == message
    assert len(provider.calls) == calls

    key = cache_status(gateway.ask(asked[0]["content"]))["key"]
    assert gateway.post("/rehit/api/feedback", {"key": key, "correct": False}).json()["purged"] == 1
    assert outcome(gateway.ask(asked[0]["content"])) == "miss"
    assert gateway.stats()["semantic"]["feedback_wrong"] == 1


def test_calibrate_prints_plots_and_saves_a_projection(tmp_path):
    asked = sorted(questions(40), key=lambda pair: pair[1])
    pairs = [
        (a, b, one == other)
        for step in (1, 9)
        for (a, one), (b, other) in zip(asked, asked[step:], strict=False)
    ]
    (tmp_path / "pairs.tsv").write_text(
        "A\tB\tSame\n" + "".join(f"{a}\t{b}\t{'yes' if same else 'no'}\n" for a, b, same in pairs)
    )
    printed = rehit(tmp_path, "calibrate", "pairs.tsv")
    assert "--semantic --similarity 0." in printed.stdout and "too few to be sure" in printed.stdout
    assert (tmp_path / "calibration.png").read_bytes().startswith(b"\x89PNG")
    fitted = json.loads(
        rehit(
            tmp_path, "calibrate", "pairs.tsv", "--json", "--no-plot", "--save", "p", "--dimensions", "16"
        ).stdout
    )
    hits = [point["hits"] for point in fitted["curve"]]
    assert fitted["pairs"] < len(pairs) / 2 and hits == sorted(hits, reverse=True) and hits[0] > 0
    assert (tmp_path / "p").stat().st_size < 384 * 17 * 4


def test_calibrate_measures_a_judge_model_and_a_judge_function(tmp_path, provider):
    rows = [
        "Open?;Hours?;yes;At nine",
        "Ship?;Deliver?;yes;",
        "Open?;Shut?;no;At nine",
        "Ship?;Sell?;no;We do",
    ]
    (tmp_path / "pairs.csv").write_text("A;B;Same;Answer\n" + "\n".join(rows))
    replies = {("Hours?", "At nine"): "Yes.", ("Deliver?", "We do"): "Maybe", ("Shut?", "At nine"): "yes"}

    def answer(request):
        pair = judged_pair(request["messages"][0]["content"])
        return replies.get(pair, "no") if pair else "We do"

    provider.answer = answer
    command = "calibrate", "pairs.csv", "--upstream", provider.url, "--upstream-key", "sk-own"
    rates = json.loads(rehit(tmp_path, *command, "--judge", "upstream:referee", "--json").stdout)
    assert (rates["false_yes"], rates["false_no"], rates["unclear"]) == (0.5, 0.5, 1)
    assert {(call.json["model"], call.headers["authorization"]) for call in provider.calls} == {
        ("referee", "Bearer sk-own")
    }
    (tmp_path / "own.py").write_text("def judge(question, stored, new):\n    return stored == new\n")
    printed = rehit(tmp_path, *command, "--judge", "own.py:judge", "--model", "m").stdout
    assert "Wrong answers passed: 1 of 2" in printed and "Right answers failed: 1 of 2" in printed
    assert "--upstream" in rehit(tmp_path, "calibrate", "pairs.csv", "--judge", "upstream:referee").stderr


def test_plain_semantic_serves_real_answers_within_the_budget(start_gateway, provider):
    """From cold, through the gateway, with the real embedder and a judge that errs in 5% of cases."""
    stream = [Asked(question, topic, varied(question)) for question, topic in questions(300)]
    simulation = Simulation(stream)
    provider.answer = lambda request: simulation.reply(request["messages"][-1]["content"])
    gateway = start_gateway("--upstream", provider.url, "--semantic")
    replies = [gateway.ask(asked.question) for asked in stream]
    outcomes = [
        simulation.outcome(asked, reply.headers["cache-status"], text_of(reply))
        for asked, reply in zip(stream, replies, strict=True)
    ]
    hits = len(stream) - outcomes.count(None)
    assert hits >= 0.65 * len(stream) and outcomes.count(False) <= 0.02 * hits
    assert outcomes.index(True) < 100 and simulation.judge_calls <= 1.4 * hits
    wait_for(lambda: gateway.stats()["semantic"]["hits"] == hits)
    assert 0 < gateway.stats()["semantic"]["waited_share"] < 1
