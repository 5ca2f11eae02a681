"""The types that a result may hold without being named in an annotation. The labels are stored."""

import collections
import datetime
import decimal
import fractions
import pathlib
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

from rehit.library.fingerprint.foreign import is_instance, may_have_frames, tensor_bytes
from rehit.library.fingerprint.tables import build_table, table_kind, table_state


class FixedType(NamedTuple):
    label: str
    state: Callable[[Any], Any]
    build: Callable[[Any], Any]


def find(value: Any) -> FixedType | None:
    kind = type(value)
    if kind in _STANDARD:
        return _STANDARD[kind]
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _ARRAY
    if is_instance(value, "numpy", "generic"):
        return _ARRAY_SCALAR
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return _TENSOR
    if is_instance(value, "PIL.Image", "Image") and not may_have_frames(value):
        return _PICTURE
    return _TABLE if table_kind(value) else None


def _pairs(mapping: Any) -> list[list[Any]]:
    return [[name, item] for name, item in mapping.items()]


def _clock_state(value: Any) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]


def _clock(label: str, kind: Any) -> FixedType:
    return FixedType(
        label,
        _clock_state,
        lambda state: kind.fromisoformat(state[0]).replace(tzinfo=state[1], fold=state[2]),
    )


def _zone_state(zone: Any) -> str:
    if zone.key is None:
        raise TypeError("a time zone has no name")
    return str(zone.key)


def _defaults_state(value: Any) -> list[Any]:
    if value.default_factory not in _FACTORIES.values():
        raise TypeError("a defaultdict has a factory of its own")
    return [getattr(value.default_factory, "__name__", ""), _pairs(value)]


def _array_state(array: Any) -> list[Any]:
    if array.dtype.kind == "O":
        return ["O", list(array.shape), array.ravel().tolist()]
    if array.dtype.kind not in "biufcmMSU":
        raise TypeError(f"an array has dtype {array.dtype}")
    return [array.dtype.str, list(array.shape), array.tobytes()]


def _array(state: list[Any]) -> Any:
    import numpy

    dtype, shape, data = state
    if dtype == "O":
        return numpy.fromiter(data, object, len(data)).reshape(shape)
    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _tensor_state(tensor: Any) -> list[Any]:
    if tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise TypeError("a tensor is sparse or quantised")
    return [str(tensor.dtype), list(tensor.shape), str(tensor.device), bytes(tensor_bytes(tensor))]


def _tensor(state: list[Any]) -> Any:
    import torch

    name, shape, device, data = state
    dtype = vars(torch)[name.removeprefix("torch.")]
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).to(device)


def _picture_state(image: Any) -> list[Any]:
    pixels = image.tobytes()
    palette = [image.getpalette(image.palette.mode), image.palette.mode] if image.palette else None
    info = {name: item for name, item in image.info.items() if type(item) in (str, bytes, int, float)}
    return [image.mode, list(image.size), pixels, palette, info]


def _picture(state: list[Any]) -> Any:
    from PIL import Image

    mode, size, pixels, palette, info = state
    image = Image.frombytes(mode, tuple(size), pixels)
    if palette:
        image.putpalette(*palette)
    image.info.update(info)
    return image


_FACTORIES = {"": None} | {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_STANDARD: dict[type, FixedType] = {
    tuple: FixedType("tuple", list, tuple),
    set: FixedType("set", list, set),
    frozenset: FixedType("frozenset", list, frozenset),
    dict: FixedType("dict", _pairs, dict),
    int: FixedType("int", hex, lambda text: int(text, 16)),
    complex: FixedType("complex", lambda value: [value.real, value.imag], lambda state: complex(*state)),
    bytearray: FixedType("bytearray", bytes, bytearray),
    types.SimpleNamespace: FixedType("namespace", vars, lambda state: types.SimpleNamespace(**state)),
    range: FixedType("range", lambda span: [span.start, span.stop, span.step], lambda state: range(*state)),
    collections.OrderedDict: FixedType("ordered", _pairs, collections.OrderedDict),
    collections.Counter: FixedType("counter", _pairs, lambda state: collections.Counter(dict(state))),
    collections.defaultdict: FixedType(
        "defaultdict", _defaults_state, lambda state: collections.defaultdict(_FACTORIES[state[0]], state[1])
    ),
    collections.deque: FixedType(
        "deque", lambda queue: [list(queue), queue.maxlen], lambda state: collections.deque(*state)
    ),
    datetime.datetime: _clock("datetime", datetime.datetime),
    datetime.time: _clock("time", datetime.time),
    datetime.date: FixedType("date", str, datetime.date.fromisoformat),
    datetime.timedelta: FixedType(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda state: datetime.timedelta(*state),
    ),
    datetime.timezone: FixedType(
        "offset", lambda zone: list(zone.__getinitargs__()), lambda state: datetime.timezone(*state)
    ),
    zoneinfo.ZoneInfo: FixedType("zone", _zone_state, zoneinfo.ZoneInfo),
    decimal.Decimal: FixedType("decimal", str, decimal.Decimal),
    fractions.Fraction: FixedType("fraction", str, fractions.Fraction),
    uuid.UUID: FixedType("uuid", str, uuid.UUID),
    type(pathlib.Path()): FixedType("path", str, pathlib.Path),
    pathlib.PurePosixPath: FixedType("posix-path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: FixedType("windows-path", str, pathlib.PureWindowsPath),
}
_ARRAY = FixedType("array", _array_state, _array)
_ARRAY_SCALAR = FixedType("array-scalar", _array_state, lambda state: _array(state)[()])
_TENSOR = FixedType("tensor", _tensor_state, _tensor)
_PICTURE = FixedType("picture", _picture_state, _picture)
_TABLE = FixedType("table", table_state, build_table)

BY_LABEL = {
    fixed.label: fixed for fixed in (*_STANDARD.values(), _ARRAY, _ARRAY_SCALAR, _TENSOR, _PICTURE, _TABLE)
}
