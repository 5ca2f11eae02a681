"""Decides which would-be hits are audited, and which misses a judge model labels."""

import random

from rehit.core.bounded import BoundedMap
from rehit.semantic.options import SemanticOptions
from rehit.semantic.records import Record
from rehit.semantic.vectors import unpacked

RETRY_COSINE = 0.7

_EXPLORE_RATE, _HOPELESS_RATE, _HOPELESS_RISK = 0.1, 0.03, 0.7
_RETRY_SECONDS = 60
_MAX_CONTEXTS = 10_000
_RETRY_BURST = 10  # retries that may be audited in a row
_HITS_A_RETRY = 20  # after such a burst, one retry is audited per this many hits


LastHit = tuple[Record, Record]  # the question that was asked, and the one that it matched


class Auditor:
    """Picks the hits to audit: a random sample, and questions that look like a retry after a bad hit."""

    def __init__(self, options: SemanticOptions, retry_cosine: float) -> None:
        self._rate, self._retry_cosine = options.audit_rate, retry_cosine
        self._rng = random.Random(options.seed)
        self._last_hits = BoundedMap[str, LastHit](_MAX_CONTEXTS)
        self._retry_debt = BoundedMap[str, int](_MAX_CONTEXTS)  # limits the audits in a run on one topic

    def note_hit(self, asked: Record, matched: Record) -> None:
        if debt := self._retry_debt.get(asked.context):
            self._retry_debt[asked.context] = debt - 1
        self._last_hits[asked.context] = asked, matched

    def take_last_hit(self, context: str) -> LastHit | None:
        """Removes and returns the context's last hit, so that only the very next question can be a retry."""
        return self._last_hits.pop(context, None)

    def draw(self, asked: Record, matched: Record, last: LastHit | None) -> None:
        """Sets the record's role. The random draw comes first, so that random audits are a fair sample."""
        if self._rng.random() < self._rate:
            asked.role, asked.weight = "audit", round(1 / self._rate)
        elif last is not None and self._is_retry(asked, matched, *last):
            debt = self._retry_debt.get(asked.context, 0)
            if debt < _RETRY_BURST * _HITS_A_RETRY:
                asked.role, self._retry_debt[asked.context] = "retry", debt + _HITS_A_RETRY

    def explores(self, risk: float, is_cold: bool) -> bool:
        """Whether a judge model should check a candidate that was too risky to try, only to learn from it."""
        return self._rng.random() < (
            _HOPELESS_RATE if risk > _HOPELESS_RISK else 1 if is_cold else _EXPLORE_RATE
        )

    def _is_retry(self, asked: Record, matched: Record, last: Record, last_matched: Record) -> bool:
        if asked.time - last.time > _RETRY_SECONDS or asked.key == last.key:
            return False
        one, other = unpacked([asked.vector, last.vector])
        return matched.digest == last_matched.digest or float(one @ other) >= self._retry_cosine
