"""Turns the store's counters into the report that `rehit stats` and the dashboard show."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from rehit.admin.purging import total_of
from rehit.core.counters import LATENCY_BOUNDS, split_series
from rehit.core.entry import Layer
from rehit.core.errors import StoreError
from rehit.semantic.options import SemanticOptions
from rehit.semantic.stats import semantic_stats
from rehit.stores.base import Holding
from rehit.stores.tiered.store import TieredStore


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


def read_numbers(store: TieredStore) -> tuple[dict[str, float], dict[str, Holding]]:
    """The store's counters and its size by layer. If the store fails, only this process's counters."""
    try:
        return store.counts(), store.holdings()
    except StoreError:
        return dict(store.counters.values), {}


def read_stats(store: TieredStore, semantic: SemanticOptions | None = None) -> dict[str, Any]:
    """Totals for every process that uses the store. An amount of money is None if no price is known."""
    counts, holdings = read_numbers(store)
    sums = Sums(counts)
    layer_of = {text: layer for text in counts if (layer := split_series(text)[1].get("layer"))}
    layers = sorted({*layer_of.values(), *holdings})

    def outcomes(*chosen: str) -> dict[str, Any]:
        return _outcomes(Sums({text: counts[text] for text, layer in layer_of.items() if layer in chosen}))

    stats = {
        # A prefix hit belongs to a request that has been counted already.
        **outcomes(*(layer for layer in layers if layer != Layer.KV)),
        "entries": total_of({layer: held.entries for layer, held in holdings.items()}),
        "bytes": sum(held.bytes for held in holdings.values()),
        "layers": {layer: outcomes(layer) | holdings.get(layer, Holding(0, 0))._asdict() for layer in layers},
        "embedding_inputs": sums.counts("embedding_inputs", "outcome"),
        "background_calls": sums.counts("background_calls", "purpose"),
        "retired": int(sums.total("retired")),
        "provider_cache": _provider_cache(sums),
        "semantic": semantic_stats(store, semantic),
        "store_problem": store.problem,
    }
    if sums.total("bypassed", reason="shadow-hit") + sums.total("bypassed", reason="shadow-miss"):
        stats["shadow"] = _shadow(sums)
    return stats


def _outcomes(sums: Sums) -> dict[str, Any]:
    hits, misses, bypassed = (int(sums.total(name)) for name in ("hits", "misses", "bypassed"))
    hit, miss = _latency(sums, "hit"), _latency(sums, "miss")
    unpriced_saved, unpriced_calls = sums.total("unpriced_tokens_saved"), sums.total("unpriced_calls")
    return {
        "requests": hits + misses + bypassed,
        "hits": hits,
        "misses": misses,
        "bypassed": bypassed,
        "hit_rate": hits / (hits + misses) if hits + misses else None,
        "hits_by_match": sums.counts("hits", "match"),
        "misses_by_reason": sums.counts("misses", "reason"),
        "bypassed_by_reason": sums.counts("bypassed", "reason"),
        "tokens_saved": int(sums.total("tokens_saved")),
        "tokens_spent": int(sums.total("tokens_spent")),
        "money_saved": _money(sums, "money_saved", unpriced_saved),
        "money_spent": _money(sums, "money_spent", unpriced_calls),
        "unpriced_tokens_saved": int(unpriced_saved),
        "unpriced_calls": int(unpriced_calls),
        "seconds_saved": round(sums.total("seconds_saved"), 3),
        "latency_ms": {"hit": hit, "miss": miss},
        "miss_penalty_ms": round(miss["mean"] - hit["mean"], 3) if hit and miss else None,
    }


def _money(sums: Sums, name: str, unpriced: float) -> float | None:
    """The total for calls with a known price, or None if every call was unpriced."""
    amount = sums.total(name)
    return None if unpriced and not amount else round(amount, 9)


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
