"""How often one tenant's prefixes come back, by the kind of prefix. No I/O; the time is passed in."""

from collections import deque
from enum import Enum, auto

import msgspec

_DECAY = 0.97  # so about the last 30 outcomes of a kind count
_PATIENCE = 4  # times the usual gap, after which a prefix is taken not to return
_MAX_OPEN = 2000


class PrefixKind(Enum):
    NEW = auto()  # a whole prompt that continues none
    SECOND_TURN = auto()
    LATER_TURN = auto()
    SEEN_ONCE = auto()  # a prefix that one earlier prompt had
    SEEN_OFTEN = auto()
    SLOW = auto()  # one that returns, but later than the short lifetime


class Prediction(msgspec.Struct):
    """That a prefix will be used again. It is followed whether or not a breakpoint was placed on it."""

    kind: PrefixKind
    made_at: float
    is_counted: bool = False


class ReuseStatistics:
    def __init__(self) -> None:
        self._trials = dict.fromkeys(PrefixKind, 0.0)
        self._successes = dict.fromkeys(PrefixKind, 0.0)
        self._open: deque[Prediction] = deque()
        self._usual_gap: float | None = None
        self.paused_until = float("-inf")
        self.misses_in_a_row = 0  # reads that were expected of the provider and did not happen

    def chance(self, kind: PrefixKind) -> float:
        """A new prompt is presumed not to return, and anything that has returned to do so again."""
        successes, trials = (0, 8) if kind is PrefixKind.NEW else (2, 2)
        return (self._successes[kind] + successes) / (self._trials[kind] + trials)

    def predict(self, kind: PrefixKind, now: float) -> Prediction:
        prediction = Prediction(kind, now)
        if kind is PrefixKind.NEW:
            self._count(prediction)  # lost until it is won, so that a turn to one-off traffic shows at once
        else:
            self._open.append(prediction)
        return prediction

    def confirm(self, prediction: Prediction, now: float) -> None:
        self._count(prediction)
        self._successes[prediction.kind] = min(
            self._successes[prediction.kind] + 1, self._trials[prediction.kind]
        )
        gap = now - prediction.made_at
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
