"""The files and environment variables that a function reads count in its key."""

import functools
import importlib
import os
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas
import pytest

from rehit.core.entry import Selector

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def rewrite(name, text):
    """Keeps the file's size and time of modification."""
    Path(name).write_text(text)
    os.utime(name, (1, 1))


def in_a_thread(name):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(name).with_suffix(".txt").read_text).result()


def with_arrow(name):
    import pyarrow

    with pyarrow.OSFile(name) as file:
        return file.read().decode()


def for_update(name):
    with open(name, "r+") as file:
        return file.read()


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize(
    ("read", "argument"),
    [
        (lambda stem: Path(f"{stem}.txt").read_text(), "note"),
        (lambda stem: str(np.loadtxt(stem + ".txt", int)), "note"),
        (lambda _: next(Path().glob("*")).read_text(), None),
        (in_a_thread, "note"),
        (lambda stem: for_update(stem + ".txt"), "note"),
        (with_arrow, "note.txt"),
    ],
)
def test_a_file_counts_by_its_content(cache, read, argument, version):
    function = cache.memoize(read, version=version)
    for text in "1212":
        rewrite("note.txt", text)
        assert function(argument) == text
    assert cache.stats()["hits"] == 2 and cache.purge(all=True) == 2


@pytest.mark.parametrize(
    "read", [lambda name: os.environ.get(name, "unset"), lambda name: os.getenv(name) or "unset"]
)
def test_a_variable_counts_by_its_value_and_is_not_stored(cache, read, monkeypatch):
    function = cache.memoize(lambda name: len(read(name)))
    assert function("MODEL") == 5
    for value in ("a secret", "b", "a secret"):
        monkeypatch.setenv("MODEL", value), monkeypatch.setenv("OTHER", os.urandom(4).hex())
        assert function("MODEL") == len(value)
    assert cache.stats()["hits"] == 1
    assert not any(b"a secret" in entry.value for entry in cache._store.scan(Selector()))


def test_a_default_that_the_function_sets_does_not_hide_the_variable(cache, monkeypatch):
    monkeypatch.setenv("MODEL", ""), monkeypatch.delenv("MODEL")
    model = cache.memoize(lambda: os.environ.setdefault("MODEL", "small"))
    assert model() == "small"
    monkeypatch.setenv("MODEL", "large")
    assert model() == "large"


def test_files_that_appear_count(cache):
    listed, found = cache.memoize(lambda: len(os.listdir())), cache.memoize(lambda: os.path.exists("a.json"))
    assert (listed(), found()) == (0, False)
    Path("a.json").touch()
    assert (listed(), found(), listed()) == (1, True, 1) and cache.stats()["hits"] == 1


@pytest.mark.parametrize(
    "test", [lambda name: os.path.exists(f"prompts/{name}.txt"), lambda name: Path(name).is_file()]
)
def test_a_file_that_it_only_asks_about_counts(cache, test):
    os.mkdir("prompts")
    function = cache.memoize(test)
    assert not function("note") and not function("note")
    Path("note").touch(), Path("prompts/note.txt").touch()
    assert function("note") and cache.stats()["hits"] == 1


def test_the_working_folder_counts_if_it_is_asked_for(cache, monkeypatch):
    function = cache.memoize(lambda: Path.cwd().name)
    for name in "ab":
        os.mkdir(name), monkeypatch.chdir(name)
        assert function() == name


@pytest.mark.parametrize("name", ["shop", "file:shop?mode=rwc"])
def test_a_database_that_it_opens_counts(cache, name):
    def run(statement):
        with closing(sqlite3.connect(name, uri=True)) as database, database:
            return database.execute(statement).fetchall()

    run("create table items (name)")
    count = cache.memoize(run)
    for number in range(2):
        assert count("select count(*) from items") == count("select count(*) from items") == [(number,)]
        run("insert into items values (1)")
    assert cache.stats()["hits"] == 2


def test_what_it_writes_is_no_input(cache):
    @cache.memoize
    def work(x):
        Path("count.txt").write_text(str(int(Path("count.txt").read_text()) + 1))
        with open("log.txt", "a") as log, tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "part").write_text(x)
            return log.write(Path(scratch, "part").read_text())

    rewrite("count.txt", "0")
    assert [work(x) for x in "abab"] == [1] * 4 and Path("count.txt").read_text() == "2"


def test_a_file_edited_during_the_call_spoils_no_key(cache):
    opened, edited = threading.Event(), threading.Event()

    @cache.memoize
    def read():
        with open("note") as file:
            opened.set(), edited.wait()
            return file.read()

    rewrite("note", "1")
    editor = threading.Thread(target=lambda: (opened.wait(), rewrite("note", "2"), edited.set()))
    editor.start()
    assert read() == "2"
    editor.join(), rewrite("note", "1")
    assert read() == "1"


def test_a_hit_inside_passes_its_reads_on(cache):
    inner = cache.memoize(lambda: Path("note").read_text())
    outer = cache.memoize(lambda: inner() * 2)
    for text in "12":
        rewrite("note", text)
        assert (inner(), outer()) == (text, text * 2)


def test_a_file_kept_in_memory_counts_for_later_calls_too(cache):
    @functools.cache
    def template():
        return Path("template").read_text()

    fill = cache.memoize(lambda x: template() + x)
    for text in "12":
        rewrite("template", text), template.cache_clear()
        assert (fill("a"), fill("b")) == (text + "a", text + "b")


@pytest.mark.parametrize("keep", [functools.cache, functools.lru_cache(8)])
def test_a_file_that_was_kept_in_memory_before_the_call_counts(cache, keep):
    template = keep(lambda name: Path(name).read_text())
    fill = cache.memoize(lambda x: template("first") + x)
    rewrite("second", "")
    for text in "121":
        rewrite("first", text), template.cache_clear(), template("first"), template("second")
        assert fill("a") == fill("a") == text + "a"
    assert cache.stats()["misses"] == 2


def test_what_a_helper_keeps_during_the_call_spoils_no_hit(cache):
    template = functools.cache(lambda name: Path(name).read_text())
    fill = cache.memoize(lambda name: template(name))
    rewrite("a", "1"), rewrite("b", "2")
    assert [fill(name) for name in "abab"] == [*"1212"] and cache.stats()["hits"] == 2


async def test_an_async_function_reads_too(cache):
    @cache.memoize
    async def read():
        return Path("note").read_text()

    for text in "121":
        rewrite("note", text)
        assert await read() == text
    assert cache.stats()["hits"] == 1


def test_invalidate_and_clear_erase_one_functions_results(cache):
    rewrite("note", "1")
    first, second = (
        cache.memoize(lambda x: x + Path("note").read_text(), ttl="never"),
        cache.memoize(lambda x: x),
    )
    first("a"), first("b"), second("a")
    assert (first.invalidate(x="a"), first.invalidate("a")) == (True, False)
    first("a"), first("b")
    assert cache.stats()["hits"] == 1 and first.clear() == 2
    first("b"), second("a")
    assert cache.stats()["hits"] == 2


def test_an_embedder_and_a_retriever_follow_what_they_read(cache, monkeypatch):
    def lengths(names):
        return [[len(Path(name).read_text()), int(os.environ["SCALE"])] for name in names]

    embed = cache.embedder(lengths, model="m")
    retrieve = cache.retriever(lambda _: os.environ["SCALE"], name="docs", min_similarity=0.9)
    rewrite("a", "1")
    for scale, text in (("1", "1"), ("1", "22"), ("2", "22")):
        monkeypatch.setenv("SCALE", scale), rewrite("b", text)
        assert embed(["a", "b"]).tolist() == [[1, int(scale)], [len(text), int(scale)]]
        assert np.allclose(embed.profile("user", ["a"]), np.array([1, int(scale)]) / np.hypot(1, int(scale)))
        assert retrieve([1, 0.01 * len(text)]) == scale
    assert cache.stats()["misses"] == 5 + 2


@pytest.mark.parametrize(("library", "pattern"), [("pandas", ""), ("polars", ""), ("polars", "*/*.parquet")])
def test_a_partitioned_table_that_compiled_code_reads_counts(cache, tmp_path, library, pattern):
    tables, calls = importlib.import_module(library), []
    (part := tmp_path / "sales" / "year=1").mkdir(parents=True)

    @cache.memoize
    def total(path):
        calls.append(path)
        return int(tables.read_parquet(path)["amount"].sum())

    totals = []
    for name, amount in (("a", 1), ("a", 5), ("b", 2)):
        pandas.DataFrame({"amount": [amount]}).to_parquet(part / f"{name}.parquet")
        totals += [total(str(tmp_path / "sales" / pattern)) for _ in range(2)]
    assert (totals, len(calls)) == ([1, 1, 5, 5, 7, 7], 3)
