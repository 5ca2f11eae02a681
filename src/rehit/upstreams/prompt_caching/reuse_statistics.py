"""How often one tenant's prefixes come back, by the kind of prefix. No I/O; the time is passed in."""

from collections import deque
from enum import Enum, auto

import msgspec

_FADING = 0.97  # so about the last 30 outcomes of a kind count
_PATIENCE = 4  # times the usual gap, after which a prefix is taken not to return
_MAX_OPEN = 2000


class Kind(Enum):
    NEW = auto()  # a whole prompt that continues none
    SECOND_TURN = auto()
    LATER_TURN = auto()
    SEEN_ONCE = auto()  # a prefix that one earlier prompt had
    SEEN_OFTEN = auto()
    SLOW = auto()  # one that returns, but later than the short lifetime


class Bet(msgspec.Struct):
    """That a prefix will be used again. It is followed whether or not a breakpoint was placed on it."""

    kind: Kind
    made_at: float
    is_counted: bool = False


class Habits:
    def __init__(self) -> None:
        self._trials = dict.fromkeys(Kind, 0.0)
        self._wins = dict.fromkeys(Kind, 0.0)
        self._open: deque[Bet] = deque()
        self._usual_gap: float | None = None
        self.paused_until = float("-inf")
        self.misses_in_a_row = 0  # reads that were expected of the provider and did not happen

    def chance(self, kind: Kind) -> float:
        """A new prompt is presumed not to return, and anything that has returned to do so again."""
        wins, trials = (0, 8) if kind is Kind.NEW else (2, 2)
        return (self._wins[kind] + wins) / (self._trials[kind] + trials)

    def bet(self, kind: Kind, now: float) -> Bet:
        bet = Bet(kind, now)
        if kind is Kind.NEW:
            self._count(bet)  # lost until it is won, so that a turn to one-off traffic shows at once
        else:
            self._open.append(bet)
        return bet

    def win(self, bet: Bet, now: float) -> None:
        self._count(bet)
        self._wins[bet.kind] = min(self._wins[bet.kind] + 1, self._trials[bet.kind])
        gap = now - bet.made_at
        self._usual_gap = gap if self._usual_gap is None else 0.9 * self._usual_gap + 0.1 * gap

    def close_overdue(self, now: float, ttl_seconds: float) -> None:
        patience = ttl_seconds if self._usual_gap is None else _PATIENCE * self._usual_gap
        while self._open and (now - self._open[0].made_at > patience or len(self._open) > _MAX_OPEN):
            self._count(self._open.popleft())

    def _count(self, bet: Bet) -> None:
        if not bet.is_counted:
            bet.is_counted = True
            self._trials[bet.kind] = self._trials[bet.kind] * _FADING + 1
            self._wins[bet.kind] *= _FADING
