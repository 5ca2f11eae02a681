"""What each release saves, for every later one to open.

`python -m tests.releases.contents` saves this release's folder. A saved folder is never changed.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import rehit
from tests.releases import sealed
from tests.run.conftest import NO_ACCOUNTS
from tests.run.programs import ASK
from tests.support import gateway as support
from tests.support.provider import Provider

HERE = Path(__file__).parent
ENV = {"REHIT_SECRET": sealed.ENV["REHIT_SECRET"]}
LIFE = sealed.LIFE
FLAGS = ("--service", "saved", "--ttl", LIFE, "--semantic", "--similarity", "0.8", "--audit-rate", "0")
QUESTION, PARAPHRASE = "How do I reset my password?", "How can I reset my password?"
REQUESTS = [
    ("/v1/chat/completions", support.chat_request(QUESTION)),
    ("/v1/completions", {"model": "m", "prompt": "Hi"}),
    ("/v1/responses", {"model": "m", "input": "Hi", "stream": True}),
    ("/v1/messages", support.chat_request("Hi", max_tokens=9, stream=True)),
    ("/v1/embeddings", {"model": "m", "input": ["A", "B"]}),
]
FAQ = ("When do you open?", "At nine.")
DOCUMENTS = ["a b c", "c c a b", "b a"]
TOKEN_IDS = [1, 2, 3, 3, 3, 1, 2, 2, 1]
PROGRAM = f"""{ASK}
ask("Hi")
ask("Pick a number", temperature=1)
ask("Pick a number", temperature=1)
print(post("/embeddings", {{"model": "m", "input": ["A", "B"]}})["data"])
"""


def run_with_cassette(work, *flags, env=None):
    """What the program printed."""
    command = ("run", "--cassette", "cassette", *flags, "--", sys.executable, "-c", PROGRAM)
    result = support.rehit(work, *command, env=NO_ACCOUNTS | (env or {}))
    assert result.returncode == 0, result.stderr
    return result.stdout


def memoized(cache, calls):
    @cache.memoize(version="1")
    def lengths(words: list[str]) -> dict[str, int]:
        calls.append(words)
        return {word: len(word) for word in words}

    return lengths


def _run(folder, *arguments):
    result = support.rehit(folder, *arguments, env=ENV)
    assert result.returncode == 0, result.stderr


def _save_store(work):
    with (
        Provider() as provider,
        support.Gateway(work, "--upstream", provider.url, *FLAGS, env=ENV) as gateway,
    ):
        for path, body in REQUESTS:
            gateway.post(path, body, {"rehit-tags": "saved"}).raise_for_status()
    (work / "faq.csv").write_text("question,answer\n" + ",".join(FAQ))
    _run(work, "import", "--faq", "faq.csv", "--model", "m", "--store", "store")
    with rehit.Cache(work / "store", ttl=LIFE) as cache:
        memoized(cache, [])(["one", "three"])
    _run(work, "export", "export.jsonl", "--store", "store")


def _save_dataset(work):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(work / "tokenizer.json"))
    (work / "corpus.txt").write_text("\n".join(DOCUMENTS))
    _run(
        work,
        "dataset",
        "build",
        "corpus.txt",
        "--tokenizer",
        "tokenizer.json",
        "--no-eos",
        "--out",
        "dataset",
    )


def _save_cassette(work):
    with Provider() as provider:
        account = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "sk-one"}
        (work / "cassette" / "printed.txt").write_text(run_with_cassette(work, env=account))


def _keep(work, saved):
    passing = shutil.ignore_patterns("*lock", "leases*", "*.log", "reserve", "user-cache")
    shutil.copytree(work, saved, ignore=passing)


if __name__ == "__main__":
    os.environ.update(ENV)
    saved = HERE / rehit.__version__
    saved.mkdir()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        _save_store(work)
        _save_dataset(work)
        _save_cassette(work)
        os.environ.update(sealed.ENV)
        sealed.save(work / "sealed")
        shutil.copy(work / "export.jsonl", saved)
        for folder in ("store", "dataset", "cassette", "sealed"):
            _keep(work / folder, saved / folder)
