"""Least frequently used: the key with the fewest hits goes first, and among those the longest idle.

Plain LFU never lets go of what was once popular. Here counts stop at 15 and, as in TinyLFU
(arXiv 1512.00727), are halved once the cache has taken in ten times as many keys as it holds.
"""

from collections import OrderedDict

from rehit.core.eviction.base import Key, ScoredPolicy

_MAX_HITS = 15
_TURNOVERS_TO_HALVE = 10


class Lfu(ScoredPolicy[Key]):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._hits: dict[Key, int] = {}
        self._queues: list[OrderedDict[Key, None]] = [OrderedDict() for _ in range(_MAX_HITS + 1)]
        self._num_added = 0

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        if key in self._hits:
            self.touch(key)
            return
        self._hits[key] = 0
        self._queues[0][key] = None
        self._num_added += 1
        if self._num_added > _TURNOVERS_TO_HALVE * len(self._hits):
            self._halve()

    def touch(self, key: Key) -> None:
        hits = self._hits.get(key)
        if hits == _MAX_HITS:
            self._queues[hits].move_to_end(key)
        elif hits is not None:
            del self._queues[hits][key]
            self._queues[hits + 1][key] = None
            self._hits[key] = hits + 1

    def remove(self, key: Key) -> None:
        if key in self._hits:
            del self._queues[self._hits.pop(key)][key]

    def evict(self) -> Key:
        key, _ = next(filter(None, self._queues)).popitem(last=False)
        del self._hits[key]
        return key

    def __len__(self) -> int:
        return len(self._hits)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        # Hits dominate the score. A long idle time lowers it, in place of the halving.
        return (min(hits, _MAX_HITS) + 1) ** 4 / idle

    def _halve(self) -> None:
        self._num_added = 0
        for hits in range(1, _MAX_HITS + 1):
            queue = self._queues[hits]
            self._queues[hits // 2].update(queue)
            self._hits.update(dict.fromkeys(queue, hits // 2))
            queue.clear()
