"""The KV layer: pages, their reuse and their compression."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rehit.kv.block import compress

__all__ = ["compress"]


def __getattr__(name: str) -> Any:
    if name == "compress":  # it needs torch, which pages do not
        from rehit.kv.block import compress

        return compress
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
