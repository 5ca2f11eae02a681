"""A policy that learns from later hits which keys are worth their room, in the manner of LHD
(Beckmann et al., NSDI 2018), weighted by cost.

It watches a sample of keys, also after their eviction, so it learns what it would have gained by keeping
them. Keys are grouped by their hits so far or, in a prefix chain, by kind. With no data it acts like GDSF.
"""

from collections import OrderedDict

from rehit.core.eviction.base import CostScale, Key, ScoredPolicy
from rehit.core.eviction.ghosts import HISTORY, MAX_COUNT, Ghosts, scatter
from rehit.core.eviction.queues import LEVELS, Queues
from rehit.core.eviction.reuse import ReuseModel

_SAMPLE_KEYS = 1000  # about this many of the keys held are watched
_HALF_LIFE = 30 * _SAMPLE_KEYS  # of evidence, in uses of watched keys
_FIRST_KIND = max(LEVELS) + 1
_PRIORS = {level: LEVELS.index(level) + 1.0 for level in LEVELS}


class Learned(ScoredPolicy[Key]):
    """Evicts the key with the least expected saving per byte, as learned from past reuse."""

    reads_kinds = True

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._queues: Queues[Key] = Queues()
        self._ghosts = Ghosts()
        self._costs = CostScale()
        self._now = 0.0
        self._model = ReuseModel()
        self._watched: OrderedDict[Key, tuple[int, int, float]] = OrderedDict()  # group, hits, last use
        self._share = 1.0  # the fraction of all keys that is watched
        self._mean_size = 0.0
        self._num_sizes = 0
        self._since_refit = 0

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        self._now = now = self._now + 1
        held = self._queues.held.get(key)
        hits = min(held[1] + 1, MAX_COUNT) if held else self._ghosts.get(key)
        density = self._costs.fill(cost) / (size or 1)
        self._queues.put(key, now, hits, density, kind, size)
        if size != self._mean_size:
            self._note_size(size, now)
        if scatter(key) < self._share * 2**64:
            self._watch(key, now, density, kind, size)

    def touch(self, key: Key) -> None:
        if held := self._queues.held.get(key):
            self._now = now = self._now + 1
            _, hits, density, kind, size, _ = held
            self._queues.put(key, now, hits + (hits < MAX_COUNT), density, kind, size)
            if scatter(key) < self._share * 2**64:
                self._watch(key, now, density, kind, size)

    def remove(self, key: Key) -> None:
        self._queues.pop(key)

    def evict(self) -> Key:
        key, held = self._queues.evict(self.score, self._now)
        self._ghosts.fit(len(self._queues.held))
        self._ghosts.set(key, held[1] + 1)
        return key

    def __len__(self) -> int:
        return len(self._queues.held)

    def observe(self, key: Key, size: int, cost: float, now: float) -> None:
        if scatter(key) < self._share * 2**64:
            self._now = now = max(now, self._now)  # a store reports its hits late
            self._note_size(size, now)
            self._watch(key, now, self._costs.fill(cost) / (size or 1), 0, size)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        if kind:
            return density * self._model.worth(_FIRST_KIND + kind, idle, 1)
        return density * self._model.worth(LEVELS[min(hits, MAX_COUNT)], idle, hits + 1)

    def _note_size(self, size: int, now: float) -> None:
        """Size the sample by how many keys will fit, so a large cache is sampled thinly from the start."""
        self._num_sizes = min(self._num_sizes + 1, 1000)
        self._mean_size += (size - self._mean_size) / self._num_sizes
        wanted = min(_SAMPLE_KEYS * max(self._mean_size, 1) / max(self.capacity, 1), 1.0)
        if not 0.7 < wanted / self._share < 1.4:
            self._resample(wanted, now)

    def _resample(self, share: float, now: float) -> None:
        self._share = share
        for key in [key for key in self._watched if scatter(key) >= share * 2**64]:
            group, _, used_at = self._watched.pop(key)
            self._model.end_spell(group, now - used_at + 1, False)

    def _watch(self, key: Key, now: float, density: float, kind: int, size: int) -> int:
        """Note a use of a watched key, and return its hits."""
        watched, model, hits = self._watched, self._model, 0
        if last := watched.pop(key, None):
            model.end_spell(last[0], now - last[2] + 1, True)
            hits = min(last[1] + 1, MAX_COUNT)
        watched[key] = _FIRST_KIND + kind if kind else LEVELS[hits], hits, now
        if len(watched) > HISTORY * _SAMPLE_KEYS:
            _, (group, _, used_at) = watched.popitem(last=False)
            model.end_spell(group, now - used_at + 1, False)
        self._since_refit += 1
        if self._since_refit > 500 + len(watched) // 4:
            spells = ((group, now - used_at + 1) for group, _, used_at in watched.values())
            model.refit(spells, _PRIORS, 0.5 ** (self._since_refit / _HALF_LIFE))
            self._since_refit = 0
        return hits
