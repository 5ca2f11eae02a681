"""When each miss began, for frameworks that look an answer up and store it in separate calls."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rehit.core.bounded import BoundedMap

_MAX_PENDING = 8192


class PendingMisses:
    """Remembers when each miss began.

    An entry is dated from that time, so a purge also covers answers that were still being computed.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._began: BoundedMap[tuple[str, int | None], tuple[float, float]] = BoundedMap(_MAX_PENDING)

    def begin(self, key: str, started: float) -> None:
        for caller in (_caller(), None):  # None serves a caller that stores from another thread
            self._began[key, caller] = self._clock(), started

    def end(self, key: str) -> tuple[float, float]:
        """The store's time when the work began, and the seconds that it has taken."""
        latest = self._began.pop((key, None), None) or (self._clock(), time.perf_counter())
        began_at, started = self._began.pop((key, _caller()), latest)
        return began_at, time.perf_counter() - started


def _caller() -> int:
    with suppress(RuntimeError):  # no event loop runs here
        if (task := asyncio.current_task()) is not None:
            return id(task)
    return threading.get_ident()
