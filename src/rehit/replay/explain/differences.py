"""The places where two JSON values differ."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from rehit.protocols.json_text import dumps

_CONTEXT_CHARS, _SHOWN_CHARS = 30, 90
_ABSENT = object()


class Difference(NamedTuple):
    path: tuple[str | int, ...]
    one: Any
    other: Any
    is_order: bool = False  # the same things, in another order

    @property
    def field(self) -> str:
        return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).lstrip(".")

    def excerpts(self) -> tuple[str | None, str | None]:
        """Returns each value from just before the first difference. None stands for an absent field."""
        values = self.one, self.other
        are_texts = all(isinstance(value, str) for value in values)
        one, other = (
            None if value is _ABSENT else value if are_texts else dumps(value).decode() for value in values
        )
        start = max(common_length(one, other) - _CONTEXT_CHARS, 0) if one and other else 0
        return _excerpt(one, start), _excerpt(other, start)


def differences(one: Any, other: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    if isinstance(one, dict) and isinstance(other, dict):
        for name in {**one, **other}:
            yield from differences(one.get(name, _ABSENT), other.get(name, _ABSENT), (*path, name))
        shared = [name for name in one if name in other]
        other_shared = [name for name in other if name in one]
        if shared != other_shared:
            yield Difference(path, shared, other_shared, is_order=True)
    elif isinstance(one, list) and isinstance(other, list):
        items, other_items = list(map(dumps, one)), list(map(dumps, other))
        if items != other_items and sorted(items) == sorted(other_items):
            yield Difference(path, one, other, is_order=True)
        elif items != other_items:
            for at, pair in enumerate(zip_longest(one, other, fillvalue=_ABSENT)):
                yield from differences(*pair, (*path, at))
    elif type(one) is not type(other) or one != other:
        yield Difference(path, one, other)


def common_length(one: str, other: str) -> int:
    return bisect_left(range(len(one)), True, key=lambda at: not other.startswith(one[: at + 1]))


def _excerpt(text: str | None, start: int) -> str | None:
    if text is None:
        return None
    piece = text[start : start + _SHOWN_CHARS].encode(errors="replace").decode()
    return "…" * bool(start) + piece + "…" * (len(text) > start + _SHOWN_CHARS)
