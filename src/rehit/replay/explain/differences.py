"""The places where two JSON values differ."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from rehit.protocols.json_text import dumps

_CONTEXT_CHARS, _SHOWN_CHARS = 30, 90


class _Absent:
    pass


ABSENT = _Absent()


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
            None if value is ABSENT else value if are_texts else dumps(value).decode() for value in values
        )
        start = max(common_length(one, other) - _CONTEXT_CHARS, 0) if one and other else 0
        return _excerpt(one, start), _excerpt(other, start)


def differences(one: Any, other: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    if isinstance(one, dict) and isinstance(other, dict):
        for name in {**one, **other}:
            yield from differences(one.get(name, ABSENT), other.get(name, ABSENT), (*path, name))
        shared, other_shared = (
            [name for name in one if name in other],
            [name for name in other if name in one],
        )
        if shared != other_shared:
            yield Difference(path, shared, other_shared, is_order=True)
    elif isinstance(one, list) and isinstance(other, list):
        items, other_items = list(map(dumps, one)), list(map(dumps, other))
        if items != other_items and sorted(items) == sorted(other_items):
            yield Difference(path, one, other, is_order=True)
        elif items != other_items:
            for at, pair in enumerate(zip_longest(one, other, fillvalue=ABSENT)):
                yield from differences(*pair, (*path, at))
    elif type(one) is not type(other) or one != other:
        yield Difference(path, one, other)


def common_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low


def _excerpt(text: str | None, start: int) -> str | None:
    if text is None:
        return None
    piece = text[start : start + _SHOWN_CHARS].encode(errors="replace").decode()
    return "…" * bool(start) + piece + "…" * (len(text) > start + _SHOWN_CHARS)
