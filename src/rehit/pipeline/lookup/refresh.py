"""Decides when a hit should renew its entry ahead of time, within a spending limit.

Hot entries follow XFetch (Vattani et al., VLDB 2015), with beta = 1. Unlike there, an entry must first
prove popular, since every renewal is paid for.
"""

import math
import random
from collections.abc import Callable

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.pipeline.options import RefreshOptions

_WATCHED_SHARE = 0.1  # hits are counted in at least this last share of an entry's TTL
_MAX_WATCHED = 10_000
_HOUR = 3600.0


class Refresher:
    """Chooses the popular entries to renew before they expire."""

    def __init__(self, options: RefreshOptions, uniform: Callable[[], float] = random.random) -> None:
        self._options = options
        self._uniform = uniform
        self._watched_share = max(_WATCHED_SHARE, 2 * options.ahead) if options.tokens_per_hour else 0.0
        self._hits: BoundedMap[tuple[str, float], int] = BoundedMap(_MAX_WATCHED)
        self._hour_began = -math.inf
        self._tokens = self._money = 0.0

    @property
    def needs_prices(self) -> bool:
        return self._options.money_per_hour is not None

    def is_watching(self, entry: Entry, now: float) -> bool:
        left = entry.fresh_until - now
        return left < self._watched_share * (entry.fresh_until - entry.created_at) and not entry.pinned

    def is_due(self, entry: Entry, now: float) -> bool:
        """Counts a hit on a watched entry."""
        name = (entry.key, entry.created_at)
        hits = self._hits[name] = self._hits.get(name, 0) + 1
        if hits < self._options.min_hits:
            return False
        lead = -entry.seconds * math.log(1 - self._uniform())
        if entry.fresh_until - now > max(lead, self._options.ahead * (entry.fresh_until - entry.created_at)):
            return False
        del self._hits[name]
        return True

    def afford(self, tokens: float, money: float | None, now: float) -> bool:
        """Take the expected cost from this hour's limits. An unknown price fits no limit on money."""
        if now >= self._hour_began + _HOUR:
            self._hour_began, self._tokens, self._money = now, 0.0, 0.0
        limit = self._options.money_per_hour
        if limit is not None and (money is None or self._money + money > limit):
            return False
        if self._tokens + tokens > self._options.tokens_per_hour:
            return False
        self._tokens += tokens
        self._money += money or 0.0
        return True
