"""KV caches for transformers models: prefixes that outlive the process, and compression."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rehit.kv.block import compress
    from rehit.kv.prefixes.block import reuse

__all__ = ["compress", "reuse"]

_HOMES = {"compress": "block", "reuse": "prefixes.block"}  # imported late, because they need torch


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
