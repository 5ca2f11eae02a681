"""Counts the tokens, money and time that calls spend and that hits save."""

from collections.abc import Mapping
from functools import lru_cache, partial

from rehit.core.counters import Counters
from rehit.core.prices import Price, Usage, find_price


class Ledger:
    """Prices each call and each hit, and adds it to the counters."""

    def __init__(self, counters: Counters, prices: Mapping[str, Price]) -> None:
        self._counters = counters
        self._prices = prices
        self._find = lru_cache(maxsize=1024)(partial(find_price, prices))

    def price(self, model: str, version: str = "") -> Price | None:
        """By the model that was asked for, else by the one that answered."""
        if not self._prices:
            return None
        return (self._find(model) if model else None) or self._find(version)

    def cost(self, model: str, version: str, usage: Usage | None) -> float | None:
        price = self.price(model, version)
        return None if price is None or usage is None else price.of(usage)

    def spent(self, layer: str, model: str, version: str, usage: Usage | None) -> None:
        self._counters.meter(layer).spent(usage.total if usage else 0, self.cost(model, version, usage))
        if usage is None or usage.total == usage.input + usage.output:
            return
        written = usage.cache_write + usage.cache_write_long
        self._counters.add("provider_cached_tokens", usage.cache_read, use="read")
        self._counters.add("provider_cached_tokens", written, use="write")
        if price := self.price(model, version):
            without = price.of(Usage(input=usage.total - usage.output, output=usage.output))
            # Two sums, since writes can make the difference negative and a counter only grows.
            self._counters.add("provider_cached_money", price.of(usage), priced="really")
            self._counters.add("provider_cached_money", without, priced="uncached")

    def saved(self, layer: str, model: str, version: str, usage: Usage | None, seconds: float) -> None:
        meter = self._counters.meter(layer)
        meter.saved(seconds, usage.total if usage else 0, self.cost(model, version, usage))
