"""What is wrong with a store just now, told to the log once and not for every request."""

import logging
import time

from rehit.core.counters import Counters

logger = logging.getLogger("rehit")

_REPEAT_SECONDS = 60.0


class Health:
    def __init__(self, counters: Counters) -> None:
        self.problems: dict[str, str] = {}  # by operation
        self._counters = counters
        self._warned_at: dict[str, float] = {}

    def failed(self, operation: str, error: Exception) -> None:
        message = str(error) or type(error).__name__
        self.problems[operation] = message
        if operation in ("read", "write"):
            self._counters.add("store_errors", operation=operation)
        now = time.monotonic()
        if now - self._warned_at.get(message, -_REPEAT_SECONDS) >= _REPEAT_SECONDS:
            self._warned_at = {text: at for text, at in self._warned_at.items() if now - at < _REPEAT_SECONDS}
            self._warned_at[message] = now
            logger.warning("The store is degraded, so more requests will miss: %s", message)

    def worked(self, operation: str) -> None:
        if self.problems.pop(operation, None) and not self.problems:
            logger.info("The store works again.")
