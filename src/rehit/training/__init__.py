"""Caches for training: tokenise, encode and retrieve each example once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rehit.core.extras import needs_extra

if TYPE_CHECKING:
    from rehit.training.dataset.build import build_dataset as build_dataset
    from rehit.training.dataset.tokens import TokenDataset as TokenDataset
    from rehit.training.features import FrozenFeatures as FrozenFeatures
    from rehit.training.grad_cache import grad_cache_backward as grad_cache_backward
    from rehit.training.lower_layers import cache_lower_layers as cache_lower_layers
    from rehit.training.retrieval import RetrievalCache as RetrievalCache

_HOMES = {  # the module, and the extra that it needs
    "FrozenFeatures": ("features", "torch"),
    "RetrievalCache": ("retrieval", "torch"),
    "TokenDataset": ("dataset.tokens", "torch"),
    "build_dataset": ("dataset.build", "training"),
    "cache_lower_layers": ("lower_layers", "torch"),
    "grad_cache_backward": ("grad_cache", "torch"),
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _HOMES[name]
    with needs_extra(extra, f"rehit.training.{name}"):
        return getattr(import_module(f"{__name__}.{module}"), name)
