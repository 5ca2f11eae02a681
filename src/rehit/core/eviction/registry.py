"""Policies by name. A package adds one with an entry point in the group `rehit.eviction`."""

from importlib import import_module
from typing import Any

from rehit.core.errors import ConfigError
from rehit.core.eviction.base import Policy
from rehit.core.loading import entry_point_names, load_entry_point

ENTRY_POINTS = "rehit.eviction"

_BUILT_IN = {
    "lru": "Lru",
    "lfu": "Lfu",
    "s3fifo": "S3Fifo",
    "gdsf": "Gdsf",
    "learned": "Learned",
    "auto": "Auto",
}


def policy_names() -> list[str]:
    """Every name that `--eviction` takes."""
    return list(dict.fromkeys([*_BUILT_IN, *entry_point_names(ENTRY_POINTS)]))


def policy_class(name: str) -> type[Policy[Any]]:
    """Raises ConfigError for a name that is unknown."""
    if name in _BUILT_IN:
        found = getattr(import_module(f"rehit.core.eviction.{name}"), _BUILT_IN[name])
    else:
        found = load_entry_point(ENTRY_POINTS, name, f"the eviction policy {name!r}")
    if found is None:
        raise ConfigError(f"eviction must be one of {', '.join(policy_names())}, not {name!r}")
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise ConfigError(
            f"the eviction policy {name!r} must be a subclass of rehit.core.eviction.base.Policy"
        )
    return found


def make_policy(name: str, capacity: int) -> Policy[Any]:
    """`capacity` is in the unit of the sizes that will be added: bytes, or pages."""
    return policy_class(name)(capacity)
