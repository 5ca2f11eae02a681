"""Finds the public Python names and commands, for the test of public.txt and for the manual's reference."""

import argparse
import inspect
from importlib import import_module
from pkgutil import resolve_name

from rehit.cli import main

MODULES = (
    "rehit",
    "rehit.engine",
    "rehit.kv",
    "rehit.training",
    "rehit.integrations.langchain",
    "rehit.integrations.langgraph",
    "rehit.integrations.llamaindex",
    "rehit.integrations.vllm",
)
# The docs import these from modules that are otherwise private.
SINGLE_NAMES = (
    "rehit.stores.base.Store",
    "rehit.core.eviction.base.Policy",
    "rehit.semantic.federated.server.serve",
    "rehit.semantic.federated.client.join",
    "rehit.semantic.pairs.read_pairs",
)
# Users never import these classes, but call the methods of the objects that public functions return.
RETURNED = {
    "memoized": "rehit.library.functions.memoize.Memoized",
    "embedder": "rehit.library.vectors.embedder.Embedder",
    "compression": "rehit.kv.block.Compression",
}
NEEDS_VLLM = "rehit.integrations.vllm.RehitConnector"


def exports_of(module):
    """The module's public objects by their full names, less the one that cannot be imported without vLLM."""
    names = (f"{module}.{name}" for name in sorted(import_module(module).__all__))
    return {name: resolve_name(name) for name in names if name != NEEDS_VLLM}


def members_of(kind):
    """The public methods and properties that rehit defines on a class or on its bases."""
    return {
        attribute: member
        for base in reversed(kind.__mro__)
        if base.__module__.startswith("rehit.")
        for attribute, member in vars(base).items()
        if not attribute.startswith("_") and _is_ours(member)
    }


def _is_ours(member):
    """Pydantic adds functions of its own to a class."""
    function = member.fget if isinstance(member, property) else member
    return inspect.isfunction(function) and function.__module__.startswith("rehit.")


def commands():
    """Yields the name and the parser of each command and subcommand."""
    for name, (module, summary) in main._COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False, description=f"{summary}.")
        main.load_command(parser, module)
        yield f"rehit {name}", parser
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                yield from ((f"rehit {name} {word}", each) for word, each in action.choices.items())
