"""Replaces a model's method for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, method: Any) -> Iterator[None]:
    own = vars(owner).get(name)  # accelerate's hooks set a method on the instance too
    setattr(owner, name, method)
    try:
        yield
    finally:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)
