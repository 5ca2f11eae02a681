"""Finds a function that the configuration names."""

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
