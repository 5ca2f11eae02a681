"""One cache for every layer of an LLM service."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rehit.core.errors import ConfigError, InputError, MissingExtraError, RehitError, StoreError

if TYPE_CHECKING:
    from rehit import engine, kv, training
    from rehit.library.cache import Cache
    from rehit.library.notices import CacheWarning

__version__ = "0.2.0"
__all__ = [
    "Cache",
    "CacheWarning",
    "ConfigError",
    "InputError",
    "MissingExtraError",
    "RehitError",
    "StoreError",
    "engine",
    "kv",
    "training",
]

# A program and its child processes are one run of samples, so the run's name is made here and inherited.
os.environ.setdefault("REHIT_RUN_ID", os.urandom(12).hex())

# Loaded on first use, so that `import rehit` costs next to nothing.
_CLASSES = {"Cache": "rehit.library.cache", "CacheWarning": "rehit.library.notices"}


def __getattr__(name: str) -> Any:
    if name in _CLASSES:
        return getattr(import_module(_CLASSES[name]), name)
    if name in __all__:
        return import_module(f"rehit.{name}")
    raise AttributeError(f"module 'rehit' has no attribute {name!r}")
