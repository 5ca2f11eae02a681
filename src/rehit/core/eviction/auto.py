"""Follows whichever policy has lately saved the most on this cache's own traffic.

Each policy runs a miniature of the cache on the sample of keys that the learned policy watches (Waldspurger
et al., ATC 2017). The real keys are held once and ranked by the leader's score, so a change costs nothing.
"""

import math
from typing import Generic

from rehit.core.eviction.base import Key, Score
from rehit.core.eviction.gdsf import Gdsf
from rehit.core.eviction.ghosts import scatter
from rehit.core.eviction.learned import Learned
from rehit.core.eviction.lfu import Lfu
from rehit.core.eviction.lru import Lru
from rehit.core.eviction.queues import Queues
from rehit.core.eviction.s3fifo import S3Fifo

_ROUND = 100  # uses of watched keys between two comparisons
_FADE = 0.5 ** (1 / 100)  # past savings count half after a hundred rounds
_MARGIN = 0.01


class _Trial(Generic[Key]):
    def __init__(self, score: Score) -> None:
        self.score = score
        self.queues: Queues[Key] = Queues()
        self.size = 0
        self.saved = 0.0
        self.hits = 0.0


class Auto(Learned[Key]):
    """Simulates every policy on a sample of keys, and evicts by the one that saves the most."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._trials: dict[str, _Trial[Key]] = {
            "learned": _Trial(super().score),
            "lru": _Trial(Lru(0).score),
            "gdsf": _Trial(Gdsf(0).score),
            "s3fifo": _Trial(S3Fifo(0).score),
            "lfu": _Trial(Lfu(0).score),
        }
        self.leader = "learned"
        self._score = self._trials[self.leader].score
        self._in_round = 0

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        return self._score(idle, hits, density, kind)

    def _watch(self, key: Key, now: float, density: float, kind: int, size: int) -> int:
        hits = super()._watch(key, now, density, kind, size)
        room = self.capacity * self._share
        for trial in self._trials.values():
            queues = trial.queues
            if held := queues.held.get(key):
                trial.saved += density * size
                trial.hits += 1
                trial.size += size - held[4]
            else:
                trial.size += size
                while trial.size > room and queues.held:
                    trial.size -= queues.evict(trial.score, now)[1][4]
            queues.put(key, now, hits, density, kind, size)
        self._in_round += 1
        if self._in_round == _ROUND:
            self._end_round()
        return hits

    def _end_round(self) -> None:
        self._in_round = 0
        trials = self._trials
        best = max(trials, key=lambda name: trials[name].saved)
        leader = trials[self.leader]
        # A lead small enough to be chance switches nothing, except back to the learned policy.
        margin = 0 if best == "learned" else _MARGIN + 2 / math.sqrt(leader.hits + 1)
        if trials[best].saved > leader.saved * (1 + margin):
            self.leader, self._score = best, trials[best].score
        for trial in trials.values():
            trial.saved *= _FADE
            trial.hits *= _FADE

    def _resample(self, share: float, now: float) -> None:
        super()._resample(share, now)
        for trial in self._trials.values():
            for key, held in list(trial.queues.held.items()):
                if scatter(key) >= share * 2**64:
                    trial.queues.pop(key)
                    trial.size -= held[4]
