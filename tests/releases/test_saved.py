"""What users stored with any release opens, whole, in this one."""

import json
import shutil

import pytest

import rehit
from tests.releases import sealed
from tests.releases.contents import (
    ENV,
    FAQ,
    FLAGS,
    HERE,
    PARAPHRASE,
    REQUESTS,
    TOKEN_IDS,
    memoized,
    run_with_cassette,
)
from tests.support import gateway as support
from tests.support.gateway import cache_status, is_hit, text_of

RELEASES = sorted(path.parent.name for path in HERE.glob("*/export.jsonl"))


def test_this_release_has_saved_its_folder():
    assert rehit.__version__ in RELEASES


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("source", ["store", "export"])
def test_a_saved_store_answers(release, source, start_gateway, provider, tmp_path, monkeypatch):
    export = HERE / release / "export.jsonl"
    if source == "store":
        shutil.copytree(HERE / release / "store", tmp_path / "store")
    else:
        assert support.rehit(tmp_path, "import", export, "--store", "store", env=ENV).returncode == 0
    again = support.rehit(tmp_path, "export", "-", "--store", "store", env=ENV).stdout
    assert json.loads(again.splitlines()[-1]) == json.loads(export.read_text().splitlines()[-1])

    with start_gateway("--upstream", provider.url, "--recheck-credentials", 0, *FLAGS, env=ENV) as gateway:
        assert all(is_hit(gateway.post(path, body)) for path, body in REQUESTS)
        paraphrased = gateway.ask(PARAPHRASE)
        assert (cache_status(paraphrased)["detail"], text_of(paraphrased)) == ("semantic", "answer 1")
        assert text_of(gateway.ask(FAQ[0])) == FAQ[1]
        assert gateway.purge(tag="saved", credential="sk-one") == 6
    monkeypatch.setenv("REHIT_SECRET", ENV["REHIT_SECRET"])
    with rehit.Cache(tmp_path / "store") as cache:
        assert memoized(cache, provider.calls)(["one", "three"]) == {"one": 3, "three": 5}
    assert provider.calls == []


@pytest.mark.parametrize("release", RELEASES)
def test_saved_pages_are_reused(release, tmp_path):
    folder = shutil.copytree(HERE / release / "sealed", tmp_path / "sealed")
    answer, cached_tokens = sealed.ask_the_engine(folder)
    assert answer.encode() == (folder / "answer.txt").read_bytes()
    assert cached_tokens >= 48


@pytest.mark.parametrize("release", RELEASES)
def test_the_librarys_saved_layers_answer(release, tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / release / "sealed", tmp_path / "sealed")
    for name, value in sealed.ENV.items():
        monkeypatch.setenv(name, value)
    results = [[[1, 2]], ["a page"], "a grid", [[4]]]
    # Another format of the same picture is found only through the saved sketch.
    if release == "0.1.0":
        # Its keys left out captured values, as they still do those with no hash. They also left out
        # the search itself, so that entry misses once.
        assert sealed.use_the_library(folder, "BMP", object(), object()) == (results, 1)
    else:
        assert sealed.use_the_library(folder, "BMP") == (results, 0)
    # Closures over other values have their own entries.
    other = sealed.use_the_library(folder, "BMP", [[3, 4]], "a net")
    assert other == ([[[3, 4]], ["a page"], "a net", [[4]]], 2)


@pytest.mark.parametrize("release", RELEASES)
def test_a_saved_dataset_reads(release, tmp_path):
    data = rehit.training.TokenDataset(
        shutil.copytree(HERE / release / "dataset", tmp_path / "data"), seq_len=3
    )
    assert [token for row in range(len(data)) for token in data[row].tolist()] == TOKEN_IDS


@pytest.mark.parametrize("release", sorted(path.parent.name for path in HERE.glob("*/cassette")))
def test_a_saved_cassette_replays(release, tmp_path):
    folder = shutil.copytree(HERE / release / "cassette", tmp_path / "cassette")
    assert run_with_cassette(tmp_path, "--offline") == (folder / "printed.txt").read_text()
