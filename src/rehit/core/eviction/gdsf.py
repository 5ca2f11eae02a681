"""Greedy-Dual-Size-Frequency (Cherkasova, 1998): keep what saves the most money for its size.

A use sets a key's priority to clock + uses × cost ÷ size. The lowest goes, and the clock rises to its
priority, so that a key that is no longer used falls behind however dear it was.
"""

import heapq
from dataclasses import dataclass

from rehit.core.eviction.base import CostScale, Key, ScoredPolicy


@dataclass(slots=True)
class _Standing:
    density: float  # cost ÷ size
    uses: int
    clock: float  # at the last use
    used_at: int
    queued_at: int  # names this key's one valid place in the heap


class Gdsf(ScoredPolicy[Key]):
    """A hit leaves the heap alone; a key that comes up with an outdated priority is queued again."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._standings: dict[Key, _Standing] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._costs = CostScale()
        self._clock = 0.0
        self._now = 0

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        density = self._costs.fill(cost) / (size or 1)
        known = self._standings.get(key)
        if known and known.density == density:
            self.touch(key)
            return
        self._now += 1
        standing = _Standing(density, known.uses + 1 if known else 1, self._clock, self._now, self._now)
        self._standings[key] = standing
        self._queue(key, standing)
        if len(self._heap) > 2 * len(self._standings) + 64:
            self._heap = [place for place in self._heap if self._is_valid(place)]
            heapq.heapify(self._heap)

    def touch(self, key: Key) -> None:
        if standing := self._standings.get(key):
            standing.used_at = self._now = self._now + 1
            standing.uses += 1
            standing.clock = self._clock

    def remove(self, key: Key) -> None:
        self._standings.pop(key, None)

    def evict(self) -> Key:
        while True:
            priority, queued_at, key = place = heapq.heappop(self._heap)
            if not self._is_valid(place):
                continue
            standing = self._standings[key]
            if standing.used_at == queued_at:
                self._clock = priority
                del self._standings[key]
                return key
            self._queue(key, standing)

    def __len__(self) -> int:
        return len(self._standings)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        # While the clock rises steadily, a key's idle life is in proportion to uses × cost ÷ size.
        return (hits + 1) * density / idle

    def _queue(self, key: Key, standing: _Standing) -> None:
        standing.queued_at = standing.used_at
        heapq.heappush(self._heap, (standing.clock + standing.uses * standing.density, standing.used_at, key))

    def _is_valid(self, place: tuple[float, int, Key]) -> bool:
        standing = self._standings.get(place[2])
        return standing is not None and standing.queued_at == place[1]
