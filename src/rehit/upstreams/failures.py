"""Counts an upstream's failures, and logs them at a bounded rate."""

import logging
from collections import Counter
from time import monotonic

from rehit.core.counters import Counters

log = logging.getLogger("rehit")

_QUIET_SECONDS = 10.0


class FailureLog:
    """Logs the first failure of each status at once, and then at most one line for it every ten seconds."""

    def __init__(self, counters: Counters | None = None) -> None:
        self._counters = counters
        self._logged_at: dict[str, float] = {}
        self._unlogged: Counter[str] = Counter()

    def note(self, status: str, message: str) -> None:
        """`status` is the upstream's HTTP status, or `unreachable`, `timeout` or `broken`."""
        if self._counters:
            self._counters.add("upstream_failures", status=status)
        now = monotonic()
        if status in self._logged_at and now - self._logged_at[status] < _QUIET_SECONDS:
            self._unlogged[status] += 1
            return
        self._logged_at[status] = now
        unlogged = self._unlogged.pop(status, 0)
        log.warning("%s%s", message, f" {unlogged} more failed so since the last line." if unlogged else "")
