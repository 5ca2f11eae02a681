"""A hit is what the function would return now, whatever it captures."""

import asyncio
import collections
import contextvars
import dataclasses
import functools
import gc
import html
import sqlite3
import threading
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest

import rehit
from rehit.library.fingerprint import bulk

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")

versions = pytest.mark.parametrize("version", [None, "1"])


@pytest.fixture
def notebook(cache):
    """Runs a cell in one namespace, and returns that."""
    names = {"cache": cache, "__name__": "notebook", "calls": []}

    def run(*cells):
        for cell in cells:
            exec(cell, names)
        return types.SimpleNamespace(**names)

    return run


# Each case makes `f` give "a" or "b", as its second cell says.
WAYS = {
    "global": ("def f(): return MODEL", "MODEL = {!r}"),
    "item": ("C = {'m': '', 'n': 1}\ndef f(): return C['m']", "C['m'] = {!r}"),
    "whole dict": ("C = {'m': ''}\ndef f(): return C.get('m')", "C['m'] = {!r}"),
    "nested": ("C = [{'m': ['']}]\ndef f(): return [*C][0]['m'][0]", "C[0]['m'][0] = {!r}"),
    "long list": ("L = [''] * 999\ndef f(): return max(L)", "L[500] = {!r}"),
    "many rows": (
        "R = [{'m': ['']} for _ in range(3000)]\ndef f(): return [*R][7]['m'][0]",
        "R[7]['m'][0] = {!r}",
    ),
    "set": ("S = set()\ndef f(): return min(S)", "S.clear(); S.add({!r})"),
    "helper's global": ("def g(): return M\ndef f(): return g()", "M = {!r}"),
    "helper's default": ("def f(): return g()", "def g(m={!r}): return m"),
    "function attribute": ("def g(): pass\ndef f(): return g.m", "g.m = {!r}"),
    "class attribute": ("class K: m = ''\ndef f(): return K.m", "K.m = {!r}"),
    "through an instance": ("class K:\n def p(self): return M\nk = K()\ndef f(): return k.p()", "M = {!r}"),
    "new instance": ("class K:\n def p(self): return self.m\ndef f(): return K().p()", "K.m = {!r}"),
    "base class": (
        "class B:\n def p(self): return self.m\nclass K(B):\n def p(self): return super().p()\nk = K()\n"
        "def f(): return k.p()",
        "k.m = {!r}",
    ),
    "property": ("class K:\n p = property(lambda s: s.m)\nk = K()\ndef f(): return k.p", "k.m = {!r}"),
    "slot": ("class K: __slots__ = ('m',)\nk = K()\ndef f(): return k.m", "k.m = {!r}"),
    "getattr": ("class K: pass\nk = K()\ndef f(): return getattr(k, 'm')", "k.m = {!r}"),
    "classmethod": ("class K:\n p = classmethod(lambda c: c.m)\ndef f(): return K.p()", "K.m = {!r}"),
    "pydantic": (
        "import pydantic\nclass K(pydantic.BaseModel, validate_assignment=True): m: str = ''\nk = K()\n"
        "def f(): return k.model_dump()['m']",
        "k.m = {!r}",
    ),
    "argparse": ("import argparse\nargs = argparse.Namespace()\ndef f(): return args.m", "args.m = {!r}"),
    "own module": ("import types\nm = types.ModuleType('m')\ndef f(): return m.M", "m.M = {!r}"),
    "dispatch": ("def f(): return globals()['M']", "M = {!r}"),
    "partial": ("from functools import partial\ndef f(): return g()", "g = partial(str, {!r})"),
    "picked helper": ("def a(): return 'a'\ndef b(): return 'b'\ndef f(): return g()", "g = globals()[{!r}]"),
    "cache key": (
        "class K:\n def __cache_key__(self): return [self.m]\nk = K(); k.o = object()\ndef f(): return k.m",
        "k.m = {!r}",
    ),
    "array": ("import numpy\nA = numpy.zeros(9, 'U1')\ndef f(): return str(A[4])", "A[4] = {!r}"),
    "template": (
        "import string\nT = string.Template('')\ndef f(): return T.substitute()",
        "T.template = {!r}",
    ),
    "cached property": (
        "import functools\nclass K:\n p = functools.cached_property(lambda s: '')\nk = K()\n"
        "def f(): return k.p",
        "k.p = {!r}",
    ),
    "single dispatch": (
        "import functools\ng = functools.singledispatch(lambda x: '')\ndef f(): return g(1)",
        "g.register(int, lambda x, m={!r}: m)",
    ),
    "thread local": ("import threading\nT = threading.local()\ndef f(): return T.m", "T.m = {!r}"),
}


@versions
@pytest.mark.parametrize(("setup", "change"), WAYS.values(), ids=WAYS)
def test_each_value_has_its_own_result_and_going_back_hits(cache, notebook, setup, change, version):
    first = notebook(setup, change.format("a"))
    function = cache.memoize(first.f, version=version)
    for value in "abab":
        notebook(change.format(value))
        assert function() == value
    assert cache.stats()["hits"] == 2


def test_an_edited_helper_is_seen_and_leaves_the_old_entries_alone(cache, notebook):
    function = notebook("@cache.memoize\ndef f(x): return helper(x)").f
    for factor, argument in ((2, 1), (3, 1), (3, 5), (2, 5), (2, 1)):
        notebook(f"def helper(x): return x * {factor}")
        assert function(argument) == factor * argument
    assert cache.stats()["hits"] == 1


def test_a_script_follows_its_command_line(run_script):
    source = """
        @cache.memoize
        def answer():
            print("computed")
            return MODEL + sys.argv[2]

        MODEL = sys.argv[1]
        print(answer())
    """
    runs = [run_script(source, *arguments) for arguments in ("s1", "l1", "l2", "s1")]
    assert runs == [["computed", "s1"], ["computed", "l1"], ["computed", "l2"], ["s1"]]


def test_a_package_counts_by_its_installed_version(run_script, tmp_path):
    folder = tmp_path / "site-packages"
    (folder / "the_tool-1.dist-info").mkdir(parents=True)
    (folder / "the_tool-1.dist-info" / "top_level.txt").write_text("tool")
    source = """
        sys.path.append(sys.argv[1])
        @cache.memoize
        def answer():
            import tool
            print("computed")
            return tool.run()
        print(answer())
    """
    outputs = []
    for version in "112":
        (folder / "the_tool-1.dist-info" / "METADATA").write_text(f"Name: the-tool\nVersion: {version}\n")
        (folder / "tool.py").write_text(f"def run(): return {version * int(version)}")
        outputs += run_script(source, folder)
    assert outputs == ["computed", "1", "1", "computed", "22"]


EFFECTS = {
    "append": "calls.append(x)",
    "append and read": "calls.append(x); len(calls)",
    "global count": "global n; n += 1; str(n)",
    "item count": "STATE['n'] += 1; str(STATE)",
    "new key": "STATE[x] = 1; str(STATE)",
    "counter": "COUNTS[x] += 1; COUNTS.most_common()",
    "attribute": "meter.n += 1; vars(meter)",
    "helper": "note(calls, x)",
    "lazy": "global lazy; lazy = lazy or {'model': [x]}",
}


@pytest.fixture(params=["alone", "beside a thread"])
def company(request):
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if request.param != "alone":
        thread.start()
    yield
    done.set()


@pytest.mark.parametrize("effect", EFFECTS.values(), ids=EFFECTS)
def test_its_own_side_effects_are_no_input(cache, notebook, effect, company):
    notebook(
        "import collections, types\nn, lazy, STATE, COUNTS = 0, None, {'n': 0}, collections.Counter()",
        "meter = types.SimpleNamespace(n=0)\ndef note(log, x): log.append(x)",
    )
    cell = f"@cache.memoize\ndef f(x):\n {effect}\n return x + M"
    for model in "aba":
        for _ in range(2):  # the cell is run again
            function = notebook(cell, f"M = {model!r}").f
            assert [function(x) for x in "121"] == [x + model for x in "121"]
    assert cache.stats()["misses"] == 4


HISTORIES = {
    "list": "log.append(x); return ''.join(log)",
    "its end": "log.append(x); return ''.join(log[-5:])",
    "attribute": "bot.log += [x]; return ''.join(bot.log)",
    "text": "bot.text += x; return bot.text",
    "by user": "logs['u'].append(x); return ''.join(logs['u'])",
    "by a variable": "u = 'v'; logs.setdefault(u, []).append(x); return ''.join(logs[u])",
    "alias": "u = 'v'; said = logs.setdefault(u, []); said.append(x); return ''.join(said)",
    "filled by a package": "bisect.insort(bot.log, x); return ''.join(bot.log)",
    "helper": "return say(log, x)",
}


@pytest.mark.parametrize("body", HISTORIES.values(), ids=HISTORIES)
def test_a_history_that_it_adds_to_and_reads_is_an_input(notebook, body, company):
    for turns in ("ay", "by", "ay"):
        function = notebook(
            "import bisect, types\nlog, logs, bot = [], {'u': []}, types.SimpleNamespace(log=[], text='')",
            "def say(said, x): said.append(x); return ''.join(said)",
            f"@cache.memoize\ndef f(x): {body}",
        ).f
        assert [function(turn) for turn in turns] == [turns[0], turns]


def test_a_command_line_that_it_parses_counts(run_script):
    source = """
        import argparse

        @cache.memoize
        def model():
            print("computed")
            parser = argparse.ArgumentParser()
            parser.add_argument("model")
            return parser.parse_args().model

        print(model())
    """
    assert [run_script(source, name) for name in "aba"] == [["computed", "a"], ["computed", "b"], ["a"]]


@versions
@pytest.mark.parametrize("fake", [lambda text: "fake", mock.Mock(return_value="fake")], ids=["own", "mock"])
def test_a_patched_package_leaves_no_result_for_the_real_one(cache, fake, version):
    function = cache.memoize(lambda: html.escape("real"), version=version)
    for _ in range(2):
        with mock.patch("html.escape", fake), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*a mock")
            assert function() == "fake"
        assert function() == "real"


def test_another_write_to_what_the_function_writes_counts(cache):
    state = {"calls": 0, "model": None}

    @cache.memoize
    def ask():
        state["calls"] += 1
        state["model"] = state.get("model") or "default"
        return state["model"]

    assert (ask(), ask(), state["calls"]) == ("default", "default", 1)
    state["model"] = "large"
    assert ask() == "large"


def test_functions_that_share_a_log_keep_their_hits(cache):
    calls = []

    @cache.memoize
    def inner(x):
        calls.append(x)
        return len(calls)

    @cache.memoize
    def outer(x):
        calls.append(x)
        return inner(x), len(calls)

    results = [outer(1), inner(2), outer(3)]
    assert [outer(1), inner(2), outer(3)] == results and inner(1) == 2 and len(calls) == 5


@pytest.mark.parametrize("values", [(0.1, 0.9), ("a", "b"), ([1], [2])])
def test_what_a_caller_sets_is_an_input_of_the_function_inside(cache, values, company):
    config = {"setting": values[0]}

    @cache.memoize
    def ask():
        request = {}
        request["setting"] = config["setting"]
        return request

    sweep = cache.memoize(lambda value: config.update(setting=value) or (ask(), direct()))
    direct = cache.memoize(lambda: config.get("setting"))
    assert [sweep(value) for value in values] == [({"setting": value}, value) for value in values]


def test_threads_that_count_their_calls_compute_each_result_once(cache):
    calls = []

    @cache.memoize
    def square(x):
        calls.append(x)
        return x * x, len(calls)

    assert square.batch(range(100)) == square.batch(range(100)) and len(calls) == 100


async def test_a_value_changed_during_the_call_spoils_no_key(cache):
    config, began, changed = {"model": "a"}, asyncio.Event(), asyncio.Event()

    @cache.memoize
    async def ask():
        began.set()
        await changed.wait()
        return config["model"]

    running = asyncio.create_task(ask())
    await began.wait()
    config["model"] = "b"
    changed.set()
    assert await running == "b"
    config["model"] = "a"
    assert await ask() == "a"


def test_a_context_variable_counts(cache):
    user = contextvars.ContextVar("user")
    whose = cache.memoize(lambda: user.get())
    for name in "aba":
        user.set(name)
        assert whose() == name
    assert cache.stats()["hits"] == 1


class Bot:
    greeting = "Hi"

    def __init__(self, user):
        self.user, self.calls, self.lock, self.database = (
            user,
            0,
            threading.Lock(),
            sqlite3.connect(":memory:"),
        )

    def prompt(self):
        return f"{self.greeting} {self.user}"

    def answer(self, text):
        with self.lock:
            self.calls += 1
        return f"{self.prompt()} {text}"


def test_one_version_keeps_closures_methods_and_partials_apart(cache):
    def closure(user):
        return lambda text: Bot(user).answer(text)

    for make in (
        closure,
        lambda user: Bot(user).answer,
        lambda user: functools.partial(Bot.answer, Bot(user)),
    ):
        answers = [cache.memoize(make(user), version="1")("?") for user in ("u1", "u2", "u1")]
        assert answers == ["Hi u1 ?", "Hi u2 ?", "Hi u1 ?"]
    assert cache.stats()["hits"] == 3


@versions
def test_a_method_counts_what_it_uses_of_its_object(cache, version):
    class Cached(Bot):
        answer = cache.memoize(Bot.answer, version=version)

    first, second = Cached("u1"), Cached("u2")
    assert [bot.answer("?") for bot in (first, second, first, Cached("u1"))][1:3] == ["Hi u2 ?", "Hi u1 ?"]
    assert cache.stats()["hits"] == 2
    Cached.greeting = "Ho"
    assert first.answer("?") == "Ho u1 ?"
    first.user = "u3"
    assert first.answer("?") == "Ho u3 ?"
    gone = weakref.ref(first)
    del first
    assert gone() is None


def test_a_method_that_uses_a_connection_warns_and_shares_nothing(cache):
    class Cached(Bot):
        @cache.memoize(version="1")
        def tables(self):
            return self.database.execute("select name from sqlite_master").fetchall()

    empty, filled = Cached("u"), Cached("u")
    filled.database.execute("create table t (x)")
    with pytest.warns(rehit.CacheWarning, match="database.*__cache_key__"):
        assert [bot.tables() for bot in (empty, filled, empty)] == [[], [("t",)], []]
    assert cache.stats()["hits"] == 1


@pytest.mark.parametrize("wrap", [lambda item: item, lambda item: [item]], ids=["bare", "in a list"])
@pytest.mark.parametrize("decorator", ["", "@dataclasses.dataclass\n"])
def test_an_argument_counts_with_the_globals_of_its_methods(cache, notebook, decorator, wrap):
    kind = notebook("import dataclasses", decorator + "class K:\n n: int\n def p(self): return M * self.n").K
    ask = cache.memoize(lambda given: (given[0] if type(given) is list else given).p())
    for model, number in ("a1", "a2", "b2", "a1"):
        notebook(f"M = {model!r}")
        item = object.__new__(kind)
        item.n = int(number)
        assert ask(wrap(item)) == model * item.n
    assert cache.stats()["hits"] == 1


def test_arguments_that_hold_each_other_have_a_key(cache):
    class Link:
        def __init__(self, name):
            self.name, self.around = name, collections.deque([self])

    name_of = cache.memoize(lambda links: links[0].around[0].name)
    assert [name_of([Link(name)]) for name in "aba"] == [*"aba"] and cache.stats()["hits"] == 1


def test_no_version_stands_for_a_cache_key_that_raises(cache):
    class Index:
        def __init__(self, name):
            self.name = name

        def __cache_key__(self):
            raise OSError("not connected")

    with pytest.warns(rehit.CacheWarning, match="not connected"):
        getters = [functools.partial(getattr, Index(name), "name") for name in "ab"]
        assert [cache.memoize(getter, version=1)() for getter in getters] == ["a", "b"]


def test_replacing_an_object_without_a_hash_is_a_change(cache):
    @dataclasses.dataclass
    class Holder:
        index: object

    holder = Holder(iter("aa"))
    with pytest.warns(rehit.CacheWarning, match="holder.index"):
        first = cache.memoize(lambda: next(holder.index))
    assert first() == "a"
    holder.index = iter("bb")
    assert first() == "b"


def test_a_large_array_is_not_read_whole_at_every_call(cache, monkeypatch):
    weights, reads = np.zeros((4000, 1000)), []
    digest = bulk.xxh3_128_digest
    monkeypatch.setattr(bulk, "xxh3_128_digest", lambda data: reads.append(len(data)) or digest(data))
    gc.collect()
    total = cache.memoize(lambda: float(weights.sum()))
    assert total() == 0
    weights[123, 457] = 1
    assert total() == 1
    assert [total() for _ in range(2000)] == [1] * 2000 and len(reads) < 200
    weights += 1
    assert total() == weights.size + 1


def test_a_model_counts_by_its_present_weights(cache):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 1)).requires_grad_(False)
    score = cache.memoize(lambda x: model(torch.full((300,), x)).item(), version="1")
    for change in (lambda: None, lambda: model[0].weight[7].add_(1), lambda: model[0].weight.data.mul_(2)):
        change()
        assert score(1.0) == score(1.0) == model(torch.ones(300)).item()
    assert cache.stats()["hits"] == 3


def test_an_http_client_counts_by_its_settings_and_not_its_connections(cache, provider):
    import httpx

    def status_with(client):
        return cache.memoize(lambda: client.get("/v1/models").request.headers["x-user"], version="1")

    for user in "aba":
        with httpx.Client(base_url=provider.url, headers={"x-user": user}, trust_env=False) as client:
            ask = status_with(client)
            assert ask() == ask() == user
    assert cache.stats()["misses"] == 2


def test_disabled_caches_call_straight_through(cache, monkeypatch):
    calls = []

    def note(value):
        calls.append(value)
        return [[1.0]]

    memoized, embed, retrieve = cache.memoize(note), cache.embedder(note), cache.retriever(note, name="docs")
    for switch, expected in (("0", 3), ("1", 13), ("", 13)):
        monkeypatch.setenv("REHIT_DISABLE", switch)
        for _ in range(2):
            memoized(1), memoized.batch([1, 1]), embed("a"), retrieve([1.0])
        assert len(calls) == expected
