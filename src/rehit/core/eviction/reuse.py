"""Learns when keys come back, and so what keeping one is worth.

For each group of like keys, this estimates the rate of reuse at each idle time. The worth of a key is then
the most hits per unit of time held that any plan for it can reach from here: its Gittins index.
"""

from collections import defaultdict
from collections.abc import Iterable
from math import exp, log2

_NUM_BUCKETS = 80  # two for each doubling of idle time
_EDGES = [2 ** (bucket / 2) for bucket in range(_NUM_BUCKETS + 1)]
_WIDTHS = [_EDGES[bucket + 1] - _EDGES[bucket] for bucket in range(_NUM_BUCKETS)]

_PRIOR_CHANCE = 0.02  # of reuse within any one bucket, before anything is known
_PRIOR_HITS = 8  # how much evidence it takes to set a group apart from the others


class _Tally:
    """One group's idle periods. Time in a bucket is counted as full crossings plus partial ones."""

    def __init__(self) -> None:
        self.hits = [0.0] * _NUM_BUCKETS
        self.time = [0.0] * _NUM_BUCKETS
        self.reached = [0] * _NUM_BUCKETS
        self.beyond_edge = [0.0] * _NUM_BUCKETS


class ReuseModel:
    """Estimates how many hits a key will earn, from its group and how long it has been idle."""

    def __init__(self) -> None:
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._worths: dict[int, list[float]] = {}
        self._open: dict[int, tuple[list[int], list[float]]] = {}
        self._last_bucket = 0

    def worth(self, group: int, idle: float, prior: float) -> float:
        """Expected hits per unit of time held. `prior` is this group's assumed worth against a new key."""
        worths = self._worths.get(group)
        if worths is None:
            return prior * self.worth(-1, idle, 1) if self._worths else prior / idle
        bucket = int(2 * log2(idle))
        if bucket < len(worths):
            return worths[bucket] * (1 + 1e-3 / idle)  # ties evict the longest idle key
        return worths[-1] * _EDGES[len(worths)] / idle

    def end_spell(self, group: int, idle: float, reused: bool) -> None:
        """A key was used after this idle time, or is watched no longer."""
        tally, bucket = self._tallies[group], min(int(2 * log2(idle)), _NUM_BUCKETS - 1)
        tally.reached[bucket] += 1
        tally.beyond_edge[bucket] += idle - _EDGES[bucket]
        tally.hits[bucket] += reused
        if bucket > self._last_bucket:
            self._last_bucket = bucket

    def refit(self, open_spells: Iterable[tuple[int, float]], priors: dict[int, float], fade: float) -> None:
        """Refit the model. Keys that are still idle count too, or only quick reuses would be seen."""
        self._count_time(open_spells)
        buckets = range(self._last_bucket + 1)
        tallies = self._tallies
        shared = [
            (sum(tally.hits[bucket] for tally in tallies.values()) + 1)
            / (
                sum(tally.time[bucket] * priors.get(group, 1) for group, tally in tallies.items())
                + _WIDTHS[bucket] / _PRIOR_CHANCE
            )
            for bucket in buckets
        ]
        self._worths = {-1: _worths(shared)}
        for group, tally in tallies.items():
            self._worths[group] = _worths(_rates(tally, shared, priors.get(group, 1)))
            tally.hits = [hits * fade for hits in tally.hits]
            tally.time = [time * fade for time in tally.time]

    def _count_time(self, open_spells: Iterable[tuple[int, float]]) -> None:
        """Add the time spent in each bucket since the last refit."""
        ended = {group: (tally.reached[:], tally.beyond_edge[:]) for group, tally in self._tallies.items()}
        for group, idle in open_spells:
            self.end_spell(group, idle, False)
        for group, tally in self._tallies.items():
            passed = 0
            for bucket in reversed(range(self._last_bucket + 1)):
                tally.time[bucket] += max(passed * _WIDTHS[bucket] + tally.beyond_edge[bucket], 0)
                passed += tally.reached[bucket]
            # Unfinished idle periods are subtracted, because they will be counted again from their start.
            reached, beyond_edge = ended.get(group) or ([0] * _NUM_BUCKETS, [0.0] * _NUM_BUCKETS)
            tally.reached = [a - b for a, b in zip(reached, tally.reached, strict=True)]
            tally.beyond_edge = [a - b for a, b in zip(beyond_edge, tally.beyond_edge, strict=True)]


def _rates(tally: _Tally, shared: list[float], prior: float) -> list[float]:
    """The group's reuse rate by bucket: the shared rate, scaled by the group's own nearby evidence."""
    expected = [0.0, *(rate * time for rate, time in zip(shared, tally.time, strict=False)), 0.0]
    hits = [0.0, *tally.hits[: len(shared)], 0.0]
    overall = (sum(hits) + _PRIOR_HITS) / (sum(expected) + _PRIOR_HITS / prior)
    return [
        rate
        * (hits[at] + (hits[at - 1] + hits[at + 1]) / 2 + _PRIOR_HITS)
        / (expected[at] + (expected[at - 1] + expected[at + 1]) / 2 + _PRIOR_HITS / overall)
        for at, rate in enumerate(shared, start=1)
    ]


def _worths(rates: list[float]) -> list[float]:
    """Each bucket's worth. From the longest idle time back, later buckets merge in if they raise it."""
    worths = []
    plans: list[tuple[float, float, float]] = []  # hits, time held, and the chance of lasting to its end
    for bucket in reversed(range(len(rates))):
        lasting = exp(-rates[bucket] * _WIDTHS[bucket])
        hits = max(1 - lasting, 1e-12)
        time = hits / rates[bucket]
        while plans and plans[-1][0] * time > hits * plans[-1][1]:
            later_hits, later_time, later_lasting = plans.pop()
            hits, time, lasting = (
                hits + lasting * later_hits,
                time + lasting * later_time,
                lasting * later_lasting,
            )
        plans.append((hits, time, lasting))
        worths.append(hits / time)
    worths.reverse()
    for bucket in range(1, len(worths)):
        worths[bucket] = min(worths[bucket], worths[bucket - 1])
    return worths
