"""Recommends settings from a replay's results."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from rehit.core.units import parse_duration
from rehit.replay.causes.findings import Causes
from rehit.replay.report import Advice, Curves, LayerReport, Run

_ENOUGH = 0.95  # a size or TTL is enough if it gets this share of the possible hits
_CLEAR_LEAD = 1.05  # a fixed policy is recommended only if it beats auto by this factor
_WORTHWHILE = 0.02


def advise(
    layers: Mapping[str, LayerReport],
    main: LayerReport,
    span: float,
    uses_messages: bool,
    causes: Causes | None,
) -> list[Advice]:
    """Returns the recommended settings. `span` is the number of seconds that the file covers."""
    kinds = {cause.kind for cause in causes.causes} if causes else set()
    gain = (causes.hit_rate_if_fixed or 0) - (causes.hit_rate or 0) if causes else 0
    advice = []
    if gain >= _WORTHWHILE and kinds - {"ttl", "size"}:
        # The curves are those of today's keys, which the fixes will change.
        advice.append(
            Advice("", "", "Fix the causes of misses first, and replay again for a size and a policy.")
        )
    else:
        advice += _eviction(main.curves)
        advice += () if "size" in kinds else _size(layers)
        advice += () if "ttl" in kinds else _ttl(main, span)
    if main.hit_rate < _WORTHWHILE and main.name != "prefix" and not kinds:
        reason = f"Only {main.hit_rate:.1%} of requests repeat. `rehit explain` shows why two of them differ."
        advice.append(Advice("", "", reason))
    if semantic := layers.get("semantic"):
        advice.append(_semantic(semantic))
    if (prefix := layers.get("prefix")) and prefix.hit_rate >= 0.2:
        advice += _prefix(prefix, uses_messages)
    return advice


def _prefix(layer: LayerReport, uses_messages: bool) -> Iterator[Advice]:
    reason = f"{layer.hit_rate:.0%} of prompt blocks repeat an earlier prefix"
    if uses_messages:
        yield Advice("prompt_caching", "auto", f"{reason}, which the provider can cache.")
    else:
        yield Advice("routing", "cache-aware", f"{reason}: keep them on the replica that has it.")
    if layer.curves and (run := _smallest_enough(layer.curves)):
        yield Advice("", "", f"A KV pool of {run.capacity:,} blocks would hit {run.hit_rate:.1%}.")


def _eviction(curves: Curves | None) -> Iterator[Advice]:
    totals: defaultdict[str, float] = defaultdict(float)
    for run in curves.runs if curves else ():
        totals[run.policy] += run.hit_rate if run.cost_saved_rate is None else run.cost_saved_rate
    if len(totals) < 2 or not any(totals.values()):
        return
    best = max(totals, key=totals.__getitem__)
    if totals[best] < _CLEAR_LEAD * totals.get("auto", 0):
        best = "auto"
    reason = "No other policy is clearly ahead" if best == "auto" else "It is ahead of the others"
    if totals.get("lru") and best != "lru":
        reason += f"; over these sizes it saves {totals[best] / totals['lru']:.2f} × what LRU does"
    yield Advice("eviction", best, f"{reason}.")


def _smallest_enough(curves: Curves) -> Run | None:
    enough = [run for run in curves.runs if run.hit_rate >= _ENOUGH * curves.ceiling]
    return min(enough, key=lambda run: (run.capacity, -run.hit_rate), default=None)


def _size(layers: Mapping[str, LayerReport]) -> Iterator[Advice]:
    num_entries = num_bytes = 0
    for layer in layers.values():
        if layer.curves and layer.bytes_per_entry and layer.hits:
            run = _smallest_enough(layer.curves)
            count = run.capacity if run else layer.lookups - layer.hits - sum(layer.bypassed.values())
            num_entries, num_bytes = num_entries + count, num_bytes + count * layer.bytes_per_entry
    if num_bytes:
        sizes = (step * 10**power for power in range(1, 12) for step in (1, 2, 5))
        megabytes = next(size for size in sizes if size >= math.ceil(num_bytes / 1e6))
        value = f"{megabytes}MB" if megabytes < 1000 else f"{megabytes // 1000}GB"
        reason = f"{num_entries:,} entries get {_ENOUGH:.0%} of this file's hits. More traffic needs more."
        yield Advice("max_size", value, reason)


def _ttl(layer: LayerReport, span: float) -> Iterator[Advice]:
    for ttl, hit_rate in layer.hit_rate_by_ttl.items():
        # A file is no evidence for a TTL that is nearly as long as the time the file covers.
        if layer.hits and hit_rate >= _ENOUGH * layer.hit_rate and span >= 4 * parse_duration(ttl):
            yield Advice("ttl", ttl, f"It keeps {hit_rate / layer.hit_rate:.0%} of the possible hits.")
            return


def _semantic(layer: LayerReport) -> Advice:
    gain = f"It would answer {layer.hit_rate:.1%} of the exact misses"
    if layer.hit_rate < _WORTHWHILE:
        return Advice("semantic", False, f"{gain}.")
    if layer.wrong_hits is None:
        return Advice("", "", f"Semantic matching may help. {gain}; --shadow shows how many of them rightly.")
    wrong = layer.wrong_hits / layer.hits
    return Advice("semantic", wrong <= 0.05, f"{gain}, {wrong:.1%} of them wrongly.")
