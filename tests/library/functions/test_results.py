import collections
import dataclasses
import datetime
import enum
import pickle
import sys
import typing
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import msgspec
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rehit
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec


class Mood(enum.StrEnum):
    CALM = "calm"


class Pair(typing.NamedTuple):
    left: int
    mood: Mood


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    tool: str
    next: "Step | None" = None


@dataclasses.dataclass(frozen=True, slots=True)
class RetriedStep(Step):
    attempts: int = 2


class Span(msgspec.Struct, frozen=True):
    start: int


class Notes(typing.TypedDict):
    span: Span


class Plan(pydantic.BaseModel, extra="allow"):
    steps: list[Step]
    price: int = 1
    _origin: str = ""

    @pydantic.field_validator("price")
    @classmethod
    def add_tax(cls, price):
        return price * 2


def codec(*annotations):
    return ResultCodec(ResultTypes(lambda: annotations))


def round_trip(value, *annotations):
    return codec(*annotations).decode(codec(*annotations).encode(value, "It"))


leaves = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.decimals()
    | st.dates() | st.times() | st.datetimes() | st.timedeltas() | st.uuids() | st.complex_numbers()
)  # fmt: skip
names = st.text() | st.integers() | st.tuples(st.integers()) | st.none()


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(names, inner)))
def test_plain_data_comes_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset({(1,)}),
        bytearray(b"a"),
        -(10**40),
        range(1, 9, 2),
        collections.OrderedDict(b=1, a=2),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        collections.deque([1], maxlen=3),
        datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC),
        [Decimal("1.50"), Fraction(1, 3), uuid.UUID(int=5), Path("a/b")],
        np.arange(6, dtype="f2").reshape(2, 3).T,
        np.array(["a", "bc"]),
        np.zeros((0, 3)),
        np.float32(1.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_fixed_types_need_no_annotation(value):
    assert repr(round_trip(value)) == repr(value)


def test_tensors_and_pictures_come_back():
    import torch

    tensor = torch.arange(6).reshape(2, 3).bfloat16().T
    assert torch.equal(round_trip(tensor), tensor) and round_trip(tensor).dtype == torch.bfloat16
    picture = Image.new("RGB", (3, 2), "teal").quantize()
    assert round_trip(picture).convert("RGB").tobytes() == picture.convert("RGB").tobytes()


def test_classes_come_from_the_annotation_and_are_not_validated_twice():
    plan = Plan(steps=[Step("search", RetriedStep("read"))], price=5, note=(1,))
    plan._origin = "model"
    value = {"plan": plan, "pair": Pair(1, Mood.CALM), "notes": {"span": Span(3)}}
    back = round_trip(value, dict[str, Plan | Pair | Notes])
    assert repr(back) == repr(value) and back == value
    assert (back["plan"].price, back["plan"].model_fields_set) == (10, plan.model_fields_set)


@pytest.mark.parametrize(
    "label",
    ["this.s", "this.Thing()", "subprocess.Popen()", "tempfile._TemporaryFileCloser(close,delete,name)"],
)
def test_a_stored_name_imports_nothing_and_selects_no_class_with_behaviour(label):
    forged = b"\1" + msgspec.msgpack.encode(msgspec.msgpack.Ext(2, msgspec.msgpack.encode([label, {}])))
    assert codec(Plan).decode(forged) is MISSING and "this" not in sys.modules


@pytest.mark.parametrize("stored", [b"", b"\1", b"\2\xc0", b"\1\xc1", pickle.dumps([1])])
def test_bytes_of_another_format_are_a_miss(stored):
    assert codec().decode(stored) is MISSING


def test_a_class_whose_fields_changed_is_a_miss():
    old, new = (dataclasses.make_dataclass("Row", fields) for fields in (["a"], ["a", "b"]))
    assert codec(new).decode(codec(old).encode(old(1), "It")) is MISSING


def test_what_cannot_come_back_is_refused_with_the_reason():
    loop = []
    loop.append(loop)
    cases = [(iter([]), "list_iterator"), (loop, "holds itself"), (np.zeros(1, "i4,i4"), "dtype")]
    for value, reason in [*cases, (object(), "object"), (ValueError("a"), "ValueError")]:
        with pytest.warns(rehit.CacheWarning, match=f"It was not cached.*{reason}"):
            assert codec().encode(value, "It") is None


def copied(value):
    return round_trip(value, type(value))


def test_a_struct_is_not_changed_by_its_hook_twice():
    class Price(msgspec.Struct):
        cents: int

        def __post_init__(self):
            self.cents *= 100

    assert copied(Price(2)).cents == 200


def test_state_outside_the_declared_fields_comes_back():
    class Scored(Pair):
        pass

    class Timed(Step):
        __slots__ = ("seconds",)

    scored, timed = Scored(1, None), Timed("search")
    scored.score = 0.5
    object.__setattr__(timed, "seconds", 2)
    assert (copied(scored).score, copied(timed).seconds) == (0.5, 2)
    eastern = datetime.timezone(datetime.timedelta(hours=-5), "EST")
    assert copied(datetime.datetime(2026, 1, 1, tzinfo=eastern)).tzname() == "EST"


def test_a_pydantic_dataclass_comes_back():
    @pydantic.dataclasses.dataclass
    class Query:
        text: str

    assert copied(Query("a")) == Query("a")


def test_a_result_that_cannot_be_read_or_rebuilt_is_unstorable(tmp_path):
    @dataclasses.dataclass
    class Row(dict):
        pass

    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.png")
    path.write_bytes(path.read_bytes()[:200])
    with Image.open(path) as picture:
        for value in (picture, Row()):
            with pytest.warns(rehit.CacheWarning, match="cannot be encoded"):
                assert codec(type(value)).encode(value, "It") is None
