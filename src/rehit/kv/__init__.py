"""KV caches for transformers models: compression methods, their fitting and their evaluation."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rehit.kv.block import compress

__all__ = ["compress"]


def __getattr__(name: str) -> Any:
    if name == "compress":  # imported late, because it needs torch
        from rehit.kv.block import compress

        return compress
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
