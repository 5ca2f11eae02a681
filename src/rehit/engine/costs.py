"""What a step costs on this machine, as measured while the engine runs."""

import statistics
from collections import deque

_FEW_ROWS, _MANY_ROWS = 3, 16
_DEFAULT_ROW_COST, _LEAST_ROW_COST = 0.06, 0.03


class StepCosts:
    """A step costs one pass over the weights, plus a little for each row (token) in it."""

    def __init__(self) -> None:
        self.seconds_per_token = 0.0  # of prefill; 0 until it has been measured
        self._short_steps: deque[float] = deque(maxlen=9)
        self._rows: deque[float] = deque(maxlen=9)

    def record(self, seconds: float, num_segments: int, num_tokens: int) -> None:
        if num_tokens <= _FEW_ROWS:
            self._short_steps.append(seconds)
        elif num_tokens >= num_segments + _MANY_ROWS:
            self._rows.append(seconds / num_tokens)
            self.seconds_per_token = statistics.median(self._rows)

    def row_cost(self, num_segments: int) -> float:
        """What one more row costs, as a share of one sequence's part of a step."""
        alone = _DEFAULT_ROW_COST
        if self._rows and self._short_steps:
            alone = max(self.seconds_per_token / statistics.median(self._short_steps), _LEAST_ROW_COST)
        return alone * num_segments / (1 + alone * (num_segments - 1))
