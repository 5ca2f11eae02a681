"""How often one tenant's prefixes are reused, by the kind of prefix. No I/O; the time is passed in."""

from collections import deque
from enum import Enum, auto

import msgspec

_DECAY = 0.97  # so about the last 30 outcomes of a kind count
_PATIENCE = 4  # a prefix counts as not reused after this multiple of the usual gap
_MAX_OPEN = 2000


class PrefixKind(Enum):
    NEW = auto()  # a whole prompt that continues no earlier prompt
    SECOND_TURN = auto()
    LATER_TURN = auto()
    SEEN_ONCE = auto()  # a prefix that one earlier prompt had
    SEEN_OFTEN = auto()
    SLOW = auto()  # a prefix that is reused, but only after the short TTL


class Prediction(msgspec.Struct):
    """A prediction that a prefix will be reused. It is scored whether or not a breakpoint was placed."""

    kind: PrefixKind
    made_at: float
    is_counted: bool = False


class ReuseStatistics:
    """Estimates the chance that a prefix is reused, from how one tenant's recent predictions turned out."""

    def __init__(self) -> None:
        self._trials = dict.fromkeys(PrefixKind, 0.0)
        self._successes = dict.fromkeys(PrefixKind, 0.0)
        self._open: deque[Prediction] = deque()
        self._usual_gap: float | None = None
        self.paused_until = float("-inf")
        self.misses_in_a_row = 0  # reads that were expected of the provider and did not happen

    def chance(self, kind: PrefixKind) -> float:
        """Returns the chance of reuse. The prior is 0 for a new prompt and 1 for every other kind."""
        successes, trials = (0, 8) if kind is PrefixKind.NEW else (2, 2)
        return (self._successes[kind] + successes) / (self._trials[kind] + trials)

    def predict(self, kind: PrefixKind, now: float) -> Prediction:
        prediction = Prediction(kind, now)
        if kind is PrefixKind.NEW:
            self._count(prediction)  # failed until confirmed, so one-off traffic shows at once
        else:
            self._open.append(prediction)
        return prediction

    def confirm(self, prediction: Prediction, now: float) -> None:
        self._count(prediction)
        kind, gap = prediction.kind, now - prediction.made_at
        self._successes[kind] = min(self._successes[kind] + 1, self._trials[kind])
        self._usual_gap = gap if self._usual_gap is None else 0.9 * self._usual_gap + 0.1 * gap

    def close_overdue(self, now: float, ttl_seconds: float) -> None:
        patience = ttl_seconds if self._usual_gap is None else _PATIENCE * self._usual_gap
        while self._open and (now - self._open[0].made_at > patience or len(self._open) > _MAX_OPEN):
            self._count(self._open.popleft())

    def _count(self, prediction: Prediction) -> None:
        if not prediction.is_counted:
            prediction.is_counted = True
            self._trials[prediction.kind] = self._trials[prediction.kind] * _DECAY + 1
            self._successes[prediction.kind] *= _DECAY
