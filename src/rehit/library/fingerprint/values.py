"""Feeds data to a hash, each value tagged with its type and length so that no two run together.

Nothing here reads an address or `hash()`. A dict keeps its order, since order can steer a model.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import types
import uuid
from collections.abc import Callable, Collection
from typing import Any

from blake3 import blake3

from rehit.core.errors import InputError
from rehit.library.fingerprint.foreign import describe_foreign
from rehit.library.fingerprint.tables import describe_table

MAX_DEPTH = 100
_UNKNOWN = object()

# Returns plain data that stands for a value, or None to leave the value to the usual rules.
Describe = Callable[[Any], Any]

# The `repr` of these types identifies a value exactly.
_PRINTED = frozenset(
    {complex, range, decimal.Decimal, fractions.Fraction, uuid.UUID, datetime.date, datetime.timedelta}
    | {types.EllipsisType, types.NotImplementedType}
)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_BUILTIN_BASES: tuple[tuple[type, Callable[[Any], Any]], ...] = (
    (str, str.__str__),
    (int, int.__int__),
    (float, float.__float__),
    (bytes, bytes),
    (collections.defaultdict, lambda value: (dict(value.items()), value.default_factory)),
    (dict, lambda value: dict(value.items())),
    (list, list),
    (tuple, tuple),
    (set, set),
    (frozenset, frozenset),
    (collections.deque, lambda value: (list(value), value.maxlen)),
)


class UnstableValueError(InputError, TypeError):
    """A value has no hash that would be the same in another process."""


class Walker:
    """Writes values to a hash. Subclasses say how functions, classes and modules are written."""

    def __init__(self, describe: Describe | None = None) -> None:
        self._describe = describe
        self._hash = blake3()
        self._write: Callable[[Any], object] = self._hash.update

    def hexdigest(self) -> str:
        return self._hash.hexdigest(20)

    def add(self, value: Any, depth: int = 0) -> None:
        kind, write = type(value), self._write
        if (encoded := encode_scalar(value)) is not None:
            write(encoded)
        elif depth > MAX_DEPTH:
            raise UnstableValueError(f"a value that holds itself or is nested over {MAX_DEPTH} deep")
        elif kind is list or kind is tuple:
            write(b"%b%d:" % (b"l" if kind is list else b"t", len(value)))
            for item in value:
                self.add(item, depth + 1)
        elif kind is dict:
            write(b"d%d:" % len(value))
            for name, item in value.items():
                self.add(name, depth + 1)
                self.add(item, depth + 1)
        else:
            self._add_rare(value, depth + 1)

    def _add_code(self, value: Any, depth: int) -> None:
        raise NotImplementedError

    def _add_rare(self, value: Any, depth: int) -> None:
        kind = type(value)
        if self._describe is not None and (described := self._describe(value)) is not None:
            self._write(b"D")
            self.add(described, depth)
        elif kind is bytes or kind is bytearray:
            self._write(b"%b%d:" % (b"b" if kind is bytes else b"B", len(value)))
            self._write(value)
        elif kind is set or kind is frozenset:
            self._add_set(value, depth)
        elif isinstance(value, _CODE):
            self._add_code(value, depth)
        elif (state := _state(value)) is _UNKNOWN:
            self._add_object(value, depth)
        else:
            self._write(b"o")
            self._add_code(kind, depth)
            self.add(state, depth)

    def _add_object(self, value: Any, depth: int) -> None:
        raise UnstableValueError(f"an object of type {type(value).__qualname__}")

    def _add_set(self, items: Collection[Any], depth: int) -> None:
        write, encoded = self._write, []
        try:
            for item in items:
                buffer = bytearray()
                self._write = buffer.extend
                self.add(item, depth)
                encoded.append(buffer)
        finally:
            self._write = write
        write(b"%b%d:%b" % (b"e" if type(items) is set else b"E", len(encoded), b"".join(sorted(encoded))))


def encode_scalar(value: Any) -> bytes | None:
    """A text, a number or None as it is written to a hash. None for any other value."""
    kind = type(value)
    if kind is str:
        data = value.encode("utf-8", "surrogatepass")
        return b"s%d:%b" % (len(data), data)
    if kind is int:
        return b"i%x;" % value
    return b"c%a;" % value if value is None or kind is bool or kind is float else None


def plain_digest(value: Any) -> bytes:
    """The hash of data that holds no function or class."""
    walker = Walker()
    walker.add(value)
    return walker._hash.digest(20)


def _state(value: Any) -> Any:
    """Simpler data that, together with the value's class, identifies the value."""
    if hasattr(type(value), "__cache_key__"):
        return value.__cache_key__()
    for find in (fixed_state, _record_state):
        if (state := find(value)) is not None:
            return state
    content = builtin_content(value)
    return _UNKNOWN if content is None else (content, attributes_of(value))


def fixed_state(value: Any) -> Any:
    """The state of a value whose type rehit knows, or None."""
    if type(value) in _PRINTED:
        return repr(value)
    if isinstance(value, enum.Enum):
        return value.name, value.value
    for find in (describe_table, describe_foreign, _standard_state):
        if (state := find(value)) is not None:
            return state
    return None


def builtin_content(value: Any) -> Any:
    for base, plain in _BUILTIN_BASES:
        if isinstance(value, base):
            return plain(value)
    return None


def slot_names(kind: type) -> list[str]:
    # Pydantic and attrs use slots for bookkeeping and for cached properties.
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) and "__attrs_attrs__" not in vars(base)
        if not base.__module__.startswith("pydantic.")
        for name, item in vars(base).items()
        if type(item) is types.MemberDescriptorType
    ]


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, from its dict and its slots, without cached properties."""
    kind, found = type(value), dict(getattr(value, "__dict__", ()))
    found |= {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return {
        name: item
        for name, item in found.items()
        if name not in ("__orig_class__", "_attrs_cached_hash")
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _record_state(value: Any) -> Any:
    kind = type(value)
    names = field_names(kind)
    if names is None:
        return None
    fields = {name: getattr(value, name, ...) for name in names}
    if is_pydantic_model(kind):
        # A field that was left out is not sent by an SDK, and not applied by a patch.
        given = sorted(value.__pydantic_fields_set__)
        return fields, given, value.__pydantic_extra__, value.__pydantic_private__
    # What `__post_init__` set is state too.
    others = {name: item for name, item in attributes_of(value).items() if name not in fields}
    return fields, others, builtin_content(value)


def is_pydantic_model(kind: type) -> bool:
    """Pydantic's dataclasses have its fields too, but hold their state as any dataclass does."""
    return hasattr(kind, "__pydantic_fields__") and not dataclasses.is_dataclass(kind)


def field_names(kind: type) -> list[str] | None:
    """The declared fields of a dataclass, or of a Pydantic, attrs or msgspec class."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    names = getattr(kind, "__pydantic_fields__", None)
    names = getattr(kind, "__struct_fields__", None) if names is None else names
    return None if names is None else list(names)


def _standard_state(value: Any) -> Any:
    if isinstance(value, datetime.datetime | datetime.time):
        return value.isoformat(), value.fold, getattr(value.tzinfo, "key", None), value.tzname()
    if isinstance(value, datetime.timezone) or type(value).__name__ == "ZoneInfo":
        return repr(value)
    if isinstance(value, pathlib.PurePath):
        return str(value)
    if isinstance(value, memoryview):
        return value.format, value.shape, value.tobytes()
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, types.SimpleNamespace) or type(value).__module__ == "argparse":
        return vars(value)
    if isinstance(value, types.MappingProxyType):
        return dict(value)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, _C_METHODS):
        return value.__objclass__, value.__name__
    if type(value).__module__ in ("functools", "_functools") and hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    if isinstance(value, types.GenericAlias | types.UnionType) or type(value).__module__ == "typing":
        return without_addresses(repr(value)), getattr(value, "__args__", None)
    return None


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
