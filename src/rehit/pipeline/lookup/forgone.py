"""Counts the hits that a safe default cost, so that stats can say what loosening it would save."""

from typing import NamedTuple

from rehit.core.bounded import BoundedMap
from rehit.core.counters import Counters
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.core.units import parse_ttl
from rehit.pipeline.request.reader import KeyedRequest
from rehit.stores.changes.listeners import on_purge
from rehit.stores.tiered.store import TieredStore

USUAL_TTLS = {name: parse_ttl(name) for name in ("1h", "1d", "7d", "30d", "never")}

_MAX_REMEMBERED = 16_384
_MAX_HEADER_NAMES = 32  # names come from requests, and each is a series in the store


class _Answered(NamedTuple):
    user: str
    headers: dict[str, str]
    tokens: int
    at: float
    ttl: float | None  # the request's own
    was_unusable: bool


class ForgoneHits:
    """Remembers recent answers by their loosest key, which has no end user, unknown header or sample."""

    def __init__(self, store: TieredStore, ttl: float) -> None:
        self._counters: Counters = store.counters
        self._clock, self._ttl = store.clock, ttl
        self._max_size = str(store.options.max_bytes)
        self._answered: BoundedMap[str, _Answered] = BoundedMap(_MAX_REMEMBERED)
        self._header_names: set[str] = set()
        on_purge(store, self._forget_all)

    def note(self, request: KeyedRequest, usage: Usage | None, was_unusable: bool = False) -> None:
        """The upstream has given a complete answer."""
        if request.scope.may_store:
            tokens, context = usage.total if usage else 0, request.context
            self._answered[request.loose_key] = _Answered(
                request.user,
                context.unknown_headers,
                tokens,
                self._clock(),
                context.controls.ttl,
                was_unusable,
            )

    def explain(self, request: KeyedRequest, reason: Reason) -> Reason:
        """Counts the request if a looser cache would have hit. Returns the most exact reason for its miss."""
        earlier = self._answered.get(request.loose_key)
        if earlier is None:
            return reason
        age = self._clock() - earlier.at
        if reason in (Reason.ABSENT, Reason.EXPIRED):
            self._count_if_lost(request, earlier, age, reason)
        if age >= self._ttl:
            return reason
        labels: dict[str, str] = {}
        cause: Reason
        if reason in (Reason.SAMPLED, Reason.REMOTE_CONTENT):
            cause = reason
        elif reason is not Reason.ABSENT:
            return reason
        elif earlier.user != request.user:
            cause = reason = Reason.END_USER
        elif differing := earlier.headers.items() ^ request.context.unknown_headers.items():
            cause = reason = Reason.HEADER
            labels["header"] = self._label(min(differing)[0])
        elif earlier.was_unusable:
            cause = Reason.UNUSABLE
        else:
            return reason
        self._counters.add("forgone_hits", 1, reason=cause, **labels)
        self._counters.add("forgone_tokens", earlier.tokens, reason=cause, **labels)
        return reason

    def _count_if_lost(self, request: KeyedRequest, earlier: _Answered, age: float, reason: Reason) -> None:
        """Counts a repeat of a stored request whose entry has expired or has been evicted."""
        is_repeat = (earlier.user, earlier.headers) == (request.user, request.context.unknown_headers)
        if not is_repeat or earlier.was_unusable:
            return
        if earlier.ttl is None and age >= self._ttl:
            labels = {"needs_ttl": next(name for name, seconds in USUAL_TTLS.items() if age < seconds)}
        elif reason is Reason.ABSENT and (earlier.ttl is None or age < earlier.ttl):
            labels = {"max_size": self._max_size}
        else:
            return
        self._counters.add("lost_hits", 1, **labels)
        self._counters.add("lost_tokens", earlier.tokens, **labels)

    def _label(self, header: str) -> str:
        if len(self._header_names) < _MAX_HEADER_NAMES and len(header) <= 64 and "|" not in header:
            self._header_names.add(header)
        return header if header in self._header_names else "other"

    def _forget_all(self, _: object) -> None:
        self._answered = BoundedMap(_MAX_REMEMBERED)
