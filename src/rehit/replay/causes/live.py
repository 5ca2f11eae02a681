"""The causes of a running cache's misses, from its entries and its counters."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median
from typing import Any

from msgspec.structs import replace

from rehit.admin.stats import Sums, read_stats
from rehit.core.entry import Layer, Selector
from rehit.core.errors import ConfigError, InputError
from rehit.core.reasons import Reason
from rehit.protocols.registry import find_api, is_model_list
from rehit.replay.causes import fixes
from rehit.replay.causes.findings import Causes, Cost
from rehit.replay.causes.fixes import Fix
from rehit.replay.causes.model import CacheModel, Limits
from rehit.replay.causes.ranking import Observed, rank
from rehit.replay.causes.trace import Trace
from rehit.replay.explain.sources import is_ignored_header, stored_headers, stored_request
from rehit.replay.keying import Keyer
from rehit.settings.gateway import Settings
from rehit.stores.tiered.store import TieredStore

MAX_ENTRIES = 5000  # only the newest are read, since a gateway may be serving meanwhile

_MAX_READ_BYTES = 100_000_000
_MAX_GROWTH = 10  # a fix makes the store at most this many times as large


def live_causes(store: TieredStore, settings: Settings) -> Causes:
    """Each entry was a miss, so two entries that a fix would join show a hit that was lost.

    Requests that left no entry, or whose entry has gone, are known from the gateway's counters.
    """
    stats, sums = read_stats(store), Sums(store.counts())
    trace, settings = _trace(store, settings), _with_ttl_in_use(store, settings)
    answers = stats["layers"].get(Layer.ANSWER, {})
    misses = answers.get("misses_by_reason", {})
    unstored = sum(misses.get(reason, 0) for reason in (Reason.COLLAPSED, Reason.ONLY_IF_CACHED))
    unstored += sums.total("upstream_failures") + stats["unusable_answers"]
    num_answered = answers.get("misses", 0) - unstored
    costs = dict(_counted(sums, stats, settings)) | dict(_evicted(sums, stats, settings, num_answered))
    num_answered -= sum(cost.requests for fix, cost in costs.items() if fix.kind in ("ttl", "size"))
    scale = max(num_answered / max(trace.num_requests, 1), 1)
    notes = []
    if not settings.store_requests:
        notes.append("The store keeps no requests, so timestamps, ids and rotating keys cannot be seen.")
    elif scale > 1.05 and trace.num_requests:
        notes.append(f"Estimated from {trace.num_requests:,} stored requests, of {num_answered:,.0f} misses.")
    observed = Observed(stats["hits"], scale, costs)
    return rank(CacheModel(trace, Limits()), stats["requests"], notes, observed)


def _with_ttl_in_use(store: TieredStore, settings: Settings) -> Settings:
    """A gateway may have its TTL from a flag that this process was not given. Its newest entries show it."""
    if settings.ttl != Settings().ttl:
        return settings
    newest = islice(store.scan(Selector(layer=Layer.ANSWER, pinned=False)), 100)
    ttls = [entry.fresh_until - entry.created_at for entry in newest]
    return replace(settings, ttl=median(ttls) if ttls else 0)


def _trace(store: TieredStore, settings: Settings) -> Trace:
    options, room = settings.pipeline_options(), _MAX_READ_BYTES
    trace = Trace(options, settings.prompt_cache if settings.prompt_caching == "off" else None)
    keyer = Keyer(options, store.secret)
    for entry in islice(store.scan(Selector(layer=Layer.ANSWER)), MAX_ENTRIES):
        if not entry.parent and (logged := stored_request(entry)):
            with suppress(InputError):
                if keyed := keyer.read(logged):
                    trace.add(logged, keyed.with_unknown_headers(stored_headers(entry, options)))
            if (room := room - len(logged.body)) < 0:
                break
    return trace


def _counted(sums: Sums, stats: dict[str, Any], settings: Settings) -> Iterator[tuple[Fix, Cost]]:
    """Counters cover all time, so those of a cause that the settings have since fixed are left out."""

    def forgone(**labels: str) -> Cost:
        return _cost(sums, stats, "forgone", **labels)

    options = settings.pipeline_options()
    if options.samples != "shared":
        yield fixes.SAMPLED, forgone(reason=Reason.SAMPLED)
    if not options.share_users:
        yield fixes.END_USER, forgone(reason=Reason.END_USER)
    for name in sums.by("forgone_hits", "header"):
        if name != "other" and "*" not in name and not is_ignored_header(name, options):
            with suppress(ConfigError):
                yield fixes.for_header(name), forgone(header=name)
    yield fixes.REMOTE_CONTENT, forgone(reason=Reason.REMOTE_CONTENT)
    yield fixes.UNUSABLE, forgone(reason=Reason.UNUSABLE)

    by_ttl = {name: _cost(sums, stats, "lost", needs_ttl=name) for name in fixes.longer_ttls(options.ttl)}
    expired, total = sum(cost.requests for cost in by_ttl.values()), Cost()
    for name, cost in by_ttl.items():
        total.add(cost.tokens, cost.money if not cost.unpriced_tokens else None, cost.requests)
        if total.requests >= 0.95 * expired:
            yield fixes.for_ttl(name), total
            break

    if stats["bypassed_by_reason"].get(Reason.ROUTE):
        for route, count in stats["bypassed_by_route"].items():
            path = route.replace("*", "x")
            if route.startswith("/") and not (find_api("POST", path) or is_model_list(path)):
                yield fixes.for_route(route), Cost(count)


def _evicted(
    sums: Sums, stats: dict[str, Any], settings: Settings, num_answered: float
) -> Iterator[tuple[Fix, Cost]]:
    # Without a stated limit, the largest that a gateway has counted under stands for it.
    limit = settings.max_size or max(map(int, sums.by("lost_hits", "max_size")), default=0)
    held = stats["bytes"]
    if stats["entries"] and 2 * held > limit:  # in a store with room, the entry was deleted or never stored
        growth = min(max(1.25 * num_answered / stats["entries"], 2), _MAX_GROWTH)
        fix = fixes.for_size(fixes.round_size(max(held, limit) * growth))
        yield fix, _cost(sums, stats, "lost", max_size=str(limit))


def _cost(sums: Sums, stats: dict[str, Any], counter: str, **labels: str) -> Cost:
    """The counters name no model, so their tokens get the average price of the tokens that were bought."""
    cost, tokens = Cost(), sums.total(f"{counter}_tokens", **labels)
    is_priced = stats["money_spent"] and stats["tokens_spent"]
    money = tokens * stats["money_spent"] / stats["tokens_spent"] if is_priced else None
    cost.add(tokens, money, sums.total(f"{counter}_hits", **labels))
    return cost
