import collections
import dataclasses
import datetime
import enum
import functools
import io
import logging
import os
import subprocess
import sys
import textwrap
import threading
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rehit.library.fingerprint import FunctionFingerprint, UnstableValueError, value_digest
from rehit.library.fingerprint.functions import function_digest


@dataclasses.dataclass
class Point:
    x: int
    y: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass
class Size:
    x: int
    y: int = 0


class Question(pydantic.BaseModel, extra="allow"):
    text: str


class Colour(enum.IntEnum):
    RED = 1


def distinct_values():
    noon = datetime.datetime(2026, 1, 1, 12)
    return [
        *(None, 0, 1, True, False, 1.0, 0.0, -0.0, "1", b"1", bytearray(b"1"), Decimal(1), 10**5000),
        *([], (), {}, set(), frozenset(), [[]], ["a", "b"], ["ab"], ("a", "b"), {"a", "b"}, "\ud800"),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: 1}, {"1": 1}, collections.OrderedDict(a=1, b=2)),
        *(Point(1), Point(1, 2), Size(1), Question(text="a"), Question(text="a", more=1)),
        *(Point, Size, Question, Colour.RED),
        *(noon, noon.replace(tzinfo=datetime.UTC), noon.date(), PurePosixPath("1"), list[Point], list[Size]),
        *(np.zeros((2, 3), "f4"), np.zeros((3, 2), "f4"), np.zeros((2, 3), "i4"), np.float32(0), np.zeros(0)),
        *(np.array(["a"], object), np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(Image.new("RGB", (2, 2), "red"), Image.new("RGB", (2, 2), "blue"), Image.new("RGB", (1, 4), "red")),
        *(len, str.upper, "a".upper, "b".upper, functools.partial(round, ndigits=1), np.add),
    ]  # fmt: skip


def test_different_values_differ_and_equal_ones_agree():
    digests = [value_digest(value) for value in distinct_values()]
    assert len(set(digests)) == len(digests)
    assert digests == [value_digest(value) for value in distinct_values()]


def test_data_hashes_as_it_did_in_the_first_release():
    values = [datetime.date(2020, 1, 1), Decimal(1), collections.OrderedDict(a=1), {1}]
    assert [value_digest(value)[:8] for value in values] == ["0b990d1b", "514d3072", "a69ed791", "53e37823"]


plain = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2) | st.text("a1:s", max_size=3) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a1", max_size=2), inner, max_size=2),
    max_leaves=5,
)


@given(plain, plain)
def test_digests_agree_exactly_when_values_do(first, second):
    assert (value_digest(first) == value_digest(second)) == (repr(first) == repr(second))


def test_arrays_and_tensors_count_by_content_not_layout():
    import torch

    grid = np.arange(6, dtype="f4").reshape(2, 3)
    assert value_digest(grid.T) == value_digest(grid.T.copy()) != value_digest(grid.reshape(3, 2))
    tensor = torch.from_numpy(grid).bfloat16()
    assert value_digest(tensor.T) == value_digest(tensor.T.contiguous()) != value_digest(tensor.reshape(3, 2))
    assert value_digest(torch.tensor(1)) != value_digest(torch.tensor([1]))


def test_values_without_a_stable_hash_are_refused():
    loop = []
    loop += [loop, loop]
    for value, complaint in [
        (object(), "type object"),
        ([iter([])], "list_iterator"),
        (loop, "holds itself"),
    ]:
        with pytest.raises(UnstableValueError, match=complaint):
            value_digest(value)


def test_an_object_can_name_its_own_key():
    class Index:
        def __init__(self, name):
            self.name, self.lock = name, threading.Lock()

        def __cache_key__(self):
            return self.name

    assert value_digest(Index("a")) == value_digest(Index("a")) != value_digest(Index("b"))


PROGRAM = {
    "helpers.py": """
        SCALE = 2
        UNUSED = 5
        def scale(x):
            return x * SCALE + 100
    """,
    "lazy.py": "OFFSET = 7",
    "main.py": """
        import dataclasses, enum, functools, helpers
        from rehit.library.fingerprint import FunctionFingerprint

        class Mode(enum.Enum):
            FAST = "fast"

        @dataclasses.dataclass
        class Rule:
            words: set = dataclasses.field(default_factory=set)
            def weight(self):
                return 0.5 * len(max(self.words))

        RULE = Rule({"red", "green", "blue"})

        def work(x, bias=3):
            from lazy import OFFSET
            return helpers.scale(x) + below(x) + OFFSET + RULE.weight() + (x in {"p", "q", "r"}), Mode.FAST

        fingerprint = FunctionFingerprint(work)

        @functools.cache
        def below(x):
            return work(x - 11)

        print(fingerprint.finish(), fingerprint.unstable)
    """,
}


def run_program(folder, old="", new="", seed="1"):
    folder.mkdir()
    for name, source in PROGRAM.items():
        (folder / name).write_text(textwrap.dedent(source).replace(old, new))
    environment = {**os.environ, "PYTHONHASHSEED": seed}
    digest, unstable = subprocess.check_output([sys.executable, folder / "main.py"], env=environment).split()
    assert unstable == b"[]"
    return digest


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run_program(tmp_path_factory.mktemp("program") / "original")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ 100", "+ 101"),
        ("SCALE = 2", "SCALE = 3"),
        ("OFFSET = 7", "OFFSET = 8"),
        ("bias=3", "bias=4"),
        ("0.5", "0.6"),
        ('"green"', '"grey"'),
        ('"fast"', '"quick"'),
        ("x - 11", "x - 12"),
    ],
)
def test_a_change_to_anything_the_function_reaches_changes_its_digest(tmp_path, original, old, new):
    assert run_program(tmp_path / "changed", old, new) != original


@pytest.mark.parametrize(("old", "new"), [("def work", "\n" * 10 + "def work"), ("UNUSED = 5", "UNUSED = 6")])
def test_moving_a_function_or_its_folder_keeps_its_digest(tmp_path, original, old, new):
    assert run_program(tmp_path / "moved", old, new, seed="2") == original


def test_an_animation_counts_by_every_frame_and_is_left_as_it_was():
    def animation(last):
        file, frames = io.BytesIO(), [Image.new("RGB", (8, 8), colour) for colour in ("red", last)]
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:])
        picture = Image.open(file)
        picture.thumbnail((4, 4))
        return picture

    picture = animation("blue")
    assert value_digest(picture) == value_digest(animation("blue")) != value_digest(animation("green"))
    assert picture.size == (4, 4)


def test_compiled_functions_of_installed_packages_count_by_name():
    def calling(function):
        return lambda x: function(x)

    assert len({function_digest(calling(item)) for item in (np.mean, np.sum, np.random.default_rng)}) == 3


def test_closures_differ_by_what_they_capture():
    def times(factor):
        return lambda x: x * factor

    assert function_digest(times(2)) == function_digest(times(2)) != function_digest(times(3))


def test_a_captured_object_without_a_hash_is_named():
    connection, log, lock = object(), logging.getLogger("app"), threading.Lock()

    def work():
        return connection, log, lock, np.zeros(1), Question(text="a")

    fingerprint = FunctionFingerprint(work)
    assert fingerprint.unstable == ["connection (an object of type object)"]
    with pytest.raises(UnstableValueError, match="connection"):
        function_digest(work)


def test_state_outside_the_declared_fields_counts():
    @dataclasses.dataclass
    class Options:
        scale: dataclasses.InitVar[int] = 1

        def __post_init__(self, scale):
            self.scale = scale

        @functools.cached_property
        def double(self):
            return 2 * self.scale

    @dataclasses.dataclass(init=False)
    class Row(dict):
        pass

    class Text(str):
        __slots__ = ("language",)

    class Patch(pydantic.BaseModel):
        name: str | None = None

    english, german = Text("Gift"), Text("Gift")
    english.language, german.language = "en", "de"
    values = [Options(1), Options(2), Row(a=1), Row(a=2), english, german, Patch(), Patch(name=None)]
    values += [collections.deque([1], 1), collections.deque([1], 2)]
    assert len(set(map(value_digest, values))) == len(values)
    assert values[0].double == 2
    assert value_digest(values[0]) == value_digest(Options(1))


def test_a_pydantic_dataclass_counts_by_its_fields():
    @pydantic.dataclasses.dataclass
    class Query:
        text: str

    assert value_digest(Query("a")) == value_digest(Query("a")) != value_digest(Query("b"))


def test_a_slotted_class_counts_by_its_defaults():
    def options(default):
        @dataclasses.dataclass(slots=True)
        class Options:
            limit: int = default

        return Options

    assert value_digest(options(1)) == value_digest(options(1)) != value_digest(options(2))


def test_a_tool_counts_by_its_description_and_parameter_types():
    def tool(description, kind):
        def look_up(key):
            return key

        look_up.__doc__, look_up.__annotations__ = description, {"key": kind}
        return value_digest(look_up)

    assert len({tool("a", int), tool("a", int), tool("b", int), tool("a", str)}) == 3


def test_an_installed_decorator_counts_by_its_plain_arguments():
    package = {"__name__": "prompts", "__file__": "/site-packages/prompts.py", "wraps": functools.wraps}
    exec("def using(model, function): return wraps(function)(lambda: function(model))", package)
    assert len({function_digest(package["using"](model, str.upper)) for model in "aab"}) == 2


def test_a_class_with_a_computed_docstring_has_a_digest():
    class Proxy:
        __doc__ = property(lambda self: "another's")

    assert value_digest(Proxy) != value_digest(Point)


def test_a_schema_built_inside_a_package_counts_by_its_fields():
    def digests():
        for kind in (int, str):
            yield value_digest(dataclasses.make_dataclass("Arguments", [("key", kind)]))
            yield value_digest(pydantic.create_model("Arguments", __module__="pydantic", key=(kind, ...)))

    assert len(set(digests())) == 4
    assert list(digests()) == list(digests())
