"""Finds a function or a plug-in that the configuration names."""

import importlib
import runpy
from collections.abc import Callable
from typing import Any

from rehit.core.errors import ConfigError


def load_function(reference: str, setting: str) -> Callable[..., Any]:
    """The function behind `package.module:name` or `path/file.py:name`. Never pass it a stored name."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ConfigError(f"{setting} must be module:function or file.py:function, not {reference!r}")
    try:
        names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    except Exception as error:
        raise ConfigError(f"{setting}: cannot load {source}: {error}") from error
    function: Callable[..., Any] | None = names.get(name)
    if not callable(function):
        raise ConfigError(f"{setting}: {source} has no function {name}")
    return function


def entry_point_names(group: str) -> list[str]:
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    return sorted(entry_points(group=group).names)


def load_entry_point(group: str, name: str, description: str) -> Any:
    """What an installed package registers under the name, or None."""
    from importlib.metadata import entry_points

    try:
        return next((point.load() for point in entry_points(group=group, name=name)), None)
    except Exception as error:
        raise ConfigError(f"{description} could not be loaded: {error}") from error
