"""Every name in public.txt is kept for good. Add to it with care, and never take from it."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from rehit.gateway.admin import Admin
from rehit.stores.factory import open_store
from tests.releases.public import MODULES, RETURNED, SINGLE_NAMES, commands, exports_of, members_of


def test_the_public_names_are_just_those_listed():
    lines = Path(__file__).with_name("public.txt").read_text().splitlines()
    listed = {name: members.split() for name, _, members in (line.partition(" =") for line in lines)}
    assert dict(public_names()) == listed


def public_names():
    for module in MODULES:
        yield module, sorted(import_module(module).__all__)
        for name, value in exports_of(module).items():
            yield from _python_names(name, value)
    for name in SINGLE_NAMES:
        yield from _python_names(name, resolve_name(name))
    for name, path in RETURNED.items():
        yield from (line for line in _python_names(name, resolve_name(path)) if line[0] != f"{name}()")
    for name, parser in commands():
        flags = {flag for action in parser._actions for flag in action.option_strings}
        yield name, sorted(flags - {"-h", "--help"})
    with open_store("memory") as store:
        routes = Admin(store, "", None, None, dict).app().routes
    yield "routes", sorted(route.path for route in routes)


def _python_names(name, value):
    if inspect.isfunction(value):
        yield f"{name}()", _parameters(value)
    elif inspect.isclass(value) and not issubclass(value, Exception):
        members = members_of(value)
        fields = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        yield name, sorted([*members, *(field for field in fields if not field.startswith("_"))])
        if value.__init__ is not object.__init__:
            yield f"{name}()", _parameters(value.__init__)
        for attribute, member in sorted(members.items()):
            yield from _python_names(f"{name}.{attribute}", member)


def _parameters(function):
    """In order, since callers may pass them by position."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.name != "self" and each.kind is not each.VAR_KEYWORD]
