"""Finds the class of a stored result that no annotation names.

A stored name can select a record, an enum, a kind of text or one of the program's own plain classes, and only
if it is loaded. A name can import only the modules of a few SDKs, which load their types lazily.
"""

import contextlib
import enum
import functools
import importlib
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from rehit.library.fingerprint import objects, origins
from rehit.library.fingerprint.values import field_names

_IMPORTABLE = (
    *("openai.types.", "anthropic.types.", "google.genai.types.", "ollama._types.", "cohere.types."),
    *("langchain_core.messages.", "langchain_core.outputs.", "langchain_core.documents."),
)
_BUILT_IN = {
    kind.__name__: kind for kind in (str, int, float, bool, bytes, list, dict, tuple, set, type(None))
}


def label(kind: type, home: str) -> str | None:
    """A class's name and field names, so that a result stored before the class changed is a miss.

    None if its instances cannot be rebuilt from their attributes.
    """
    name = origins.qualified_name(kind)
    if issubclass(kind, enum.Enum):
        return name
    names = getattr(kind, "_fields", None) if issubclass(kind, tuple) else field_names(kind)
    if names is None and is_plain_class(kind, home):
        code = getattr(kind.__init__, "__code__", None)
        names = sorted(code.co_names) if code else []
    return None if names is None else f"{name}({','.join(names)})"


def is_plain_class(kind: type, home: str) -> bool:
    """Whether instances are only their content and attributes, and are the program's own or texts."""
    bases = (base for base in kind.__mro__ if base.__module__ not in ("builtins", "abc", "typing"))
    is_own = all(origins.is_own(origins.globals_of(base.__module__), home) for base in bases)
    is_data = not hasattr(kind, "__del__") and kind.__module__ != "builtins"
    return (is_own or issubclass(kind, str)) and is_data and objects.shows_its_state(kind)


def in_a_module(name: str) -> Any:
    """The loaded class with this qualified name, if its module holds it."""
    if name.startswith(_IMPORTABLE):
        with contextlib.suppress(ImportError):
            importlib.import_module(name.rpartition(".")[0])
    script = origins.module_label("__main__")
    if name.startswith(f"{script}.") and (found := _inside("__main__", name[len(script) + 1 :])):
        return found
    dots = (index for index in reversed(range(len(name))) if name[index] == ".")
    return next(filter(None, (_inside(name[:dot], name[dot + 1 :]) for dot in dots)), None)


def _inside(module: str, path: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def anywhere(name: str) -> list[type]:
    """Every living class with this qualified name, such as those that a function defines."""
    found, pending, seen, last = [], [object], set(), name.rpartition(".")[2]
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                found += [kind] if kind.__name__ == last and origins.qualified_name(kind) == name else []
    return found


def spelling(annotation: Any, label_of: Callable[[type], Any]) -> Any:
    """A class or a type argument as plain data, such as `ParsedChatCompletion[list[Step]]`."""
    generic = getattr(annotation, "__pydantic_generic_metadata__", {})
    origin = generic.get("origin") or typing.get_origin(annotation)
    if isinstance(annotation, typing.TypeVar):
        return ["variable", annotation.__module__, annotation.__name__]
    if origin is not None:
        arguments = [spelling(each, label_of) for each in generic.get("args") or typing.get_args(annotation)]
        is_union = origin in (typing.Union, types.UnionType)
        return ["union", arguments] if is_union else ["generic", spelling(origin, label_of), arguments]
    if annotation is None or annotation is Any or annotation in _BUILT_IN.values():
        return ["built-in", getattr(annotation, "__name__", None)]
    if not isinstance(annotation, type) or (found := label_of(annotation)) is None:
        raise TypeError(f"it has the type argument {annotation!r}")
    return found


def spelt(stored: Any, named: Callable[[str], Any]) -> Any:
    """The inverse of `spelling`. Raises LookupError if a class is not there."""
    match stored:
        case str() if (kind := named(stored)) is not None:
            return kind
        case ["variable", module, name] if isinstance(origins.globals_of(module).get(name), typing.TypeVar):
            return origins.globals_of(module)[name]
        case ["built-in", name]:
            return (_BUILT_IN | {None: None, "Any": Any})[name]
        case ["union", arguments]:
            return functools.reduce(operator.or_, (spelt(each, named) for each in arguments))
        case ["generic", origin, arguments]:
            return spelt(origin, named)[tuple(spelt(each, named) for each in arguments)]
    raise LookupError(stored)
