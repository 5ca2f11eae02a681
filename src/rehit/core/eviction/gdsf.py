"""Greedy-Dual-Size-Frequency (Cherkasova, 1998): keep what saves the most money for its size.

A use sets a key's priority to clock + uses × cost ÷ size. The lowest goes, and the clock rises to its
priority, so that a key that is no longer used falls behind however costly it was.
"""

import heapq
from dataclasses import dataclass

from rehit.core.eviction.base import CostScale, Key, ScoredPolicy


@dataclass(slots=True)
class _KeyState:
    density: float  # cost ÷ size
    uses: int
    clock: float  # at the last use
    used_at: int
    queued_at: int  # tells this key's current heap item from its outdated ones


class Gdsf(ScoredPolicy[Key]):
    """Evicts the key with the lowest priority, using a heap.

    A hit does not update the heap. A key that reaches the top with an outdated priority is queued again.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._states: dict[Key, _KeyState] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._costs = CostScale()
        self._clock = 0.0
        self._now = 0

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        density = self._costs.fill(cost) / (size or 1)
        known = self._states.get(key)
        if known and known.density == density:
            self.touch(key)
            return
        self._now += 1
        state = _KeyState(density, known.uses + 1 if known else 1, self._clock, self._now, self._now)
        self._states[key] = state
        self._queue(key, state)
        if len(self._heap) > 2 * len(self._states) + 64:
            self._heap = [place for place in self._heap if self._is_valid(place)]
            heapq.heapify(self._heap)

    def touch(self, key: Key) -> None:
        if state := self._states.get(key):
            state.used_at = self._now = self._now + 1
            state.uses += 1
            state.clock = self._clock

    def remove(self, key: Key) -> None:
        self._states.pop(key, None)

    def evict(self) -> Key:
        while True:
            priority, queued_at, key = place = heapq.heappop(self._heap)
            if not self._is_valid(place):
                continue
            state = self._states[key]
            if state.used_at == queued_at:
                self._clock = priority
                del self._states[key]
                return key
            self._queue(key, state)

    def __len__(self) -> int:
        return len(self._states)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        # While the clock rises steadily, how long an idle key stays is proportional to uses × cost ÷ size.
        return (hits + 1) * density / idle

    def _queue(self, key: Key, state: _KeyState) -> None:
        state.queued_at = state.used_at
        heapq.heappush(self._heap, (state.clock + state.uses * state.density, state.used_at, key))

    def _is_valid(self, place: tuple[float, int, Key]) -> bool:
        state = self._states.get(place[2])
        return state is not None and state.queued_at == place[1]
