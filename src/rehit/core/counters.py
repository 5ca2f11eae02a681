"""The one set of numbers. Every figure is a sum, so that processes combine by adding.

A series is `name|label=value|…`. Label values come from small fixed sets, never from a request.
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Final

from rehit.core.entry import Scope
from rehit.core.prices import Usage

# Upper bounds in seconds, four to a doubling, from 4 µs to 17 minutes. Stored counts refer to them.
LATENCY_BOUNDS = (*(float(f"{2 ** (step / 4):.3g}") for step in range(-72, 41)), math.inf)
_MAX_EVENTS = 200_000


class Event:
    """The kinds of event that the history counts. The names are stored, so they never change."""

    HIT: Final = "hit"  # its usage, if it has one, is saved
    MISS: Final = "miss"
    BYPASS: Final = "bypass"
    SAVED: Final = "saved"  # by a request that joined another's call, or by part of a batch
    SPENT: Final = "spent"
    OVERHEAD: Final = "overhead"  # spent by the cache itself, on an audit, a judge or a refresh


# Kind, layer, model, the model's version (or a bypass's route), scope, usage, the request's start, and count.
EventRow = tuple[str, str, str, str, Scope, Usage | None, float, int]


@lru_cache(maxsize=8192)
def series(name: str, **labels: str) -> str:
    return "|".join((name, *(f"{label}={value}" for label, value in labels.items())))


def split_series(text: str) -> tuple[str, dict[str, str]]:
    name, *labels = text.split("|")
    return name, dict(label.split("=", 1) for label in labels)


class Counters:
    """This process's sums. They only grow, so another thread can read them without a lock."""

    def __init__(self) -> None:
        self.values: defaultdict[str, float] = defaultdict(float)
        self.events: deque[EventRow] = deque(maxlen=_MAX_EVENTS)  # until the history takes them
        self.add_event: Callable[[EventRow], None] = (
            self.events.append
        )  # `rehit run` puts its tally in between
        self._saved: dict[str, float] = {}
        self._meters: dict[str, Meter] = {}

    def add(self, name: str, amount: float = 1, **labels: str) -> None:
        self.values[series(name, **labels)] += amount

    def record(
        self,
        kind: str,
        layer: str,
        model: str,
        version: str,
        scope: Scope,
        usage: Usage | None,
        began_at: float,
    ) -> None:
        """Add an event to the history. A purge after `began_at` takes the event's labels too."""
        self.add_event((kind, layer, model, version, scope, usage, began_at, 1))

    def labelled_meter(self, layer: str, model: str, scope: Scope) -> "Meter":
        """A meter whose hits and misses also enter the history."""
        return _LabelledMeter(self, layer, model, scope)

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
        self._hit_buckets, self._miss_buckets = _buckets(layer, "hit"), _buckets(layer, "miss")

    def hit(self, seconds: float, match: str = "exact", count: int = 1, seconds_saved: float = 0) -> None:
        values, names = self._values, self._names
        values[names["hits", "match", match]] += count
        if seconds_saved:
            values[names["seconds_saved"]] += seconds_saved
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


class _LabelledMeter(Meter):
    def __init__(self, counters: Counters, layer: str, model: str, scope: Scope) -> None:
        super().__init__(counters.values, layer)
        self._record, self._labels = counters.events.append, (layer, model, "", scope, None, math.inf)

    def hit(self, seconds: float, match: str = "exact", count: int = 1, seconds_saved: float = 0) -> None:
        Meter.hit(self, seconds, match, count, seconds_saved)
        self._record((Event.HIT, *self._labels, count))

    def miss(self, seconds: float, reason: str = "absent", count: int = 1) -> None:
        Meter.miss(self, seconds, reason, count)
        self._record((Event.MISS, *self._labels, count))


@lru_cache(maxsize=64)
def _buckets(layer: str, outcome: str) -> list[str]:
    return [series("latency_bucket", layer=layer, outcome=outcome, le=repr(le)) for le in LATENCY_BOUNDS]


class _Names(dict[str | tuple[str, str, str], str]):
    """Series names of one layer, by `name` or `(name, label, value)`, built once each."""

    def __init__(self, layer: str) -> None:
        self._layer = layer

    def __missing__(self, key: str | tuple[str, str, str]) -> str:
        name, labels = (key, {}) if isinstance(key, str) else (key[0], {key[1]: key[2]})
        self[key] = series(name, layer=self._layer, **labels)
        return self[key]
