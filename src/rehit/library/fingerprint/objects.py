"""What can be told about an object from its class."""

import contextvars
import enum
import gc
import inspect
import io
import itertools
import types
from typing import Any

from rehit.library.fingerprint.origins import globals_of
from rehit.library.fingerprint.watch import ABSENT

# Objects of these modules carry no data that a result could depend on.
_INERT_MODULES = frozenset({"logging", "_thread", "threading", "asyncio.locks", "concurrent.futures.thread"})
_READABLE_BASES = frozenset(
    {"object", "str", "int", "float", "bytes", "dict", "list", "tuple", "set", "frozenset"}
)
_READABLE_BASES |= {"deque", "defaultdict", "OrderedDict", "_local", "SimpleNamespace"}
_IMMUTABLE_TYPE = 1 << 8  # a flag of classes written in C
_POINTER_BYTES = 8


def is_inert(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, io.TextIOWrapper):  # a log, or standard output
        return not value.closed and not value.readable()
    if kind is itertools.count:  # using it changes it, and a function's own effects are no input
        return True
    return kind.__module__ in _INERT_MODULES and "local" not in kind.__name__


def is_lock(value: Any) -> bool:
    return is_inert(value) and type(value).__module__ != "logging"


def shows_its_state(kind: type) -> bool:
    """Whether an instance's attributes and built-in content are all that it holds."""
    return kind is not object and all(map(_adds_no_hidden_state, kind.__mro__))


def _adds_no_hidden_state(kind: type) -> bool:
    if kind.__base__ is None or kind.__flags__ & _IMMUTABLE_TYPE:
        return kind.__name__ in _READABLE_BASES or kind.__basicsize__ == object.__basicsize__
    members = vars(kind)
    slots = [item for item in members.values() if type(item) is types.MemberDescriptorType]
    declared = len(slots) + ("__dict__" in members) + ("__weakref__" in members)
    return kind.__basicsize__ - kind.__base__.__basicsize__ <= declared * _POINTER_BYTES


def intercepts_attributes(kind: type) -> bool:
    return isinstance(kind.__getattribute__, types.FunctionType) or issubclass(kind, enum.Enum)


def compiled_name(value: Any) -> tuple[str, str] | None:
    """Compiled functions are of many types, but each is found under its own name in its module."""
    if not callable(value) or inspect.isfunction(value):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    is_named = isinstance(module, str) and isinstance(name, str) and globals_of(module).get(name) is value
    return (module, name) if is_named else None  # type: ignore[return-value]


def kept_by(wrapper: Any) -> list[Any]:
    """Each key of a `functools.lru_cache`, followed by its result. Only the collector can list them."""
    parts = gc.get_referents(wrapper)
    end = max(index for index, part in enumerate(parts) if part is wrapper.__wrapped__) - 1
    links = parts[1:end]  # a bounded cache has a key, a result and a class for each entry
    pairs = zip(links[::3], links[1::3], strict=True) if links else list(parts[end].items())
    return list(itertools.chain.from_iterable(pairs))


def value_of(holder: "types.CellType | contextvars.ContextVar[Any]") -> Any:
    try:
        return holder.cell_contents if isinstance(holder, types.CellType) else holder.get()
    except (ValueError, LookupError):
        return ABSENT
