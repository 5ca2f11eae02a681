"""Turns the store's counters into the report that `rehit stats` and the dashboard show."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from rehit.admin.history import Figures, figures_of, outcomes, savings
from rehit.admin.purging import total_of
from rehit.core.counters import LATENCY_BOUNDS, series, split_series
from rehit.core.entry import Layer
from rehit.core.errors import StoreError
from rehit.semantic.options import SemanticOptions
from rehit.semantic.stats import semantic_stats
from rehit.stores.base import Holding
from rehit.stores.history.table import Table
from rehit.stores.tiered.store import TieredStore

# The history's figures, which are priced when read. They add to any counters of the same names.
_PRICED = (
    *(f"{unit}_{kind}" for unit in ("tokens", "money") for kind in ("saved", "spent", "overhead")),
    *("unpriced_tokens_saved", "unpriced_calls"),
)
_COUNTED = ("hits", "misses", "bypassed")
_PROVIDER_CACHE = {"really": "money_with_provider_cache", "uncached": "money_without_provider_cache"}


class Sums:
    """Adds up counter series by name and labels."""

    def __init__(self, counts: Mapping[str, float]) -> None:
        self._by_name: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        for text, value in counts.items():
            name, labels = split_series(text)
            self._by_name[name].append((labels, value))

    def total(self, name: str, **wanted: str) -> float:
        return sum(value for labels, value in self._by_name[name] if wanted.items() <= labels.items())

    def by(self, name: str, label: str, **wanted: str) -> dict[str, float]:
        sums: defaultdict[str, float] = defaultdict(float)
        for labels, value in self._by_name[name]:
            if label in labels and wanted.items() <= labels.items():
                sums[labels[label]] += value
        return dict(sorted(sums.items()))

    def counts(self, name: str, label: str, **wanted: str) -> dict[str, int]:
        return {value: int(total) for value, total in self.by(name, label, **wanted).items()}


def read_numbers(store: TieredStore) -> tuple[dict[str, float], dict[str, Holding], Table]:
    """The store's counters, its size by layer, and its totals by model. If it fails, only this process's."""
    try:
        counts, holdings = store.counts(), store.holdings()
    except StoreError:
        counts, holdings = dict(store.counters.values), {}
    totals = store.history.totals()
    for labels, row in totals.items():
        figures = figures_of(store.history, labels, row)
        added = {series(name, layer=labels.layer): figures.get(name) for name in _PRICED}
        added |= {
            series("provider_cached_money", priced=k): figures.get(v) for k, v in _PROVIDER_CACHE.items()
        }
        counts |= {name: counts.get(name, 0) + amount for name, amount in added.items() if amount}
    return counts, holdings, totals


def read_stats(store: TieredStore, semantic: SemanticOptions | None = None) -> dict[str, Any]:
    """Totals for every process that uses the store. An amount of money is None if no price is known."""
    counts, holdings, totals = read_numbers(store)
    sums = Sums(counts)
    layer_of = {text: layer for text in counts if (layer := split_series(text)[1].get("layer"))}
    layers = sorted({*layer_of.values(), *holdings})

    def of_layers(*chosen: str) -> dict[str, Any]:
        return _outcomes(Sums({text: counts[text] for text, layer in layer_of.items() if layer in chosen}))

    stats = {
        # A prefix hit belongs to a request that has been counted already.
        **of_layers(*(layer for layer in layers if layer != Layer.KV)),
        "entries": total_of({layer: held.entries for layer, held in holdings.items()}),
        "bytes": sum(held.bytes for held in holdings.values()),
        "layers": {
            layer: of_layers(layer) | holdings.get(layer, Holding(0, 0))._asdict() for layer in layers
        },
        "embedding_inputs": sums.counts("embedding_inputs", "outcome"),
        "background_calls": sums.counts("background_calls", "purpose"),
        "bypassed_by_route": dict(sum((Counter(row.routes) for row in totals.values()), Counter[str]())),
        "hits_forgone": sums.counts("forgone_hits", "reason"),
        "hits_forgone_by_header": sums.counts("forgone_hits", "header"),
        "tokens_forgone": sums.counts("forgone_tokens", "reason"),
        "unusable_answers": int(sums.total("unusable_answers")),
        "upstream_failures": sums.counts("upstream_failures", "status"),
        "retired": int(sums.total("retired") + sums.total("misses", reason="retired")),
        "provider_cache": _provider_cache(sums),
        "semantic": semantic_stats(store, semantic),
        "store_problem": store.problem,
    }
    if sums.total("bypassed", reason="shadow-hit") + sums.total("bypassed", reason="shadow-miss"):
        stats["shadow"] = _shadow(sums)
    return stats


def _outcomes(sums: Sums) -> dict[str, Any]:
    figures: Figures = defaultdict(float, {name: sums.total(name) for name in (*_COUNTED, *_PRICED)})
    hit, miss = _latency(sums, "hit"), _latency(sums, "miss")
    cacheable = figures["hits"] + figures["misses"]
    return {
        **outcomes(figures),
        "cacheable_hit_rate": figures["hits"] / cacheable if cacheable else None,
        "hits_by_match": sums.counts("hits", "match"),
        "misses_by_reason": sums.counts("misses", "reason"),
        "bypassed_by_reason": sums.counts("bypassed", "reason"),
        **savings(figures),
        "seconds_saved": round(sums.total("seconds_saved"), 3),
        "latency_ms": {"hit": hit, "miss": miss},
        "miss_penalty_ms": round(miss["mean"] - hit["mean"], 3) if hit and miss else None,
    }


def _latency(sums: Sums, outcome: str) -> dict[str, float] | None:
    by_bound = sums.by("latency_bucket", "le", outcome=outcome)
    buckets = sorted((float(bound), count) for bound, count in by_bound.items())
    count = sum(count for _, count in buckets)
    if not count:
        return None
    seconds = {
        "p50": _quantile(buckets, 0.5 * count),
        "p95": _quantile(buckets, 0.95 * count),
        "mean": sums.total("latency_sum", outcome=outcome) / count,
    }
    return {name: float(f"{value * 1000:.4g}") for name, value in seconds.items()}


def _quantile(buckets: list[tuple[float, float]], rank: float) -> float:
    """Interpolated within its bucket, so it is off by a fifth at most."""
    for upper, count in buckets:
        if rank <= count:
            lower = max((bound for bound in LATENCY_BOUNDS if bound < upper), default=0.0)
            return lower if math.isinf(upper) else lower + (upper - lower) * rank / count
        rank -= count
    return buckets[-1][0]


def _provider_cache(sums: Sums) -> dict[str, Any]:
    money = sums.by("provider_cached_money", "priced")
    return {
        "tokens_read": int(sums.total("provider_cached_tokens", use="read")),
        "tokens_written": int(sums.total("provider_cached_tokens", use="write")),
        "money_saved": round(money["uncached"] - money.get("really", 0), 9) if "uncached" in money else None,
    }


def _shadow(sums: Sums) -> dict[str, Any]:
    matches = sums.by("shadow_hits", "match")
    return {
        "would_hit": int(sums.total("bypassed", reason="shadow-hit")),
        "would_miss": int(sums.total("bypassed", reason="shadow-miss")),
        "tokens_would_save": int(sums.total("shadow_tokens")),
        "money_would_save": round(sums.total("shadow_money"), 9) or None,
        "answers": {match: sums.counts("shadow_checks", "verdict", match=match) for match in matches},
    }
