"""Look-ups and writes for frameworks that ask for an answer and store it in separate calls."""

import asyncio
import threading
import time
from contextlib import suppress
from typing import Any

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.section import Section

_MAX_PENDING = 8192


class PendingMisses:
    """Counts each look-up, and remembers when each miss began.

    An entry is dated from that time, so a purge also covers answers that were still being computed.
    """

    def __init__(self, section: Section) -> None:
        self._section = section
        self._began: BoundedMap[tuple[str, int | None], tuple[float, float]] = BoundedMap(_MAX_PENDING)

    def value_of(self, key: str, entry: Entry | None, codec: ResultCodec, started: float) -> Any:
        """The entry's value, or None for a miss."""
        if entry is not None and (value := codec.decode(entry.value)) is not MISSING:
            self._section.meter.hit(time.perf_counter() - started)
            return value
        for caller in (_caller(), None):  # None serves a caller that stores from another thread
            self._began[key, caller] = self._section.clock(), started
        self._section.meter.miss(time.perf_counter() - started)
        return None

    def end(self, key: str) -> tuple[float, float]:
        """The store's time when the work began, and the seconds that it has taken."""
        latest = self._began.pop((key, None), None) or (self._section.clock(), time.perf_counter())
        began_at, started = self._began.pop((key, _caller()), latest)
        return began_at, time.perf_counter() - started


def _caller() -> int:
    with suppress(RuntimeError):  # no event loop runs here
        if (task := asyncio.current_task()) is not None:
            return id(task)
    return threading.get_ident()
