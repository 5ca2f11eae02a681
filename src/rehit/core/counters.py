"""The one set of numbers. Every figure is a sum, so that processes combine by adding.

A series is `name|label=value|…`. Label values come from small fixed sets, never from a request.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

# Upper bounds in seconds, four to a doubling, from 4 µs to 17 minutes. Stored counts refer to them.
LATENCY_BOUNDS = (*(float(f"{2 ** (step / 4):.3g}") for step in range(-72, 41)), math.inf)


@cache
def series(name: str, **labels: str) -> str:
    return "|".join((name, *(f"{label}={value}" for label, value in labels.items())))


def split_series(text: str) -> tuple[str, dict[str, str]]:
    name, *labels = text.split("|")
    return name, dict(label.split("=", 1) for label in labels)


class Counters:
    """This process's sums. They only grow, so another thread can read them without a lock."""

    def __init__(self) -> None:
        self.values: defaultdict[str, float] = defaultdict(float)
        self._saved: dict[str, float] = {}
        self._meters: dict[str, Meter] = {}

    def add(self, name: str, amount: float = 1, **labels: str) -> None:
        self.values[series(name, **labels)] += amount

    def meter(self, layer: str) -> "Meter":
        if layer not in self._meters:
            self._meters[layer] = Meter(self.values, layer)
        return self._meters[layer]

    def unsaved(self) -> dict[str, float]:
        """What has been counted and not yet passed to `mark_saved`."""
        saved = self._saved
        now = self.values.copy()
        return {
            name: value - saved.get(name, 0) for name, value in now.items() if value != saved.get(name, 0)
        }

    def mark_saved(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            current, total = self.values[name], self._saved.get(name, 0) + amount
            # Rounding must not leave a tiny remainder that always looks unsaved.
            self._saved[name] = current if math.isclose(current, total, rel_tol=1e-14) else total


class Meter:
    """Counts one layer's outcomes. Money of None is unknown, and is counted apart from zero."""

    def __init__(self, values: defaultdict[str, float], layer: str) -> None:
        self._values = values
        self._names = _Names(layer)
        self._hit_buckets, self._miss_buckets = (
            [series("latency_bucket", layer=layer, outcome=outcome, le=repr(le)) for le in LATENCY_BOUNDS]
            for outcome in ("hit", "miss")
        )

    def hit(self, seconds: float, match: str = "exact", count: int = 1) -> None:
        values, names = self._values, self._names
        values[names["hits", "match", match]] += count
        values[names["latency_sum", "outcome", "hit"]] += seconds
        values[self._hit_buckets[bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def miss(self, seconds: float, reason: str = "absent", count: int = 1) -> None:
        values, names = self._values, self._names
        values[names["misses", "reason", reason]] += count
        values[names["latency_sum", "outcome", "miss"]] += seconds
        values[self._miss_buckets[bisect_left(LATENCY_BOUNDS, seconds)]] += 1

    def bypass(self, reason: str) -> None:
        self._values[self._names["bypassed", "reason", reason]] += 1

    def saved(self, seconds: float, tokens: float = 0, money: float | None = None) -> None:
        values, names = self._values, self._names
        values[names["seconds_saved"]] += seconds
        values[names["tokens_saved"]] += tokens
        if money is not None:
            values[names["money_saved"]] += money
        elif tokens:
            values[names["unpriced_tokens_saved"]] += tokens

    def spent(self, tokens: float, money: float | None) -> None:
        values, names = self._values, self._names
        values[names["tokens_spent"]] += tokens
        if money is not None:
            values[names["money_spent"]] += money
        else:
            values[names["unpriced_calls"]] += 1


class _Names(dict[str | tuple[str, str, str], str]):
    """Series names of one layer, by `name` or `(name, label, value)`, built once each."""

    def __init__(self, layer: str) -> None:
        self._layer = layer

    def __missing__(self, key: str | tuple[str, str, str]) -> str:
        name, labels = (key, {}) if isinstance(key, str) else (key[0], {key[1]: key[2]})
        self[key] = series(name, layer=self._layer, **labels)
        return self[key]
