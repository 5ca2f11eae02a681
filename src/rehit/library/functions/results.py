"""A result as bytes, and back in its own types, without pickle.

The format is a version byte and MessagePack. Any other type is an extension that holds a label and
plain state. A label selects from `fixed_types.BY_LABEL` or from `ResultTypes`, and nowhere else.
"""

import copy
import enum
from collections import deque
from typing import Any, Final

import msgspec

from rehit.library.fingerprint.values import MAX_DEPTH, attributes_of, field_names, is_pydantic_model
from rehit.library.functions import fixed_types
from rehit.library.functions.result_types import ResultTypes
from rehit.library.notices import warn

MISSING: Final[Any] = object()

_VERSION = b"\1"
_FIXED, _DECLARED = 1, 2
_SCALARS = frozenset({str, float, bool, bytes, type(None)})
_encode = msgspec.msgpack.Encoder().encode


class ResultCodec:
    """Encodes results as bytes, and rebuilds them in their original types."""

    def __init__(self, types: ResultTypes) -> None:
        self._types = types
        self._decode = msgspec.msgpack.Decoder(ext_hook=self._rebuild).decode

    def encode(self, result: Any, subject: str) -> bytes | None:
        """The encoded result, or None after a warning that starts with `subject` and gives the reason."""
        try:
            return _VERSION + _encode(self._plain(result, 0))
        except Exception as error:  # reading a result runs its own code, such as a picture's decoder
            warn(f"{subject} was not cached: it cannot be encoded ({error}).")
            return None

    def decode(self, data: bytes) -> Any:
        """A new copy of the result, or MISSING if the bytes are not one that can be rebuilt here."""
        if data[:1] != _VERSION:
            return MISSING
        try:
            return self._decode(memoryview(data)[1:])
        except Exception:  # whatever is wrong with stored bytes, the answer is a miss
            return MISSING

    def _plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _SCALARS or (kind is int and -(2**63) <= value < 2**64):
            return value
        if depth > MAX_DEPTH:
            raise TypeError(f"it holds itself, or is nested over {MAX_DEPTH} deep")
        depth += 1
        if kind is list:
            return [self._plain(item, depth) for item in value]
        if kind is dict and all(type(name) is str for name in value):
            return {name: self._plain(item, depth) for name, item in value.items()}
        if fixed := fixed_types.find(value):
            code, label, state = _FIXED, fixed.label, fixed.state(value)
        elif declared := self._types.label_of(kind):
            code, label, state = _DECLARED, declared, _state(value)
        else:
            raise TypeError(f"it holds a {kind.__qualname__}, which cannot be rebuilt from its attributes")
        return msgspec.msgpack.Ext(code, _encode([label, self._plain(state, depth)]))

    def _rebuild(self, code: int, data: memoryview) -> Any:
        label, state = self._decode(data)
        if code == _FIXED:
            return fixed_types.BY_LABEL[label].build(state)
        if code != _DECLARED:
            raise LookupError(code)
        return _build(self._types.class_of(label), state)


def _state(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return [value.name, value.value]
    attributes = attributes_of(value)
    if isinstance(value, tuple):
        return [list(value), attributes]
    if field_names(kind) is None and (base := _base_of(kind)):
        return [str.__str__(value) if base is str else base(value), attributes]
    if isinstance(value, dict | list | set | frozenset | deque | str | bytes | int | float | BaseException):
        raise TypeError(f"a {kind.__qualname__} has a built-in base that it cannot be rebuilt on")
    if is_pydantic_model(kind):
        given = sorted(value.__pydantic_fields_set__)
        return [attributes, given, value.__pydantic_extra__, value.__pydantic_private__]
    return {name: getattr(value, name) for name in field_names(kind) or ()} | attributes


def _base_of(kind: type) -> Any:
    """The built-in container that holds the content of a plain subclass's instances, or None."""
    built_in = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections"))
    return built_in if built_in in (str, list, dict, set) else None


def _build(kind: Any, state: Any) -> Any:
    """Rebuild an object without running its validators, which could change the values a second time."""
    if issubclass(kind, enum.Enum):
        member = kind(state[1])
        if member.name != state[0]:
            raise LookupError(state[0])
        return member
    if issubclass(kind, tuple):
        value, state = tuple.__new__(kind, state[0]), state[1]
    elif base := _base_of(kind):
        (content, state), value = state, base.__new__(kind, state[0])
        if base is not str:
            base.__init__(value, content)
    elif issubclass(kind, msgspec.Struct):
        if not hasattr(kind, "__post_init__"):
            return kind(**state)
        value = kind(**copy.deepcopy(state))  # msgspec has no way past the hook, so its changes are undone
        for name, item in state.items():
            msgspec.structs.force_setattr(value, name, item)
        return value
    else:
        value = object.__new__(kind)
    if is_pydantic_model(kind):
        attributes, given, extra, private = state
        state = {
            "__dict__": attributes,
            "__pydantic_fields_set__": set(given),
            "__pydantic_extra__": extra,
            "__pydantic_private__": private,
        }
    for name, item in state.items():
        object.__setattr__(value, name, item)
    return value
