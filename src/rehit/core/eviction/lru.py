"""Least recently used: the key that has been idle longest goes first."""

from collections import OrderedDict

from rehit.core.eviction.base import Key, ScoredPolicy


class Lru(ScoredPolicy[Key]):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._keys: OrderedDict[Key, None] = OrderedDict()

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        self._keys[key] = None
        self._keys.move_to_end(key)

    def touch(self, key: Key) -> None:
        if key in self._keys:
            self._keys.move_to_end(key)

    def remove(self, key: Key) -> None:
        self._keys.pop(key, None)

    def evict(self) -> Key:
        return self._keys.popitem(last=False)[0]

    def __len__(self) -> int:
        return len(self._keys)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        return 1 / idle
