"""The runner notices a broken example, and lets none reach a real provider."""

import pytest

from tests.docs.pages import anchors_in, blocks_in
from tests.docs.runner import ExampleFailed, run_examples
from tests.docs.stand_ins import StandIns


def page(*blocks):
    return blocks_in("".join(f"```{language}\n{text}\n```\n" for language, text in blocks))


@pytest.mark.parametrize("broken", [("python", "print(undefined)"), ("sh", "false | cat\ntrue")])
def test_a_broken_example_is_named_by_its_line(broken, tmp_path):
    with pytest.raises(ExampleFailed, match="line 4"):
        run_examples(page(("sh", "true"), broken), tmp_path)


def test_later_examples_get_the_files_and_variables_of_earlier_ones(tmp_path):
    blocks = page(
        ("sh", "export GREETING=hello"),
        ("python", "# names.py\nNAME = 'Ann'"),
        ("python", "import os, names\nprint(os.environ['GREETING'], names.NAME)"),
    )
    assert "hello Ann" in run_examples(blocks, tmp_path)


def test_the_developers_keys_do_not_reach_an_example(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    monkeypatch.setenv("MISTRAL_API_KEY", "private-key")
    output = run_examples(page(("sh", "env")), tmp_path)
    assert "OPENAI_API_KEY=dummy" in output and "private-key" not in output


@pytest.mark.parametrize(
    "text",
    ["rehit serve --upstream ollama", 'upstream = "gemini"', "OpenAI(base_url='https://api.groq.com/v1')"],
)
def test_a_provider_is_replaced_with_a_mock(text, tmp_path):
    with StandIns(tmp_path) as stand_ins:
        assert "http://127.0.0.1:" in stand_ins.replaced_in(text)


@pytest.mark.parametrize(
    "text",
    ["rehit serve --upstream OpenAI", 'upstream = ["ollama"]', "curl api.openai.com/v1", "cat s3://bucket/a"],
)
def test_a_server_that_was_not_replaced_is_refused(text, tmp_path):
    with StandIns(tmp_path) as stand_ins, pytest.raises(ValueError, match="could reach a real server"):
        stand_ins.replaced_in(text)


def test_anchors_are_spelled_as_on_github():
    assert anchors_in("# The `--ttl` flag, again\n## Keys\n## Keys\n") == {
        "the---ttl-flag-again",
        "keys",
        "keys-1",
    }
