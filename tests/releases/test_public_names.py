"""Every name in public.txt is kept for good. Add to it with care, and never take from it."""

import argparse
import dataclasses
import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from rehit.cli import main
from rehit.gateway.admin import Admin
from rehit.stores.factory import open_store

MODULES = (
    "rehit",
    "rehit.engine",
    "rehit.kv",
    "rehit.training",
    "rehit.integrations.langchain",
    "rehit.integrations.langgraph",
    "rehit.integrations.llamaindex",
)
# The docs import these from modules that are otherwise private.
SINGLE_NAMES = (
    "rehit.stores.base.Store",
    "rehit.core.eviction.base.Policy",
    "rehit.semantic.federated.server.serve",
    "rehit.semantic.federated.client.join",
    "rehit.semantic.pairs.read_pairs",
)


def test_the_public_names_are_just_those_listed():
    lines = Path(__file__).with_name("public.txt").read_text().splitlines()
    listed = {name: members.split() for name, _, members in (line.partition(" =") for line in lines)}
    assert dict(public_names()) == listed


def public_names():
    for name in MODULES:
        module = import_module(name)
        yield name, sorted(module.__all__)
        for exported in sorted(module.__all__):
            yield from _python_names(f"{name}.{exported}", getattr(module, exported))
    for name in SINGLE_NAMES:
        yield from _python_names(name, resolve_name(name))
    for name, (module_name, _) in main._COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        main.load_command(parser, module_name)
        yield from _flags(f"rehit {name}", parser)
    with open_store("memory") as store:
        routes = Admin(store, "", None, None, dict).app().routes
    yield "routes", sorted(route.path for route in routes)


def _python_names(name, value):
    if inspect.isfunction(value):
        yield f"{name}()", _parameters(value)
    elif inspect.isclass(value) and not issubclass(value, Exception):
        members = {
            attribute: member
            for kind in reversed(value.__mro__)
            if kind.__module__.startswith("rehit.")
            for attribute, member in vars(kind).items()
            if not attribute.startswith("_") and _is_ours(member)
        }
        fields = (
            [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        )
        yield name, sorted([*members, *fields])
        if value.__init__ is not object.__init__:
            yield f"{name}()", _parameters(value.__init__)
        for attribute, member in sorted(members.items()):
            yield from _python_names(f"{name}.{attribute}", member)


def _is_ours(member):
    """Pydantic adds functions of its own to a class."""
    function = member.fget if isinstance(member, property) else member
    return inspect.isfunction(function) and function.__module__.startswith("rehit.")


def _parameters(function):
    """In order, since callers may pass them by position."""
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.name != "self" and each.kind is not each.VAR_KEYWORD]


def _flags(name, parser):
    yield (
        name,
        sorted({flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}),
    )
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand, subparser in action.choices.items():
                yield from _flags(f"{name} {subcommand}", subparser)
