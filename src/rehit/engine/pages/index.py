"""Finds reusable pages, by key or by the longest run of matching tokens after a prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from rehit.engine.pages.pool import Page


class PrefixNode(NamedTuple):
    """A node of one tenant's prefix tree. Its children are the pages that continue that prefix."""

    tenant: str
    namespace: str
    parent_key: str


class PrefixIndex:
    def __init__(self) -> None:
        self.pages: dict[str, Page] = {}
        self._places: dict[str, tuple[PrefixNode, tuple[int, ...]]] = {}
        self._branches: dict[PrefixNode, list[tuple[tuple[int, ...], str]]] = {}  # sorted by tokens

    def add(self, key: str, page: Page, node: PrefixNode, token_ids: tuple[int, ...]) -> None:
        self.pages[key] = page
        self._places[key] = (node, token_ids)
        insort(self._branches.setdefault(node, []), (token_ids, key))

    def remove(self, key: str) -> Page:
        node, token_ids = self._places.pop(key)
        branches = self._branches[node]
        del branches[bisect_left(branches, (token_ids, key))]
        if not branches:
            del self._branches[node]
        return self.pages.pop(key)

    def num_tokens(self, key: str) -> int:
        return len(self._places[key][1])

    def closest(self, node: PrefixNode, token_ids: tuple[int, ...]) -> tuple[int, str]:
        """The node's child that shares the most leading tokens: the shared length and its key."""
        branches = self._branches.get(node, [])
        at = bisect_left(branches, (token_ids, ""))
        neighbours = branches[max(at - 1, 0) : at + 1]  # the best match is a neighbour in sorted order
        return max(((common_length(token_ids, theirs), key) for theirs, key in neighbours), default=(0, ""))


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
