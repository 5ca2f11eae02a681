"""Finds the pages that others may reuse: by key, or by the longest run of tokens after a given prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from rehit.engine.pages.pool import Page


class Fork(NamedTuple):
    """The point after a prefix, for one owner. Pages that start here are alternatives."""

    tenant: str
    namespace: str
    parent_key: str


class PrefixIndex:
    def __init__(self) -> None:
        self.pages: dict[str, Page] = {}
        self._places: dict[str, tuple[Fork, tuple[int, ...]]] = {}
        self._branches: dict[Fork, list[tuple[tuple[int, ...], str]]] = {}  # sorted by tokens

    def add(self, key: str, page: Page, fork: Fork, token_ids: tuple[int, ...]) -> None:
        self.pages[key] = page
        self._places[key] = (fork, token_ids)
        insort(self._branches.setdefault(fork, []), (token_ids, key))

    def remove(self, key: str) -> Page:
        fork, token_ids = self._places.pop(key)
        branches = self._branches[fork]
        del branches[bisect_left(branches, (token_ids, key))]
        if not branches:
            del self._branches[fork]
        return self.pages.pop(key)

    def num_tokens(self, key: str) -> int:
        return len(self._places[key][1])

    def closest(self, fork: Fork, token_ids: tuple[int, ...]) -> tuple[int, str]:
        """The most leading tokens that a page at the fork shares with these, and that page's key."""
        branches = self._branches.get(fork, [])
        at = bisect_left(branches, (token_ids, ""))
        neighbours = branches[max(at - 1, 0) : at + 1]  # in sorted order, nothing further away shares more
        return max(((common_length(token_ids, theirs), key) for theirs, key in neighbours), default=(0, ""))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
