"""Policies by name. A package adds one with an entry point in the group `rehit.eviction`."""

from importlib import import_module
from typing import Any

from rehit.core.errors import ConfigError
from rehit.core.eviction.base import Policy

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
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    added = {point.name for point in entry_points(group=ENTRY_POINTS)}
    return [*_BUILT_IN, *sorted(added - _BUILT_IN.keys())]


def policy_class(name: str) -> type[Policy[Any]]:
    """Raises ConfigError for a name that is unknown."""
    if name in _BUILT_IN:
        found = getattr(import_module(f"rehit.core.eviction.{name}"), _BUILT_IN[name])
    else:
        found = _added(name)
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise ConfigError(
            f"the eviction policy {name!r} must be a subclass of rehit.core.eviction.base.Policy"
        )
    return found


def make_policy(name: str, capacity: int) -> Policy[Any]:
    """`capacity` is in the unit of the sizes that will be added: bytes, or pages."""
    return policy_class(name)(capacity)


def _added(name: str) -> object:
    from importlib.metadata import entry_points

    for point in entry_points(group=ENTRY_POINTS, name=name):
        try:
            return point.load()
        except Exception as error:
            raise ConfigError(f"the eviction policy {name!r} could not be loaded: {error}") from error
    raise ConfigError(f"eviction must be one of {', '.join(policy_names())}, not {name!r}")
