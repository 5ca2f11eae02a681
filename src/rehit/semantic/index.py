"""Nearest neighbours by cosine.

A small index is searched exactly. A large one first compares the vectors' signs, 64 to an instruction,
and scores only the closest few exactly. Unlike a graph, that takes no time to build when a gateway starts
and forgets a vector the moment it is purged.
"""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from rehit.semantic.vectors import Vectors

EXACT_UP_TO = 4096
_SHORTLIST = 192
_SAMPLE_STEP = 16
_SIGN_BITS = 384

Item = TypeVar("Item", bound=Hashable)


class Index(Generic[Item]):
    """Not safe across threads: its owner holds a lock."""

    def __init__(self, dimensions: int) -> None:
        self._vectors = np.empty((1, dimensions), dtype=np.float32)
        self._items: list[Item] = []
        self._rows: dict[Item, int] = {}
        self._signs: _Signs | None = None

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Item, vector: Vectors) -> None:
        row = self._rows.setdefault(item, len(self._items))
        if row == len(self._items):
            if row == len(self._vectors):
                self._grow()
            self._items.append(item)
        self._vectors[row] = vector
        if self._signs is not None:
            self._signs.words[:, row] = self._signs.of(vector)

    def remove(self, item: Item) -> None:
        row, moved = self._rows.pop(item), self._items.pop()
        last = len(self._items)
        if row != last:
            self._items[row], self._rows[moved] = moved, row
            self._vectors[row] = self._vectors[last]
            if self._signs is not None:
                self._signs.words[:, row] = self._signs.words[:, last]
        self._vectors[last] = 0

    def vector(self, item: Item) -> Vectors:
        return self._vectors[self._rows[item]]  # type: ignore[no-any-return]

    def nearest(self, vector: Vectors, count: int) -> tuple[list[Item], Vectors, Vectors]:
        """Up to `count` items, nearest first, with their cosines and their vectors."""
        size = len(self._items)
        rows = self._signs.closest(vector, size) if self._signs and size > EXACT_UP_TO else None
        vectors = self._vectors[:size] if rows is None else self._vectors.take(rows, axis=0)
        cosines = vectors @ vector
        best = np.argpartition(cosines, -count)[-count:] if len(cosines) > count else np.arange(len(cosines))
        best = best[np.argsort(-cosines[best], kind="stable")]
        items = [self._items[row] for row in (best if rows is None else rows[best]).tolist()]
        return items, cosines[best], vectors[best]

    def _grow(self) -> None:
        held = self._vectors
        self._vectors = np.empty((2 * len(held), held.shape[1]), dtype=np.float32)
        self._vectors[: len(held)] = held
        if len(held) >= EXACT_UP_TO:
            self._signs = _Signs(held, len(self._vectors))


class _Signs:
    def __init__(self, vectors: Vectors, capacity: int) -> None:
        dimensions = vectors.shape[1]
        self._planes = None
        if dimensions != _SIGN_BITS:
            self._planes = np.random.default_rng(0).standard_normal(
                (dimensions, _SIGN_BITS), dtype=np.float32
            )
        self._centre = vectors.mean(axis=0)  # some models put every vector in one narrow cone
        self.words = np.empty((_SIGN_BITS // 64, capacity), dtype=np.uint64)
        self.words[:, : len(vectors)] = self.of(vectors).T

    def of(self, vectors: Vectors) -> NDArray[np.uint64]:
        if self._planes is None:
            return np.packbits(vectors > self._centre, axis=-1).view(np.uint64)
        return np.packbits((vectors - self._centre) @ self._planes > 0, axis=-1).view(np.uint64)

    def closest(self, vector: Vectors, size: int) -> NDArray[Any]:
        """The rows that differ in the fewest signs. Half of the signs pick who is worth the other half."""
        asked, half = self.of(vector), len(self.words) // 2
        differing = np.bitwise_count(self.words[0, :size] ^ asked[0])
        for word in range(1, half):
            differing += np.bitwise_count(self.words[word, :size] ^ asked[word])
        sample = differing[::_SAMPLE_STEP].astype(np.uint16)
        rank = 8 * _SHORTLIST // _SAMPLE_STEP
        rows = np.flatnonzero(differing <= np.uint8(np.partition(sample, rank)[rank]))
        rest = np.bitwise_count(self.words[half:].take(rows, axis=1) ^ asked[half:, None])
        totals = rest.sum(axis=0, dtype=np.uint16) + differing[rows]
        return rows[np.argpartition(totals, _SHORTLIST)[:_SHORTLIST]] if len(rows) > _SHORTLIST else rows
