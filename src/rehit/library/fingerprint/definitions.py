"""What the author of one function or class wrote, as plain values, without paths or line numbers."""

import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from rehit.library.fingerprint.origins import globals_of
from rehit.library.fingerprint.values import field_names, plain_digest, without_addresses


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def function_digest(function: types.FunctionType) -> bytes:
    return plain_digest(
        (_code_digest(function.__code__), description(function), printed_annotations(function))
    )


@functools.lru_cache(maxsize=4096)
def _code_digest(function_code: types.CodeType) -> bytes:
    return plain_digest([_bytecode(code) for code in code_objects(function_code)])


def _bytecode(code: types.CodeType) -> tuple[Any, ...]:
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars
    constants = _printed_constant(code.co_consts)
    return sys.implementation.cache_tag, code.co_code, code.co_exceptiontable, constants, arguments, names


def _printed_constant(constant: Any) -> Any:
    if isinstance(constant, tuple):
        return tuple(map(_printed_constant, constant))
    if isinstance(constant, frozenset):
        return frozenset(map(_printed_constant, constant))
    if isinstance(constant, types.CodeType):
        return []
    return constant if isinstance(constant, str | bytes | int) else [repr(constant)]


def is_built(kind: type) -> bool:
    """Whether a schema was built at run time, as by `make_dataclass`, so that its name says too little."""
    is_named = kind.__qualname__.partition(".")[0] in globals_of(kind.__module__)
    return not is_named and field_names(kind) is not None


def description(code: Any) -> str:
    """The docstring, which counts because a model may see it as a schema's or a tool's description."""
    return without_addresses(code.__doc__) if isinstance(code.__doc__, str) else ""


def printed_annotations(function: types.FunctionType) -> str:
    """The annotations, which a model may see as a tool's parameters.

    The function's module name is removed, because a script's name depends on how it is run.
    """
    try:
        printed = without_addresses(repr(function.__annotations__))
    except NameError:  # from Python 3.14 they are evaluated here
        return ""
    return re.sub(rf"\b{re.escape(str(function.__module__))}\.", "", printed)


def declarations(kind: type) -> Iterator[tuple[str, Any]]:
    """A class's docstring and its fields' types and defaults, which count as code."""
    yield "__doc__", description(kind)
    yield "__annotations__", inspect.get_annotations(kind)
    for name, field in getattr(kind, "__pydantic_fields__", {}).items():
        yield f"field {name}", (field.annotation, without_addresses(repr(field)))
    for name, field in getattr(kind, "__dataclass_fields__", {}).items():
        defaults = field.default, field.default_factory
        yield f"field {name}", [default for default in defaults if default is not dataclasses.MISSING]
    for field in getattr(kind, "__attrs_attrs__", ()):
        yield f"field {field.name}", getattr(field.default, "factory", field.default)
    yield "defaults", getattr(kind, "__struct_defaults__", None) or getattr(kind, "_field_defaults", None)


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """What the class's author wrote, without what dataclasses, Pydantic and the like have added."""
    is_enum = issubclass(kind, enum.Enum)
    for name, member in list(vars(kind).items()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, property):
            yield name, member.fget
        elif isinstance(member, functools.cached_property):
            yield name, member.func
        elif isinstance(member, types.FunctionType) and not name.startswith("__annotate"):
            written = inspect.unwrap(member)
            source = getattr(getattr(written, "__code__", None), "co_qualname", "")
            if not name.startswith("__") or source.startswith(f"{kind.__qualname__}."):
                yield name, member
        elif not (
            name.startswith(("__", "_abc_"))
            or (is_enum and name.startswith("_"))
            or (inspect.isdatadescriptor(member) and not isinstance(member, enum.Enum))
        ):
            yield name, member
