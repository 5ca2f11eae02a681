"""Prices the store's history, and groups it for `rehit stats --by`, the dashboard and Prometheus."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import product
from typing import Any

from rehit.core.counters import Event
from rehit.core.entry import INTERNAL_TAG
from rehit.core.errors import ConfigError, InputError
from rehit.core.price_list import PriceList
from rehit.core.prices import Usage, find_price
from rehit.core.units import parse_duration
from rehit.stores.history.history import DAY_SECONDS, KEPT_DAYS, History
from rehit.stores.history.table import OTHER, Labels, Row
from rehit.stores.tiered.store import TieredStore

GROUPINGS = ("day", "model", "tenant", "namespace", "tag", "layer")

Figures = defaultdict[str, float]


def read_history(store: TieredStore, since: str | float | None = None, by: str = "day") -> dict[str, Any]:
    """Rows for the days (UTC) that `since` spans, today included, by one grouping or several.

    `by` is such as `model` or `day,model`. A request with several tags counts under each of them.
    """
    names = list(dict.fromkeys(name.strip().lower() for name in by.split(",")))
    if not set(names) <= set(GROUPINGS):
        raise InputError(f"the history can be grouped by {', '.join(GROUPINGS)}, not {by!r}")
    try:
        num_days = KEPT_DAYS if since is None else math.ceil(parse_duration(since, "since") / DAY_SECONDS)
    except ConfigError as error:
        raise InputError(str(error)) from None
    num_days, history = min(max(num_days, 1), KEPT_DAYS), store.history
    groups: defaultdict[tuple[str, ...], Figures] = defaultdict(lambda: defaultdict(float))
    tenant_names: dict[str, str] = {}
    for day, table in history.days(num_days).items():
        for labels, row in table.items():
            figures = figures_of(history, labels, row)
            for name in filter(None, map(history.credential_names.get, labels.tags)):
                tenant_names[labels.tenant] = name
            for key in product(*(_values(name, day, labels) for name in names)):
                for figure, amount in figures.items():
                    groups[key][figure] += amount
    rows: list[dict[str, Any]] = [
        dict(zip(names, key, strict=True)) | _report(figures) for key, figures in groups.items()
    ]
    if "tenant" in names:
        for each in rows:
            tenant = each["tenant"]
            each["name"] = (
                tenant.removeprefix("group:") if tenant.startswith("group:") else tenant_names.get(tenant)
            )
    rows.sort(key=lambda row: (row.get("day", ""), -(row["money_saved"] or 0), -row["requests"]))
    return {"since": _date(int(store.clock() // DAY_SECONDS) - num_days + 1), "rows": rows}


def figures_of(history: History, labels: Labels, row: Row) -> Figures:
    """A row's sums, with its tokens priced. Savings are gross, and what was spent includes the overhead."""
    figures: Figures = defaultdict(float, hits=row.hits, misses=row.misses, bypassed=row.bypassed)
    for (kind, version, size_class), (calls, usage) in row.usages.items():
        # This process's `[prices]` come first, then those of the process that counted, then the list.
        price = find_price(history.prices, labels.model) or find_price(history.prices, version)
        price = (
            price or row.prices.get(version) or PriceList({}).price(labels.model, version, max(size_class, 0))
        )
        money = price.of(usage) if price and size_class >= 0 else None
        for name in (Event.SPENT, kind) if kind == Event.OVERHEAD else (kind,):
            figures[f"tokens_{name}"] += usage.total
            if money is not None:
                figures[f"money_{name}"] += money
        if money is None:
            figures["unpriced_tokens_saved"] += usage.total if kind == Event.SAVED else 0
            figures["unpriced_calls"] += 0 if kind == Event.SAVED else calls
        elif price and kind != Event.SAVED and usage.total > usage.input + usage.output:
            uncached = Usage(input=usage.total - usage.output, output=usage.output)
            figures["money_with_provider_cache"] += money
            figures["money_without_provider_cache"] += price.of(uncached)
    return figures


def savings(figures: Figures) -> dict[str, Any]:
    """Savings net of the overhead. Money is None if nothing in it has a known price."""

    def money(name: str, unpriced: float, less: float = 0) -> float | None:
        return None if unpriced and not figures[name] else round(figures[name] - less, 9)

    return {
        "tokens_saved": int(figures["tokens_saved"] - figures["tokens_overhead"]),
        "tokens_spent": int(figures["tokens_spent"]),
        "tokens_overhead": int(figures["tokens_overhead"]),
        "money_saved": money("money_saved", figures["unpriced_tokens_saved"], figures["money_overhead"]),
        "money_spent": money("money_spent", figures["unpriced_calls"]),
        "money_overhead": money("money_overhead", figures["tokens_overhead"] and figures["unpriced_calls"]),
        "unpriced_tokens_saved": int(figures["unpriced_tokens_saved"]),
        "unpriced_calls": int(figures["unpriced_calls"]),
    }


def outcomes(figures: Figures) -> dict[str, Any]:
    counts = Counter({name: int(figures[name]) for name in ("hits", "misses", "bypassed")})
    requests = counts.total()
    return {"requests": requests, **counts, "hit_rate": counts["hits"] / requests if requests else None}


def _report(figures: Figures) -> dict[str, Any]:
    return outcomes(figures) | savings(figures)


def _values(name: str, day: int, labels: Labels) -> list[str]:
    if name == "tag":
        tags = [tag for tag in labels.tags if not tag.startswith(INTERNAL_TAG)]
        return tags or [OTHER if labels.tenant == OTHER else ""]
    return [_date(day) if name == "day" else getattr(labels, name)]


def _date(day: int) -> str:
    return datetime.fromtimestamp(day * DAY_SECONDS, UTC).date().isoformat()
