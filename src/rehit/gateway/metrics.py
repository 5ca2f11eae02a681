"""The store's counters in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from rehit.admin.history import figures_of
from rehit.admin.stats import Sums, read_numbers
from rehit.core.counters import LATENCY_BOUNDS, split_series
from rehit.stores.history.table import Table
from rehit.stores.tiered.store import TieredStore

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_HELP = {
    "hits": "Requests answered from the cache",
    "misses": "Requests that the cache could not answer",
    "bypassed": "Requests that are never cached",
    "tokens_saved": "Tokens that hits did not spend",
    "tokens_spent": "Tokens spent upstream",
    "money_saved": "Money that hits did not spend, for models with a price",
    "money_spent": "Money spent upstream, for models with a price",
    "tokens_overhead": "Tokens spent on audits, judges and refreshes",
    "money_overhead": "Money spent on audits, judges and refreshes, for models with a price",
    "forgone_hits": "Hits that a looser setting would have given",
    "forgone_tokens": "Tokens that a looser setting would have saved",
    "unusable_answers": "Answers that did not fit their requests, and were not stored",
    "upstream_failures": "Upstream calls that failed, by status or cause",
    "seconds_saved": "Time that the answers to hits first took",
    "unpriced_tokens_saved": "Tokens saved on models without a price",
    "unpriced_calls": "Upstream calls whose cost is unknown",
}
_ALWAYS_SHOWN = ("hits", "misses", "bypassed", "tokens_saved")
_BY_MODEL = (*_ALWAYS_SHOWN, "tokens_spent", "money_saved", "money_spent", "money_overhead")
_SHOWN_BOUNDS = (*LATENCY_BOUNDS[:-1:4], LATENCY_BOUNDS[-1])  # one to a doubling is enough for a graph


def render(store: TieredStore) -> bytes:
    return generate_latest(_StoreCollector(store))


class _StoreCollector(Collector):
    def __init__(self, store: TieredStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        counts, holdings, totals = read_numbers(self._store)
        yield from _counters(counts)
        yield from _by_model(self._store, totals)
        yield _latency(Sums(counts))
        for name, what in (("entries", "Entries in the store"), ("bytes", "Bytes in the store")):
            gauge = GaugeMetricFamily(f"rehit_{name}", what, labels=["layer"])
            for layer, held in sorted(holdings.items()):
                gauge.add_metric([layer], getattr(held, name))
            yield gauge
        yield GaugeMetricFamily("rehit_store_degraded", "1 while the store fails", bool(self._store.problem))


def _counters(counts: Mapping[str, float]) -> Iterator[Metric]:
    samples = defaultdict(list, {name: list[tuple[dict[str, str], float]]() for name in _ALWAYS_SHOWN})
    for text, value in sorted(counts.items()):
        name, labels = split_series(text)
        if not name.startswith("latency_"):
            samples[name].append((labels, value))
    for name, rows in samples.items():
        family = Metric(f"rehit_{name}", _HELP.get(name, name.replace("_", " ").capitalize()), "counter")
        for labels, value in rows:
            family.add_sample(f"rehit_{name}_total", labels, value)
        yield family


def _by_model(store: TieredStore, totals: Table) -> Iterator[Metric]:
    rows = [(labels, figures_of(store.history, labels, row)) for labels, row in sorted(totals.items())]
    for name in _BY_MODEL:
        family = CounterMetricFamily(f"rehit_model_{name}", _HELP[name], labels=["layer", "model"])
        for labels, figures in rows:
            if name in figures:
                family.add_metric([labels.layer, labels.model], figures[name])
        yield family


def _latency(sums: Sums) -> Metric:
    name = "rehit_latency_seconds"
    family = Metric(name, "Time from a request to the end of its answer", "histogram")
    for layer in sums.by("latency_sum", "layer"):
        for outcome, seconds in sums.by("latency_sum", "outcome", layer=layer).items():
            labels = {"layer": layer, "outcome": outcome}
            buckets = {float(le): count for le, count in sums.by("latency_bucket", "le", **labels).items()}
            for bound in _SHOWN_BOUNDS:
                below = sum(count for le, count in buckets.items() if le <= bound)
                family.add_sample(f"{name}_bucket", {**labels, "le": floatToGoString(bound)}, below)
            family.add_sample(f"{name}_count", labels, sum(buckets.values()))
            family.add_sample(f"{name}_sum", labels, seconds)
    return family
