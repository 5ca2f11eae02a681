import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.gateway import environment
from tests.support.provider import Scripted, chat_reply

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(tmp_path, provider):
    settings = {"OPENAI_BASE_URL": provider.url + "/v1", "OPENAI_API_KEY": "sk-one", "REHIT_STORE": "store"}

    def run_example(name, *arguments, stdin=None):
        command = [sys.executable, "-W", "error::UserWarning", EXAMPLES / name, "--model", "m", *arguments]
        env = environment(tmp_path, settings)
        return subprocess.check_output(command, cwd=tmp_path, env=env, input=stdin, text=True).splitlines()

    return run_example


def test_the_chatbot_embeds_and_asks_only_what_is_new(run, provider, tmp_path):
    (tmp_path / "fees.md").write_text("Transfers are free.")
    (tmp_path / "cards.md").write_text("Cards arrive in a week.")
    first = run("rag_chatbot.py", ".", "--embedding-model", "e", stdin="Any fees?\nAny fees?\n")
    assert first == ["2 chunks: 2 new, 0 gone", "answer 3", "answer 3"]
    (tmp_path / "fees.md").write_text("Transfers cost a pound.")
    second = run("rag_chatbot.py", ".", "--embedding-model", "e", stdin="Any fees?\n")
    assert second == ["2 chunks: 1 new, 1 gone", "answer 5"]
    assert (
        provider.calls[3].json["input"] == ["Transfers cost a pound."]
        and b"a pound" in provider.calls[4].body
    )


def test_the_agents_second_run_calls_neither_model_nor_tool(run, provider, tmp_path):
    (tmp_path / "notes.txt").write_text("one two")
    call = {
        "id": "x",
        "type": "function",
        "function": {"name": "describe_file", "arguments": '{"name": "notes.txt"}'},
    }
    provider.script.append(Scripted(chat_reply(None, finish_reason="tool_calls", tool_calls=[call])))
    assert run("agent.py", "How long?") == ["reading notes.txt", "answer 2"]
    assert run("agent.py", "How long?") == ["answer 2"] and len(provider.calls) == 2
    assert '"words": 2' in provider.calls[1].json["messages"][-1]["content"]


def test_the_evaluation_pays_only_for_new_samples(run, provider):
    assert (
        all("of 5 right, 5 distinct" in line for line in run("evaluation.py")) and len(provider.calls) == 15
    )
    assert all("7 distinct" in line for line in run("evaluation.py", "--samples", "7"))
    assert len(provider.calls) == 21
