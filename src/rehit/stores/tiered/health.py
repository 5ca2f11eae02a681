"""The health of a store."""

import logging
import time

from rehit.core.bounded import BoundedMap
from rehit.core.counters import Counters

logger = logging.getLogger("rehit")

_REPEAT_SECONDS = 60.0


class Health:
    """Tracks which operations are failing, and logs each problem at most once a minute."""

    def __init__(self, counters: Counters) -> None:
        self.problems: dict[str, str] = {}  # by operation
        self._counters = counters
        self._warned_at: BoundedMap[str, float] = BoundedMap(100)

    def failed(self, operation: str, error: Exception) -> None:
        message = str(error) or type(error).__name__
        self.problems[operation] = message
        if operation in ("read", "write"):
            self._counters.add("store_errors", operation=operation)
        now = time.monotonic()
        if now - self._warned_at.get(message, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._warned_at[message] = now
            logger.warning("The store is degraded, so more requests will miss: %s", message)

    def worked(self, operation: str) -> None:
        if self.problems.pop(operation, None) and not self.problems:
            logger.info("The store works again.")
