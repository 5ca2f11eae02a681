"""Counts each request's outcome, and the tokens and time that calls spend and that hits save."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache, partial
from time import perf_counter

from rehit.core.counters import Counters, Event
from rehit.core.entry import Layer, Scope
from rehit.core.price_list import PriceList
from rehit.core.prices import Price, Usage, find_price
from rehit.core.reasons import Reason
from rehit.pipeline.request.reader import KeyedRequest
from rehit.pipeline.request.state import RequestState

_ROUTE_WORD = re.compile(r"[a-z_]{0,24}|v\d[a-z\d]{0,6}")  # any other part of a path may be an id
_MAX_ROUTE_PARTS = 5


class Ledger:
    """Adds outcomes to the counters and to the history, which prices tokens when it is read."""

    def __init__(self, counters: Counters, prices: Mapping[str, Price]) -> None:
        self._counters, self._record = counters, counters.add_event
        self._find = lru_cache(maxsize=1024)(partial(find_price, prices))
        self.prices = PriceList(prices)  # with list prices, which are slow to load

    def price(self, model: str, version: str = "") -> Price | None:
        """From `[prices]` alone: by the model that was asked for, else by the one that answered."""
        return (self._find(model) if model else None) or self._find(version)

    def cost(self, model: str, version: str, usage: Usage | None) -> float | None:
        price = self.price(model, version)
        return None if price is None or usage is None else price.of(usage)

    def hit(
        self,
        request: KeyedRequest,
        kind: str,
        started: float,
        model: str,
        version: str = "",
        usage: Usage | None = None,
        seconds_saved: float = 0.0,
    ) -> None:
        layer = request.api.layer
        self._record((Event.HIT, layer, model, version, request.scope, usage, math.inf, 1))
        self._counters.meter(layer).hit(perf_counter() - started, kind, 1, seconds_saved)

    def miss(self, state: RequestState, reason: Reason) -> None:
        self._counters.meter(state.request.api.layer).miss(perf_counter() - state.started, reason)
        self._note(Event.MISS, state, "", None)

    def bypass(self, state: RequestState, reason: Reason) -> None:
        self._counters.meter(state.request.api.layer).bypass(reason)
        self._note(Event.BYPASS, state, _route_of(state.call.request.path), None)

    def pass_through(self, scope: Scope, path: str) -> None:
        """A request to a route that is never cached."""
        self._counters.meter(Layer.ANSWER).bypass(Reason.ROUTE)
        labels = Scope(tenant=scope.tenant, tags=scope.tags)
        self._counters.record(Event.BYPASS, Layer.ANSWER, "", _route_of(path), labels, None, math.inf)

    def saved(self, state: RequestState, version: str, usage: Usage | None, seconds: float) -> None:
        """What a request saved by joining another's call, or on some of its inputs."""
        self._counters.meter(state.request.api.layer).saved(seconds)
        self._note(Event.SAVED, state, version, usage)

    def spent(self, state: RequestState, version: str, usage: Usage | None) -> None:
        self._note(Event.OVERHEAD if state.is_answered else Event.SPENT, state, version, usage)
        if usage and usage.total > usage.input + usage.output:
            written = usage.cache_write + usage.cache_write_long
            self._counters.add("provider_cached_tokens", usage.cache_read, use="read")
            self._counters.add("provider_cached_tokens", written, use="write")

    def _note(self, kind: str, state: RequestState, version: str, usage: Usage | None) -> None:
        request = state.request
        self._record(
            (
                kind,
                request.api.layer,
                state.query.model,
                version,
                request.scope,
                usage,
                state.call.began_at,
                1,
            )
        )


def _route_of(path: str) -> str:
    parts = path.split("/")[: _MAX_ROUTE_PARTS + 1]
    return "/".join(part if _ROUTE_WORD.fullmatch(part) else "*" for part in parts)
