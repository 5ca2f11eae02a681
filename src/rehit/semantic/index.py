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
_LONG_LIST = 1500
_SHORT_LIST = 80
_SAMPLE_STEP = 32
_SIGN_BITS = 384
_ONES = np.ones(_SIGN_BITS // 64, dtype=np.float32)

Item = TypeVar("Item", bound=Hashable)


class Index(Generic[Item]):
    """Finds the items whose vectors are nearest to a query. Not thread-safe: the owner holds a lock."""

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
            self._signs.put(row, vector)

    def remove(self, item: Item) -> None:
        row, moved = self._rows.pop(item), self._items.pop()
        last = len(self._items)
        if row != last:
            self._items[row], self._rows[moved] = moved, row
            self._vectors[row] = self._vectors[last]
            if self._signs is not None:
                self._signs.put(row, self._vectors[row])
        self._vectors[last] = 0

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
    """Shortlists rows by Hamming distance: first on a third of the sign bits, then on all of them."""

    def __init__(self, vectors: Vectors, capacity: int) -> None:
        rng, shape = np.random.default_rng(0), (vectors.shape[1], _SIGN_BITS)
        self._planes = None if shape[0] == _SIGN_BITS else rng.standard_normal(shape, dtype=np.float32)
        self._centre = vectors.mean(axis=0)  # some models put every vector in one narrow cone
        self._scanned = np.empty((2, capacity), dtype=np.uint64)
        self._words = np.empty((capacity, _SIGN_BITS // 64), dtype=np.uint64)
        self.put(slice(len(vectors)), vectors)

    def put(self, rows: int | slice, vectors: Vectors) -> None:
        self._words[rows] = self._of(vectors)
        self._scanned[:, rows] = self._words[rows, :2].T

    def closest(self, vector: Vectors, size: int) -> NDArray[Any]:
        asked = self._of(vector)
        differing = np.bitwise_count(self._scanned[0, :size] ^ asked[0])
        differing += np.bitwise_count(self._scanned[1, :size] ^ asked[1])
        below = np.bincount(differing[::_SAMPLE_STEP]).cumsum().searchsorted(_LONG_LIST / _SAMPLE_STEP)
        rows = np.flatnonzero(differing <= int(below))
        if len(rows) <= _SHORT_LIST:
            return rows
        totals = np.bitwise_count(self._words.take(rows, axis=0) ^ asked).astype(np.float32) @ _ONES
        return rows[np.argpartition(totals, _SHORT_LIST)[:_SHORT_LIST]]

    def _of(self, vectors: Vectors) -> NDArray[np.uint64]:
        if self._planes is None:
            return np.packbits(vectors > self._centre, axis=-1).view(np.uint64)
        return np.packbits((vectors - self._centre) @ self._planes > 0, axis=-1).view(np.uint64)
