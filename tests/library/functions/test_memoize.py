import asyncio
import dataclasses
import inspect
import io
import pickle
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps

import anthropic
import numpy as np
import openai
import pytest

import rehit

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")


def test_equal_calls_share_an_entry_however_they_are_spelt(cache):
    calls = []

    @cache.memoize(ttl="10m", tags=["search"])
    def search(query: str, limit: int = 5, **filters) -> list[dict]:
        """Find things."""
        calls.append(query)
        return [{"query": query, "limit": limit}]

    search("a")[0]["limit"] = "changed by the caller"
    assert search("a", 5) == search(limit=5, query="a") == [{"query": "a", "limit": 5}]
    search("a", lang="en", site="x"), search("a", site="x", lang="en"), search("a", 5.0)
    assert len(calls) == 3
    assert (search.__name__, search.__doc__) == ("search", "Find things.")
    assert (cache.stats()["hits"], cache.stats()["misses"]) == (3, 3)
    assert cache.purge(tag="search") == 3
    search("a")
    assert len(calls) == 4


def test_positional_keyword_and_default_arguments_bind_as_python_does(cache):
    add = cache.memoize(lambda a, b=10, c=100: a + b + c)
    assert [add(1), add(1, 10), add(c=100, a=1), add(1, c=10), add(1, 100, 10)] == [111, 111, 111, 21, 111]
    assert cache.stats()["hits"] == 2
    for wrong in (add, partial(add, 1, a=1), partial(add, 1, d=1), partial(add, 1, 10, 100, 0)):
        with pytest.raises(TypeError):
            wrong()


def test_simple_calls_and_batches_share_their_keys(cache):
    same = cache.memoize(lambda value, scale=1.5: (value, scale))
    values = ["1", "é", 1, -(10**30), 1.0, True, None, b"1", [1]]
    assert (
        repr(same.batch(values))
        == repr([same(value) for value in values])
        == repr([(v, 1.5) for v in values])
    )
    assert cache.stats()["hits"] == cache.stats()["misses"] == len(values)


def test_none_is_a_result_and_an_exception_is_not(cache):
    outcomes = [None, KeyError("flaky")]

    @cache.memoize(version=1)
    def fetch():
        if outcome := outcomes.pop():
            raise outcome

    with pytest.raises(KeyError):
        fetch()
    assert fetch() is None and fetch() is None


def test_a_local_class_in_a_quoted_annotation_comes_back(cache):
    @dataclasses.dataclass
    class Summary:
        text: str

    @cache.memoize
    def summarise(text) -> "list[Summary]":
        return [Summary(text)]

    assert summarise("a") == summarise("a") == [Summary("a")] and cache.stats()["hits"] == 1


def test_an_entry_expires_and_a_shorter_ttl_applies_to_older_entries(cache):
    def now():
        return time.perf_counter()

    first = cache.memoize(now, ttl="1h")()
    assert cache.memoize(now, ttl="1h")() == first
    time.sleep(0.06)
    assert cache.memoize(now, ttl="50ms")() != first


def test_a_hit_takes_on_new_tags(cache):
    cache.memoize(abs)(-1), cache.memoize(abs, tags="later")(-1)
    assert cache.purge(tag="later") == 1


def test_a_file_counts_by_its_content(cache, tmp_path):
    read = cache.memoize(lambda file: file.read() if hasattr(file, "read") else file.read_bytes())
    for content in (b"one", b"two", b"one"):
        (tmp_path / "clip").write_bytes(content)
        assert read(tmp_path / "clip") == read(io.BytesIO(content)) == content
    assert cache.stats()["hits"] == 2


def test_a_result_is_not_kept_if_its_file_was_edited_meanwhile(cache, tmp_path):
    file, edits = tmp_path / "notes", ["edited"]

    @cache.memoize(version=1)
    def read(files):
        if edits:
            files[0].write_text(edits.pop())
        return files[0].read_text()

    for expected in ("edited", "original", "original"):
        file.write_text("original")
        assert read([file]) == expected
    assert cache.stats()["hits"] == 1


def test_a_function_may_use_up_its_arguments(cache):
    @cache.memoize
    def read(file, notes):
        notes.append("read")
        with file:
            return file.read()

    assert read(io.BytesIO(b"a"), []) == read(io.BytesIO(b"a"), []) == b"a" and cache.stats()["hits"] == 1


@pytest.mark.parametrize(
    "client_of",
    [
        lambda key: openai.OpenAI(api_key=key),
        lambda key: openai.OpenAI(api_key=lambda: key),
        lambda key: openai.OpenAI(api_key="shared", admin_api_key=key),
        lambda key: anthropic.Anthropic(api_key=key),
    ],
)
def test_a_client_counts_by_its_account(cache, client_of):
    number, clients = cache.memoize(lambda client: time.time_ns()), [client_of(key) for key in "aba"]
    first, other, again = map(number, clients)
    assert first == again != other


def test_a_client_whose_account_cannot_be_read_has_no_key(cache):
    with pytest.raises(rehit.InputError, match="argument 'client'"):
        cache.memoize(lambda client: 1)(anthropic.Anthropic(credentials=lambda **_: None))


def test_an_argument_without_a_stable_key_is_named_with_the_way_out(cache):
    def query(sql, connection):
        return sql

    with pytest.raises(rehit.InputError, match=r"argument 'connection' of .*query.*ignore=\['connection'\]"):
        cache.memoize(query)("a", {"pool": object()})
    lenient = cache.memoize(query, ignore=["connection"])
    assert lenient("a", object()) == lenient("a", object()) == "a" and cache.stats()["hits"] == 1


def test_a_method_counts_its_object(cache):
    @dataclasses.dataclass
    class Scaler:
        factor: int

        @cache.memoize
        def apply(self, vector):
            return vector * self.factor

    assert [Scaler(factor).apply(np.ones(1))[0] for factor in (2, 3, 2)] == [2, 3, 2]
    assert cache.stats()["hits"] == 1


def test_a_result_that_cannot_be_stored_is_returned_with_a_warning(cache):
    @cache.memoize
    def count(limit):
        return iter(range(limit))

    for _ in range(2):
        with pytest.warns(rehit.CacheWarning, match="count was not cached.*range_iterator") as caught:
            assert list(count(3)) == [0, 1, 2]
    assert caught[0].filename == __file__


def test_a_captured_object_without_a_hash_warns_and_is_never_shared(cache):
    def bind(answer, **options):
        database = sqlite3.connect(":memory:")
        database.execute(f"create view answers as select '{answer}'")
        return cache.memoize(lambda: database.execute("select * from answers").fetchone()[0], **options)

    with pytest.warns(rehit.CacheWarning, match=r"database \(an object of type Connection\).*version="):
        first, second = bind("a"), bind("b")
    assert (first(), second(), first()) == ("a", "b", "a") and cache.stats()["hits"] == 1
    assert [bind(answer, version=version)() for answer, version in ("a1", "b1", "c2")] == ["a", "a", "c"]


def test_nameless_and_bound_functions_of_one_version_stay_apart(cache):
    functions = [lambda: 1, lambda: 2, partial(abs, -3), partial(abs, -4), "a".upper, "b".upper]
    assert [cache.memoize(function, version=1)() for function in functions] == [1, 2, 3, 4, "A", "B"]


def test_a_function_follows_the_memoised_functions_that_it_calls(cache):
    def build(factor, version):
        inner = cache.memoize(lambda x: x * factor, version=version)
        many = inner.batch
        return cache.memoize(lambda x: inner(x) + many([x])[0])

    assert [build(*arguments)(1) for arguments in ((1, None), (2, None), (3, "a"), (4, "b"))] == [2, 4, 6, 8]


SCRIPT = """
    import pydantic

    class Verdict(pydantic.BaseModel):
        score: float

    @cache.memoize
    def grade(words: set) -> Verdict:
        print("computed")
        return Verdict(score=len(words) * weight())

    def weight():
        return 2

    verdict = grade({"a", "b", "c"})
    print(type(verdict) is Verdict, verdict.score)
"""


def test_results_outlive_the_process_a_move_of_the_store_and_a_move_of_the_code(run_script, tmp_path):
    assert run_script(SCRIPT) == ["computed", "True", "6.0"]
    shutil.move(tmp_path / "store", tmp_path / "moved")
    assert run_script("\n" * 10 + SCRIPT, store="moved") == ["True", "6.0"]
    assert run_script(SCRIPT.replace("return 2", "return 3"), store="moved") == ["computed", "True", "9.0"]


def test_nothing_is_lost_when_a_script_exits_at_once(run_script):
    source = """
        import time
        @cache.memoize
        def work(seconds):
            print("computed", flush=True)
            time.sleep(seconds)
        work(0.01 if sys.argv[1] == "hard" else 0)
        os._exit(0) if sys.argv[1] == "hard" else sys.exit()
    """
    assert [run_script(source, way) for way in ("hard", "soft") * 2] == [["computed"]] * 2 + [[]] * 2


def test_parent_and_children_share_two_handles_and_one_computation(run_script):
    source = """
        import multiprocessing, time
        other = rehit.Cache(os.path.join(os.path.dirname(__file__), "store"))

        def slow(x):
            print("computed", flush=True)
            time.sleep(0.3)
            return x + 1

        first, second = cache.memoize(slow), other.memoize(slow)
        first(0), second(0)

        def child(x):
            return first(0), first(x), second(x)

        with multiprocessing.get_context("fork").Pool(3) as pool:
            assert pool.map(child, [1] * 3, chunksize=1) == [(1, 2, 2)] * 3
        assert first(1) == second(1) == 2
    """
    assert run_script(source) == ["computed"] * 2


def test_threads_and_event_loops_share_one_computation(cache):
    calls, start = [], threading.Barrier(8)

    @cache.memoize(version=1)
    def blocking(x):
        calls.append("sync")
        time.sleep(0.1)
        return [x]

    @cache.memoize(version=1)
    async def waiting(x):
        calls.append("async")
        await asyncio.sleep(0.1)
        return [x]

    def both(_):
        start.wait()
        return blocking(1), asyncio.run(waiting(1))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(both, range(8)))
    assert results == [([1], [1])] * 8 and sorted(calls) == ["async", "sync"]
    assert len({id(result[0]) for result in results}) == 8
    assert inspect.iscoroutinefunction(waiting)


async def test_a_waiter_takes_over_from_a_cancelled_caller(cache):
    calls, began = [], asyncio.Event()

    @cache.memoize(version=1)
    async def plan():
        calls.append(1)
        began.set()
        await asyncio.sleep(60 if len(calls) == 1 else 0.01)
        return "done"

    first = asyncio.create_task(plan())
    await began.wait()
    quitter, *waiters = [asyncio.create_task(plan()) for _ in range(20)]
    await asyncio.sleep(0)
    quitter.cancel(), first.cancel()
    assert await asyncio.gather(*waiters) == ["done"] * 19 and len(calls) == 2


async def test_a_store_that_writes_at_once_does_so_off_the_event_loop(tmp_path, monkeypatch):
    async def double(x):
        return x * 2

    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "test")
    with rehit.Cache(tmp_path) as cache:
        writers, put_many = [], cache._store.put_many
        cache._store.put_many = lambda entries: writers.append(threading.get_ident()) or put_many(entries)
        assert await cache.memoize(double)(1) == 2
    assert writers and threading.get_ident() not in writers


def test_a_purge_during_the_call_keeps_its_result_out(cache):
    calls = []

    @cache.memoize(tags=["prices"])
    def price():
        calls.append(1)
        return cache.purge(tag="prices") if len(calls) == 1 else 7

    assert [price(), price(), price()] == [0, 7, 7] and len(calls) == 2


def test_recursion_and_reentry_do_not_hang(cache):
    entered = []

    @cache.memoize
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @cache.memoize
    def again():
        entered.append(1)
        return len(entered) if entered[1:] else again()

    assert fibonacci(60) == fibonacci.refresh(60) == 1548008755920 and again() == 2


def test_a_store_that_cannot_be_opened_fails_no_call(tmp_path):
    (tmp_path / "file").write_text("")
    with rehit.Cache(tmp_path / "file" / "store") as cache:
        assert cache.memoize(abs)(-2) == 2 and cache.stats()["store_problem"]


def test_a_function_still_works_after_close(cache):
    double = cache.memoize(lambda x: x * 2)
    double(1), cache.close()
    assert (double(1), double(2)) == (2, 4)


def test_compressed_entries_take_less_room(tmp_path):
    sizes = []
    for compress in (False, True):
        with rehit.Cache(tmp_path / str(compress), compress=compress, memory_size=0) as cache:
            repeat = cache.memoize(lambda text: text * 5000)
            repeat("words ")
            sizes.append(cache.stats()["bytes"])
            assert repeat("words ") == "words " * 5000 and cache.stats()["hits"] == 1
    assert sizes[1] < sizes[0] / 10


def test_namespaces_share_nothing(tmp_path):
    with rehit.Cache(tmp_path, namespace="a") as first, rehit.Cache(tmp_path, namespace="b") as second:
        assert first.memoize(time.time_ns)() != second.memoize(time.time_ns)()
        assert first.purge(namespace="a") == 1 and pickle.loads(pickle.dumps(first)) is first


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda cache: rehit.Cache("memory", ttl="soon"), "^ttl must be a duration"),
        (lambda cache: rehit.Cache("memory", max_sise="1GB"), "did you mean max_size"),
        (lambda cache: rehit.Cache("memory", similarity=0.9), "^similarity goes with semantic"),
        (lambda cache: rehit.Cache(""), "must be a folder"),
        (lambda cache: rehit.Cache("memory", namespace="a\nb"), "a namespace is a line"),
        (lambda cache: cache.memoize("10m"), "options by name"),
        (lambda cache: cache.memoize(abs, ttl=-1), "ttl must be"),
        (lambda cache: cache.memoize(abs, tags=["a,b"]), "no comma"),
        (lambda cache: cache.memoize(abs, tags=["rehit:x"]), "reserved"),
        (lambda cache: cache.memoize(abs, ignore=["y"]), "no parameter"),
        (lambda cache: cache.memoize(abs, retries=1), "needs validate"),
        (lambda cache: cache.memoize(abs, version=object()), "version must be plain data"),
        (lambda cache: cache.retriever(len, name="docs", rerank=5), "rerank must be a function"),
        (lambda cache: cache.memoize(abs, match="fuzzy"), "exact, image, audio"),
        (lambda cache: cache.memoize(abs).batch("abc"), "list of items"),
        (lambda cache: cache.wrap(object()), "wrap cannot cache"),
        (lambda cache: cache.purge(), "needs a filter"),
    ],
)
def test_a_wrong_setting_is_named(cache, attempt, complaint):
    with pytest.raises(rehit.RehitError, match=complaint):
        attempt(cache)


def test_one_version_keeps_apart_what_is_bound_to_a_callable(cache):
    def ask(text, **options):
        return text, options

    @dataclasses.dataclass
    class Times:
        factor: int

        def __call__(self, x):
            return x * self.factor

        def __len__(self):
            return 0

    for model in "ab":
        assert cache.memoize(partial(ask, model=model), version=1)("hi") == ("hi", {"model": model})
    for version in (1, None):
        assert [cache.memoize(Times(factor), version=version)(1) for factor in (2, 3)] == [2, 3]


def test_a_decorator_beneath_may_fill_or_add_arguments(cache):
    def search(index, limit=5):
        return index, limit

    @wraps(search)
    def with_default(*args, **kwargs):
        return search(*args, **{"limit": 10} | kwargs)

    @wraps(search)
    def with_index(*args, loud=False, **kwargs):
        return search("DOCS" if loud else "docs", *args, **kwargs)

    @wraps(search)
    def with_own_default(index, limit=20):
        return search(index, limit)

    filled, added, own = map(cache.memoize, (with_default, with_index, with_own_default))
    for _ in range(2):
        assert (filled("a"), filled("a", limit=5)) == (("a", 10), ("a", 5))
        assert (added(), added(loud=True)) == (("docs", 5), ("DOCS", 5))
        assert (own("a"), own("a", 5)) == (("a", 20), ("a", 5))
    assert cache.stats()["hits"] == 6


def test_a_call_left_on_a_stopped_event_loop_holds_up_nobody(cache):
    begun = asyncio.Event()

    @cache.memoize(version=1)
    async def fetch():
        if not begun.is_set():
            begun.set()
            await asyncio.Event().wait()
        return "done"

    loop = asyncio.new_event_loop()
    left = loop.create_task(fetch())
    loop.run_until_complete(begun.wait())
    try:
        assert asyncio.run(asyncio.wait_for(fetch(), 60)) == "done"
    finally:
        left.cancel()
        loop.run_until_complete(asyncio.wait([left]))
        loop.close()
