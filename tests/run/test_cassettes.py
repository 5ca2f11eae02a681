"""Answers as files to commit."""

import json
import shutil

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rehit.run.cassettes.recording import as_yaml
from tests.run.programs import APPLICATION, ASK
from tests.support.provider import Scripted, chat_reply

RECORD, REPLAY = ("--cassette", "tapes"), ("--cassette", "tapes", "--offline")


def files(folder):
    return {path.name: path.read_bytes() for path in (folder / "tapes").iterdir()}


def test_an_application_replays_under_another_key_with_the_upstream_gone(run, provider, tmp_path):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
    }
    provider.script.append(Scripted(chat_reply(None, tool_calls=[call], finish_reason="tool_calls")))
    recorded = run(APPLICATION, *RECORD)
    assert recorded.returncode == 0, recorded.stderr
    assert "Rain in Oslo" in recorded.stdout
    before = files(tmp_path)
    assert len(before) == len(provider.calls) == 10
    assert not any(b"canary" in text or provider.url.encode() in text for text in before.values())
    (story,) = [text.decode() for text in before.values() if b"is_stream" in text]
    assert '      Tell me a story.\n      Make it "très" short.\n' in story
    assert "\nanswer: answer 3\n" in story

    provider.close()
    replayed = run(APPLICATION, *REPLAY, env={"OPENAI_API_KEY": "sk-another", "REHIT_SECRET": "x" * 64})
    assert (replayed.returncode, replayed.stdout, files(tmp_path)) == (0, recorded.stdout, before)
    assert not (tmp_path / "user-cache").exists()


def test_deleting_a_file_records_that_call_again_and_unused_files_are_reported(run, provider, tmp_path):
    run(ASK + "ask('Apple'); ask('Pear'); ask('Plum')", *RECORD)
    (pear,) = (tmp_path / "tapes").glob("pear-*")
    pear.unlink()
    again = run(ASK + "ask('Apple'); ask('Pear')", *RECORD)
    assert again.stdout == "answer 1\nanswer 4\n"
    assert "1 of the cassette's files unused:\n  tapes/plum-" in again.stderr


def test_an_unrecorded_call_shows_its_difference_and_is_not_retried(run, provider):
    run(ASK + "ask('Be brief.\\nThe capital of France?'); ask('Something else')", *RECORD)
    program = """
import openai
try:
    openai.OpenAI().chat.completions.create(
        model="gpt-4o", messages=[{"role": "user", "content": "Be brief.\\nThe capital of Spain?"}]
    )
except openai.APIStatusError as error:
    print(error)
"""
    result = run(program, *REPLAY)
    assert (result.returncode, "1 call, 0 hits" in result.stderr) == (3, True)
    for output in (result.stdout, result.stderr):
        assert "-    The capital of France?\n+    The capital of Spain?" in output


def test_two_branches_that_record_one_call_merge_and_either_form_replays(run, tmp_path):
    run(ASK + "ask('A')", "--cassette", "branch")
    run(ASK + "ask('A')", *RECORD)
    shutil.copytree(tmp_path / "branch", tmp_path / "tapes", dirs_exist_ok=True)
    assert len(files(tmp_path)) == 2
    streaming = """
import openai
messages = [{"role": "user", "content": "A"}]
stream = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in stream))
"""
    assert run(streaming, *REPLAY).stdout in ("answer 1\n", "answer 2\n")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) * 3 // 4],
        lambda text: "<<<<<<< HEAD\n" + text,
        lambda text: text.replace('"choices": [', ""),
        lambda text: text.replace("rehit_cassette: 1", "rehit_cassette: 2"),
        lambda text: "[" * 100_000,
    ],
)
def test_a_damaged_file_is_named(run, tmp_path, damage):
    run(ASK + "ask('A')", *RECORD)
    (file,) = (tmp_path / "tapes").iterdir()
    file.write_text(damage(file.read_text()))
    result = run(ASK + "ask('A')", *REPLAY)
    assert (result.returncode, f"the cassette tapes/{file.name}" in result.stderr) == (3, True)


def test_a_checkout_on_windows_replays(run, tmp_path):
    run(ASK + "ask('A\\nB')", *RECORD)
    (file,) = (tmp_path / "tapes").iterdir()
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert run(ASK + "ask('A\\nB')", *REPLAY).stdout == "answer 1\n"


def test_rules_apply_and_credentials_in_the_body_stay_out(run, tmp_path):
    rules = "[[exclude]]\npattern = 'diagnosis'\n[[ignore]]\npattern = 'at \\d+'\nroles = ['user']"
    (tmp_path / "rehit.toml").write_text(rules)
    run(ASK + "ask('My diagnosis'); ask('Hello at 1200', api_key='body-canary')", *RECORD)
    (text,) = files(tmp_path).values()
    assert not any(word in text for word in (b"diagnosis", b"1200", b"canary"))
    assert run(ASK + "ask('Hello at 1305', api_key='another')", *REPLAY).stdout == "answer 2\n"


def test_what_the_gateway_would_not_cache_is_replayed_only_offline(run, provider, tmp_path):
    program = (
        ASK
        + "ask('News?', web_search_options={'a': 1}); ask('JSON', response_format={'type': 'json_object'})"
    )
    run(program, *RECORD)
    before = files(tmp_path)
    assert run(program, *RECORD).stdout == "answer 3\nanswer 4\n"
    assert (run(program, *REPLAY).stdout, files(tmp_path)) == ("answer 1\nanswer 2\n", before)
    provider.answer = lambda _: json.dumps({"healed": True})
    run(program, *RECORD)
    assert (run(program, *REPLAY).stdout, len(files(tmp_path))) == ('answer 1\n{"healed": true}\n', 2)


@settings(max_examples=400)
@given(
    st.text(st.sampled_from("a \t\n\r\x85\u2028\ufeff\x00é#:-'\"") | st.characters(exclude_categories=["Cs"]))
)
def test_any_text_survives_the_file(text):
    value = {"body": text, "list": [{"user": text}], "last": "x"}
    for loader in (yaml.SafeLoader, yaml.CSafeLoader):
        assert yaml.load(as_yaml(value).encode(), loader) == value


def test_a_key_that_is_an_ordinary_word_stays_in_the_answer(run, provider):
    provider.script.append(Scripted(chat_reply("Ask me anything")))
    run(ASK + "ask('A')", *RECORD, env={"OPENAI_API_KEY": "anything"})
    assert run(ASK + "ask('A')", *REPLAY).stdout == "Ask me anything\n"


AT_ONCE = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(6) as pool:
    list(pool.map(lambda temperature: ask("A", temperature=temperature), [0, 0, 0, 1, 1, 1]))
"""


def test_calls_at_once_are_recorded_once_or_as_samples(run, provider, tmp_path):
    recorded, replayed = run(ASK + AT_ONCE, *RECORD), run(ASK + AT_ONCE, *REPLAY)
    assert (len(provider.calls), len(files(tmp_path)), replayed.returncode) == (4, 4, 0)
    assert sorted(recorded.stdout) == sorted(replayed.stdout)


def test_a_call_that_cannot_be_written_down_is_still_answered(run):
    nested = "deep = []\nfor _ in range(195): deep = [deep]\nask('A', extra=deep); ask('\\ud800')"
    assert run(ASK + nested, *RECORD).stdout == "answer 1\nanswer 2\n"
