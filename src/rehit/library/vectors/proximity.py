"""Proximity (Bergman et al., arXiv 2503.05530): finds an earlier query near enough to share its documents.

The flat form scans every query. The LSH form scans one small bucket, named by the signs of the query's
products with random hyperplanes. Both evict the least recently used.

Beyond the paper, a long scan first compares only the leading dimensions (the head). Two vectors are at
least as far apart as their heads, so this filter drops most rows and never drops a match.
"""

import functools
import math
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

LSH_PLANES = 8
LSH_BUCKET_SIZE = 20

_LONG_SCAN = 256


class _Bucket:
    def __init__(self, name: tuple[object, ...], dimensions: int, min_similarity: float) -> None:
        self.name = name
        self._min_similarity = min_similarity
        self._head = math.ceil(dimensions * min(1, 4 * (1 - min_similarity)))
        self.keys: list[str] = []
        self.rows: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._units = np.empty((4, dimensions), np.float32)
        self._half_squares = np.empty(4, np.float32)  # of the heads

    def nearest(self, unit: Vector) -> str | None:
        units, rows = self._units[: len(self.keys)], None
        if len(units) > _LONG_SCAN and self._head < len(unit) / 2:
            head = unit[: self._head]
            half_distances = self._half_squares[: len(units)] - units[:, : self._head] @ head
            (rows,) = (half_distances <= 1.0001 - self._min_similarity - head @ head / 2).nonzero()
            if not len(rows):
                return None
            units = units[rows]
        similarities = units @ unit
        best = similarities.argmax()
        if similarities[best] < self._min_similarity:
            return None
        return self.keys[best if rows is None else int(rows[best])]

    def add(self, key: str, unit: Vector) -> None:
        row = self.rows[key] = len(self.keys)
        if row == len(self._units):
            self._units = np.concatenate([self._units, self._units])
            self._half_squares = np.concatenate([self._half_squares, self._half_squares])
        head = unit[: self._head]
        self._units[row], self._half_squares[row] = unit, head @ head / 2
        self.keys.append(key)

    def remove(self, key: str) -> None:
        row, last = self.rows.pop(key), self.keys.pop()
        if last != key:
            self.keys[row], self.rows[last] = last, row
            for array in (self._units, self._half_squares):
                array[row] = array[len(self.keys)]


class Proximity:
    """A nearest-neighbour index of unit vectors, searched within one `group`. Not thread-safe."""

    def __init__(self, capacity: int, min_similarity: float, *, lsh: bool) -> None:
        self._min_similarity = min_similarity
        self._capacity = capacity
        self._lsh = lsh
        self._bucket_size = max(LSH_BUCKET_SIZE, capacity >> LSH_PLANES) if lsh else capacity
        self._buckets: dict[tuple[object, ...], _Bucket] = {}
        self.bucket_of: OrderedDict[str, _Bucket] = OrderedDict()  # least recently used first

    def nearest(self, group: bytes, unit: Vector) -> str | None:
        bucket = self._buckets.get(self._bucket_name(group, unit))
        return None if bucket is None else bucket.nearest(unit)

    def touch(self, key: str) -> bool:
        if (bucket := self.bucket_of.get(key)) is not None:
            self.bucket_of.move_to_end(key)
            bucket.rows.move_to_end(key)
        return bucket is not None

    def add(self, key: str, group: bytes, unit: Vector) -> None:
        if self.touch(key):
            return
        name = self._bucket_name(group, unit)
        if (bucket := self._buckets.get(name)) is None:
            bucket = self._buckets[name] = _Bucket(name, len(unit), self._min_similarity)
        bucket.add(key, unit)
        self.bucket_of[key] = bucket
        if len(bucket.keys) > self._bucket_size:
            self.remove(next(iter(bucket.rows)))
        if len(self.bucket_of) > self._capacity:
            self.remove(next(iter(self.bucket_of)))

    def remove(self, key: str) -> None:
        if (bucket := self.bucket_of.pop(key, None)) is not None:
            bucket.remove(key)
            if not bucket.keys:
                del self._buckets[bucket.name]

    def clear(self) -> None:
        self._buckets.clear()
        self.bucket_of.clear()

    def _bucket_name(self, group: bytes, unit: Vector) -> tuple[object, ...]:
        return group, len(unit), self._lsh and (_planes(len(unit)) @ unit > 0).tobytes()


@functools.cache
def _planes(dimensions: int) -> Vector:
    return np.random.default_rng(0).standard_normal((LSH_PLANES, dimensions), np.float32)
