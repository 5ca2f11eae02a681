"""The plugin, in a pytest of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.run.conftest import NO_ACCOUNTS
from tests.run.programs import ASK
from tests.support.gateway import environment

EXAMPLE = Path(__file__).parents[2] / "examples" / "tests_in_ci"
MORE_TESTS = """
import openai, pytest
from summaries import summarise

@pytest.mark.rehit
@pytest.mark.asyncio
@pytest.mark.parametrize("text", ["a/b", "a:b"])
async def test_async(text):
    reply = await openai.AsyncOpenAI().embeddings.create(model="e", input=text)
    assert len(reply.data[0].embedding) == 8
"""


@pytest.fixture
def pytest_in(tmp_path, provider):
    def run(*flags, has_key=False):
        env = NO_ACCOUNTS | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENAI_BASE_URL": f"{provider.url}/v1"}
        env["OPENAI_API_KEY"] = "sk-one" if has_key else None
        plugins = ("-p", "pytest_rehit", "-p", "pytest_asyncio.plugin", "-p", "xdist.plugin")
        command = [sys.executable, "-m", "pytest", "-q", *plugins, *flags]
        return subprocess.run(
            command, cwd=tmp_path, env=environment(tmp_path, env), capture_output=True, text=True
        )

    return run


def test_the_example_records_and_replays_under_xdist(pytest_in, provider, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "conftest.py").write_text("import summaries")
    (tmp_path / "test_more.py").write_text(MORE_TESTS)
    recorded = pytest_in("--rehit-record", "-n2", has_key=True)
    assert "4 passed" in recorded.stdout, recorded.stdout + recorded.stderr
    assert len(list(tmp_path.glob("cassettes/*/*/*.yaml"))) == len(provider.calls) == 6
    assert len(list(tmp_path.glob("cassettes/test_more/test_async*"))) == 2

    first = next(tmp_path.glob("cassettes/test_summaries/*/*.yaml"))
    shutil.copy(first, first.with_name(f"old-{'0' * 20}-000000.yaml"))
    replayed = pytest_in("-n2")
    assert ("4 passed" in replayed.stdout, len(provider.calls)) == (True, 6), replayed.stdout
    assert "unused: " in replayed.stdout


SWALLOWING = """
import contextlib, openai, pytest
client = openai.OpenAI()

def ask():
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": "A"}])

@pytest.mark.rehit
def test_swallows():
    with contextlib.suppress(Exception):
        ask()

def test_unmarked():
    assert ask().choices[0].message.content != ask().choices[0].message.content
"""


def test_an_unrecorded_call_fails_its_test_and_unmarked_tests_reach_the_upstream(
    pytest_in, provider, tmp_path
):
    (tmp_path / "test_it.py").write_text(SWALLOWING)
    output = pytest_in(has_key=True).stdout
    assert ("1 failed, 1 passed" in output, "--rehit-record" in output) == (True, True), output
    assert (len(provider.calls), (tmp_path / "cassettes").exists()) == (2, False)


def test_a_run_without_the_marker_loads_nothing(pytest_in, tmp_path):
    test = "import sys\ndef test_it():\n    'No mark.rehit'\n    assert 'rehit' not in sys.modules"
    (tmp_path / "test_it.py").write_text(test)
    assert "1 passed" in pytest_in().stdout


FIXTURES = f"""{ASK}
import pytest

@pytest.fixture(scope="module")
def shared():
    ask("Shared")

@pytest.fixture
def own_server(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", os.environ["SERVER"])

@pytest.mark.rehit
class TestIt:
    def test_first(self, shared):
        ask("A")

    def test_second(self, shared, own_server):
        ask("B")
"""


def test_fixtures_may_set_the_url_and_make_calls_for_several_tests(
    pytest_in, provider, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERVER", f"{provider.url}/other/v1")
    (tmp_path / "test_it.py").write_text(FIXTURES)
    assert "2 passed" in pytest_in("--rehit-record", has_key=True).stdout
    folders = sorted(path.parent.name for path in tmp_path.glob("cassettes/test_it/*/*.yaml"))
    assert folders == ["TestIt.test_first", "TestIt.test_second", "fixture.shared"]
    assert provider.calls[2].path == "/other/v1/chat/completions"
    alone = pytest_in("-k", "second").stdout
    assert ("1 passed" in alone, len(provider.calls)) == (True, 3), alone


DOTENV = f"""{ASK}
import dotenv, pytest
dotenv.load_dotenv(".env")

@pytest.mark.rehit
def test_marked():
    pass

def test_unmarked():
    assert os.environ["OPENAI_API_KEY"] == "sk-from-file"
    assert os.environ["OPENAI_API_BASE"].startswith("http://127.0.0.1")
    os.environ["OPENAI_BASE_URL"] = os.environ["OPENAI_API_BASE"]
    ask("A")
"""


def test_the_url_and_key_in_dotenv_still_count(pytest_in, provider, tmp_path):
    (tmp_path / ".env").write_text(f'OPENAI_API_KEY=sk-from-file\nOPENAI_API_BASE="{provider.url}/file/v1"\n')
    (tmp_path / "test_it.py").write_text(DOTENV)
    output = pytest_in().stdout
    assert [call.path for call in provider.calls] == ["/file/v1/chat/completions"], output
