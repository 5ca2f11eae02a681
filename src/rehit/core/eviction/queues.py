"""Keys arranged so that the one with the lowest score is quick to find, whichever score is asked for."""

import heapq
from collections import OrderedDict
from math import frexp
from typing import Generic

from rehit.core.eviction.base import Key, Score
from rehit.core.eviction.ghosts import MAX_COUNT

# Hits in steps that widen: 0, 1, 2, 3–4, 5–7, 8–15, 16–31 and so on.
LEVELS = [
    (0, 1, 2, 3, 3, 4, 4, 4)[hits] if hits < 8 else hits.bit_length() + 1 for hits in range(MAX_COUNT + 1)
]

# The time of last use, hits, cost ÷ size, kind, size, and the queue that it is in.
Held = tuple[float, int, float, int, int, OrderedDict[Key, None]]


class Queues(Generic[Key]):
    """Keeps similar keys (by hits, density and kind) in one LRU queue, so only queue heads are scored."""

    def __init__(self) -> None:
        self.held: dict[Key, Held[Key]] = {}
        self._queues: dict[tuple[int, int, int], OrderedDict[Key, None]] = {}
        self._heads: list[tuple[float, int, OrderedDict[Key, None]]] = []  # a heap, by the head's score
        self._evictions_to_rescore = 0

    def put(self, key: Key, now: float, hits: int, density: float, kind: int, size: int) -> None:
        if old := self.held.get(key):
            del old[5][key]
        name = LEVELS[hits], frexp(density)[1], kind
        queue = self._queues.get(name)
        if queue is None:
            queue = self._queues[name] = OrderedDict()
        queue[key] = None
        self.held[key] = now, hits, density, kind, size, queue

    def pop(self, key: Key) -> Held[Key] | None:
        if held := self.held.pop(key, None):
            del held[5][key]
        return held

    def evict(self, score: Score, now: float) -> tuple[Key, Held[Key]]:
        self._evictions_to_rescore -= 1
        heads = self._heads
        while True:
            if self._evictions_to_rescore < 0 or not heads:
                self._rescore(score, now)
            queued_score, number, queue = heads[0]
            if not queue:
                heapq.heappop(heads)
                continue
            key = next(iter(queue))
            used_at, hits, density, kind, _, _ = held = self.held[key]
            current = score(now - used_at + 1, hits, density, kind)
            if current > queued_score:  # the head is not the one that was scored
                heapq.heapreplace(heads, (current, number, queue))
                if heads[0][2] is not queue:
                    continue
            del queue[key], self.held[key]
            return key, held

    def _rescore(self, score: Score, now: float) -> None:
        """Score all queue heads again, because scores drift with time and empty queues refill."""
        self._heads.clear()
        for number, queue in enumerate(filter(None, self._queues.values())):
            used_at, hits, density, kind, _, _ = self.held[next(iter(queue))]
            self._heads.append((score(now - used_at + 1, hits, density, kind), number, queue))
        heapq.heapify(self._heads)
        self._evictions_to_rescore = min(len(self.held) >> 5, 64)
