"""Checks of the arguments that the library and the training caches have in common."""

import inspect
import operator
from collections.abc import Iterable
from typing import Any

from rehit.core.entry import INTERNAL_TAG
from rehit.core.errors import ConfigError
from rehit.pipeline.request.controls import MAX_LABEL_CHARS, MAX_TAGS


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def checked_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int of at least `least`. NumPy and torch integers are accepted."""
    try:
        if (count := operator.index(value)) >= least:
            return count
    except TypeError:
        pass
    raise ConfigError(f"{name} must be a whole number from {least}, not {value!r}")


def checked_namespace(namespace: str) -> str:
    if not isinstance(namespace, str) or len(namespace) > MAX_LABEL_CHARS or not namespace.isprintable():
        raise ConfigError(f"a namespace is a line of {MAX_LABEL_CHARS} characters at most, not {namespace!r}")
    return namespace.strip()


def checked_tags(tags: Iterable[str]) -> tuple[str, ...]:
    """Validate tags by the rules of the Rehit-Tags header, so that purges work alike in every layer."""
    listed = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    for tag in listed:
        if not isinstance(tag, str) or not 0 < len(tag.strip()) <= MAX_LABEL_CHARS or "," in tag:
            raise ConfigError(
                f"a tag is text of 1 to {MAX_LABEL_CHARS} characters with no comma, not {tag!r}"
            )
        if not tag.isprintable():
            raise ConfigError(f"a tag holds no line break or control character, unlike {tag!r}")
        if tag.strip().startswith(INTERNAL_TAG):
            raise ConfigError(f"tags that start with {INTERNAL_TAG!r} are reserved")
    if len(listed) > MAX_TAGS:
        raise ConfigError(f"an entry may have {MAX_TAGS} tags at most")
    return tuple(dict.fromkeys(tag.strip() for tag in listed))
