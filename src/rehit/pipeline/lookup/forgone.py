"""Counts the hits that a safe default cost, so that stats can say what loosening it would save."""

from typing import NamedTuple

from rehit.core.bounded import BoundedMap
from rehit.core.counters import Counters
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.request.reader import KeyedRequest
from rehit.stores.changes.listeners import on_purge
from rehit.stores.tiered.store import TieredStore

_MAX_REMEMBERED = 16_384
_MAX_HEADER_NAMES = 32  # names come from requests, and each is a series in the store


class _Answered(NamedTuple):
    user: str
    headers: dict[str, str]
    tokens: int
    until: float
    was_unusable: bool


class ForgoneHits:
    """Remembers recent answers by their loosest key, which has no end user, unknown header or sample."""

    def __init__(self, store: TieredStore, ttl: float) -> None:
        self._counters: Counters = store.counters
        self._clock, self._ttl = store.clock, ttl
        self._answered: BoundedMap[str, _Answered] = BoundedMap(_MAX_REMEMBERED)
        self._header_names: set[str] = set()
        on_purge(store, self._forget_all)

    def note(self, request: KeyedRequest, usage: Usage | None, was_unusable: bool = False) -> None:
        """The upstream has given a complete answer."""
        if request.scope.may_store:
            tokens, until = usage.total if usage else 0, self._clock() + self._ttl
            headers = request.context.unknown_headers
            self._answered[request.loose_key] = _Answered(request.user, headers, tokens, until, was_unusable)

    def explain(self, request: KeyedRequest, reason: Reason) -> Reason:
        """Counts the request if a looser cache would have hit. Returns the most exact reason for its miss."""
        earlier = self._answered.get(request.loose_key)
        if earlier is None or self._clock() >= earlier.until:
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

    def _label(self, header: str) -> str:
        if len(self._header_names) < _MAX_HEADER_NAMES and len(header) <= 64 and "|" not in header:
            self._header_names.add(header)
        return header if header in self._header_names else "other"

    def _forget_all(self, _: object) -> None:
        self._answered = BoundedMap(_MAX_REMEMBERED)
