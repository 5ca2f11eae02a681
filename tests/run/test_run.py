"""`rehit run` with the usual store."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.run.programs import ASK
from tests.support.gateway import REHIT, environment, rehit
from tests.support.provider import Scripted, chat_reply


def test_a_rerun_pays_only_for_what_is_new_also_after_a_crash(run, provider):
    crashed = run(ASK + "ask('A'); ask('A'); sys.stdout.flush(); os._exit(7)")
    assert (crashed.returncode, crashed.stdout) == (7, "answer 1\nanswer 2\n")
    assert crashed.stderr == "rehit: 2 calls, 0 hits, $0.00 saved (0 tokens)\n"
    whole = run(ASK + "ask('A'); ask('A'); ask('A')")
    assert (whole.returncode, whole.stdout) == (0, "answer 1\nanswer 2\nanswer 3\n")
    assert whole.stderr == "rehit: 3 calls, 2 hits, $0.00015 saved (30 tokens)\n"
    assert [call.headers["authorization"] for call in provider.calls] == ["Bearer sk-first-canary"] * 3


def test_offline_it_needs_no_key_and_fails_although_the_program_swallows_the_error(run, provider):
    run(ASK + "ask('The capital of France?')")
    keyless = {"OPENAI_API_KEY": None}
    assert run(ASK + "ask('The capital of France?')", "--offline", env=keyless).stdout == "answer 1\n"
    changed = run(ASK + "ask('The capital of Spain?'); post('/files', {})", "--offline", env=keyless)
    assert (changed.returncode, len(provider.calls)) == (3, 1)
    assert "Spain? here, The capital of France? recorded" in changed.stdout
    assert "2 not recorded" in changed.stderr


PROVIDERS = """
import anthropic, boto3, cohere, ollama
from google import genai

turns = [{"role": "user", "content": "A"}]
print(anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=turns).content[0].text)
gemini = genai.Client()
print(gemini.models.generate_content(model="m", contents="A").text)
print(ollama.chat("m", turns).message.content)
print(cohere.ClientV2().chat(model="m", messages=turns).message.content[0].text)
turns = [{"role": "user", "content": [{"text": "A"}]}]
reply = boto3.client("bedrock-runtime").converse(modelId="m", messages=turns)
print(reply["output"]["message"]["content"][0]["text"])
"""


def test_every_providers_sdk_is_pointed_at_the_gateway(run, provider):
    urls = ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "CO_API_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME")
    keys = ("ANTHROPIC_API_KEY", "GEMINI_API_KEY", "CO_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    env = (
        dict.fromkeys(urls, provider.url) | dict.fromkeys(keys, "dummy") | {"AWS_DEFAULT_REGION": "us-east-1"}
    )
    env["OLLAMA_HOST"] = provider.url.removeprefix("http://")
    first, second = run(PROVIDERS, env=env), run(PROVIDERS, env=env)
    assert first.stdout == second.stdout == "".join(f"answer {n}\n" for n in range(1, 6)), first.stderr
    assert (len(provider.calls), "5 calls, 5 hits" in second.stderr) == (5, True)


def test_it_says_when_no_call_arrived_and_passes_input_and_status_through(tmp_path):
    result = rehit(tmp_path, "run", "--", "sh", "-c", "cat; exit 5", "--help", stdin="typed")
    assert (result.returncode, result.stdout) == (5, "typed")
    assert "no call reached the cache" in result.stderr
    assert rehit(tmp_path, "run", "--", "no-such-program").returncode == 127
    assert rehit(tmp_path, "run").returncode == 2


def test_a_base_url_in_dotenv_is_not_replaced(run, tmp_path):
    (tmp_path / ".env").write_text("export OPENAI_BASE_URL=http://localhost:1/v1\n")
    result = run("import os; print(os.environ.get('OPENAI_BASE_URL'))", env={"OPENAI_BASE_URL": None})
    assert (result.stdout, ".env sets OPENAI_BASE_URL" in result.stderr) == ("None\n", True)


def test_other_programs_cannot_use_the_gateway(run, provider):
    guess = "os.environ['OPENAI_BASE_URL'] = os.environ['OPENAI_BASE_URL'][:-29] + 'x/0/v1'; ask('A')"
    assert ("private" in run(ASK + guess).stdout, provider.calls) == (True, [])


WAITING = """
import signal, sys
signal.signal(signal.SIGINT, lambda *_: print("interrupt", flush=True))
print(sys.stdin.isatty(), flush=True)
input()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_ends_rehit_the_same_way(tmp_path, number):
    command = [*REHIT, "run", "--", sys.executable, "-c", WAITING]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path), **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"interrupt\n"
        process.send_signal(number)
        assert process.wait(60) == -number


def test_the_command_has_the_terminal_and_gets_ctrl_c_once(tmp_path):
    master, slave = pty.openpty()
    attach = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", attach, *REHIT, "run", "--", sys.executable, "-c", WAITING]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path), stdin=slave) as process:
        seen = b""
        for awaited, typed in ((b"True", b"\x03"), (b"interrupt", b"\n"), (b"rehit:", b"")):
            while awaited not in seen:
                seen += os.read(master, 1000)
            os.write(master, typed)
        assert (process.wait(60), seen.count(b"interrupt")) == (0, 1)
    os.close(master)
    os.close(slave)


VERTEX = """
from google import genai
from google.oauth2.credentials import Credentials

client = genai.Client(credentials=Credentials("ya29.dummy"))
try:
    client.models.generate_content(model="m", contents="A")
except genai.errors.ClientError as error:
    print(error.message)
"""


def test_vertex_by_its_variables_keeps_its_project(run):
    env = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": "eu"}
    result = run(VERTEX, "--offline", env=env)
    assert "POST /v1beta1/projects/p/locations/eu/publishers/google/models/m:" in result.stdout, result.stderr


def test_a_gemini_upload_arrives_without_the_gateways_path(run, provider):
    upload = "os.environ['OPENAI_BASE_URL'] = os.environ['OPENAI_BASE_URL'].rsplit('/', 3)[0]\n"
    upload += "post('/upload/v1beta/files?upload_id=7', {})"
    run(ASK + upload, env={"GOOGLE_GEMINI_BASE_URL": provider.url})
    assert [call.path for call in provider.calls] == ["/upload/v1beta/files?upload_id=7"]


def test_offline_a_url_that_cannot_be_forwarded_to_is_replaced_too(run, provider):
    result = run(ASK + "ask('A')", "--offline", env={"OPENAI_BASE_URL": f"{provider.url}/v1?via="})
    assert (result.returncode, provider.calls) == (3, [])


def test_a_keyless_offline_run_finds_answers_that_came_with_a_sticky_cookie(run, provider):
    provider.script.append(Scripted(chat_reply("first"), headers={"set-cookie": "node=7; Path=/"}))
    jar = "urllib.request.install_opener(urllib.request.build_opener(urllib.request.HTTPCookieProcessor()))\n"
    program = ASK + jar + "ask('A', model='m'); ask('B', model='m')"
    online = run(program)
    assert provider.calls[1].headers["cookie"] == "node=7"
    assert run(program, "--offline", env={"OPENAI_API_KEY": None}).stdout == online.stdout
