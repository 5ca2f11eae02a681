"""The embedded engine: a language model behind a paged KV cache."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rehit.engine.api import Engine, Output

__all__ = ["Engine", "Output"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # they need NumPy, which reading the engine's options must not
        from rehit.engine import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
