"""Decides whether a judge model is worth asking: it must work, be strict enough, and pay for itself."""

import time
from collections import deque

# The balance is counted in answers: 1 is what an average answer from the upstream costs.
_OPENING_CREDIT = 60.0
_MAX_BALANCE = 300.0  # old savings must not hide a new loss for long
_ALLOWANCE = 0.03  # each look-up adds this, so a stopped judge is tried again at 3% of the bill
_RESUME_BALANCE = 5.0
_RECOVERED_BALANCE = 20.0

_MAX_SKIPPED = 256
_RETRY_SECONDS = 30

_FIRST_DECOYS = 3
_CHECKS_BEFORE_DECOYS = 5
_CHECKS_A_DECOY = 40
TOO_LENIENT = 0.3


class JudgeAccount:
    """The record of the judge model for one tenant and model, in this process."""

    def __init__(self, false_yes: float) -> None:
        self.failure = ""  # why the last call gave no verdict
        self._assumed_false_yes = false_yes
        self._balance, self._answer_cost = _OPENING_CREDIT, 0.0
        self._is_stopped = self._is_losing = False
        self._num_failures = self._look_ups_to_skip = 0
        self._retry_at = 0.0
        self._decoys: deque[bool] = deque(maxlen=40)  # whether each one passed
        self._checks_since_decoy = 0

    @property
    def is_working(self) -> bool:
        """False while the judge is left alone after failing."""
        return self._look_ups_to_skip <= 0 or time.monotonic() >= self._retry_at

    @property
    def can_pay(self) -> bool:
        return not self._is_stopped

    @property
    def false_yes(self) -> float:
        """How often the judge passes a wrong answer. One decoy that passed is put down to chance."""
        return max(self._assumed_false_yes, (sum(self._decoys) - 1) / (len(self._decoys) + 1))

    @property
    def is_trusted(self) -> bool:
        return self.false_yes < TOO_LENIENT

    @property
    def wants_decoy(self) -> bool:
        """A decoy is an answer to an unrelated question, which shows up a judge that says yes to anything."""
        is_unsettled = len(self._decoys) < _FIRST_DECOYS or (self._decoys[-1] and self.is_trusted)
        wait = _CHECKS_BEFORE_DECOYS if not self._decoys else 0 if is_unsettled else _CHECKS_A_DECOY
        return self._checks_since_decoy >= wait

    @property
    def notice(self) -> str:
        """One sentence on what keeps the judge from serving hits, or an empty string."""
        if self._num_failures > 1:
            return f"The judge gives no verdicts ({self.failure}); name another with --judge upstream:MODEL."
        if not self.is_trusted:
            return (
                "The judge passes wrong answers too often; name a stricter one with --judge upstream:MODEL."
            )
        if self._is_losing:
            return (
                "Checking costs more than its hits save, so it has stopped and is retried now and then; "
                "a cheaper --judge upstream:MODEL would help."
            )
        return ""

    def note_look_up(self) -> None:
        self._look_ups_to_skip -= 1
        self._add(_ALLOWANCE)

    def note_answer(self, cost: float) -> None:
        self._answer_cost += (cost - self._answer_cost) * (0.05 if self._answer_cost else 1)

    def earn(self, cost: float) -> None:
        """Adds the cost of an answer that a hit saved. A negative cost is spending."""
        if self._answer_cost:
            self._add(cost / self._answer_cost)

    def note_verdict(self) -> None:
        self.failure, self._num_failures, self._look_ups_to_skip = "", 0, 0
        self._checks_since_decoy += 1

    def note_decoy(self, has_passed: bool) -> None:
        self._decoys.append(has_passed)
        self._checks_since_decoy = 0

    def note_failure(self, cause: str) -> None:
        self.failure = cause
        self._num_failures += 1
        if self._num_failures > 1:
            self._look_ups_to_skip = min(2 ** min(self._num_failures, 16), _MAX_SKIPPED)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _add(self, answers: float) -> None:
        self._balance = min(self._balance + answers, _MAX_BALANCE)
        self._is_stopped = self._balance < (_RESUME_BALANCE if self._is_stopped else 0)
        self._is_losing = self._balance < (_RECOVERED_BALANCE if self._is_losing else 0)
