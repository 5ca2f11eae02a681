"""Turns a missing heavy dependency into a message that names the extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from rehit.core.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional feature: `with needs_extra("redis", "A Redis store"): import redis`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{feature} needs the '{extra}' extra ({error.name} is not installed). "
            f"In a clone of rehit, run: pip install '.[{extra}]'"
        ) from error
