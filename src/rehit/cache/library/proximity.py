"""Proximity (Bergman et al., arXiv 2503.05530): finds an earlier query near enough to share its documents.

The flat form scans every query. The LSH form scans one small bucket, named by the signs of the query's
products with random hyperplanes. Both evict the least recently used.
"""

import functools
from collections import OrderedDict

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]

LSH_PLANES = 8
LSH_BUCKET_SIZE = 20


class _Bucket:
    def __init__(self, name: tuple[object, ...], dimensions: int) -> None:
        self.name = name
        self.keys: list[str] = []
        self.rows: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self.matrix = np.empty((4, dimensions), np.float32)

    def add(self, key: str, unit: Vector) -> None:
        row = self.rows[key] = len(self.keys)
        if row == len(self.matrix):
            self.matrix = np.concatenate([self.matrix, np.empty_like(self.matrix)])
        self.matrix[row] = unit
        self.keys.append(key)

    def remove(self, key: str) -> None:
        row, last = self.rows.pop(key), self.keys.pop()
        if last != key:
            self.matrix[row], self.keys[row], self.rows[last] = self.matrix[len(self.keys)], last, row


class Proximity:
    """Unit vectors by key. Only those of one `group` are compared. Not thread-safe."""

    def __init__(self, capacity: int, *, lsh: bool) -> None:
        self._capacity = capacity
        self._lsh = lsh
        self._bucket_size = max(LSH_BUCKET_SIZE, capacity >> LSH_PLANES) if lsh else capacity
        self._buckets: dict[tuple[object, ...], _Bucket] = {}
        self.homes: OrderedDict[str, _Bucket] = OrderedDict()  # least recently used first

    def nearest(self, group: bytes, unit: Vector, min_similarity: float) -> str | None:
        bucket = self._buckets.get(self._bucket_name(group, unit))
        if bucket is None:
            return None
        similarities = bucket.matrix[: len(bucket.keys)] @ unit
        row = similarities.argmax()
        return bucket.keys[row] if similarities[row] >= min_similarity else None

    def touch(self, key: str) -> bool:
        if (bucket := self.homes.get(key)) is not None:
            self.homes.move_to_end(key)
            bucket.rows.move_to_end(key)
        return bucket is not None

    def add(self, key: str, group: bytes, unit: Vector) -> None:
        if self.touch(key):
            return
        name = self._bucket_name(group, unit)
        if (bucket := self._buckets.get(name)) is None:
            bucket = self._buckets[name] = _Bucket(name, len(unit))
        bucket.add(key, unit)
        self.homes[key] = bucket
        if len(bucket.keys) > self._bucket_size:
            self.remove(next(iter(bucket.rows)))
        if len(self.homes) > self._capacity:
            self.remove(next(iter(self.homes)))

    def remove(self, key: str) -> None:
        if (bucket := self.homes.pop(key, None)) is not None:
            bucket.remove(key)
            if not bucket.keys:
                del self._buckets[bucket.name]

    def clear(self) -> None:
        self._buckets.clear()
        self.homes.clear()

    def _bucket_name(self, group: bytes, unit: Vector) -> tuple[object, ...]:
        return group, len(unit), self._lsh and (_planes(len(unit)) @ unit > 0).tobytes()


@functools.cache
def _planes(dimensions: int) -> Vector:
    return np.random.default_rng(0).standard_normal((LSH_PLANES, dimensions), np.float32)
