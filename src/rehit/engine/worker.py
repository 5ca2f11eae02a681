"""The thread that owns the scheduler and the pages. Other threads reach them through its inbox."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from rehit.core.entry import Layer, Selector
from rehit.core.errors import RehitError
from rehit.engine.scheduler import Scheduler
from rehit.engine.sequence import Sequence
from rehit.stores.base import Change, Lost, Purged, Removed

_SAVES_PER_STEP = 2

_log = logging.getLogger("rehit")


class Worker:
    """Runs the scheduler's loop, and applies submissions and store changes between steps."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.pager.cache
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()  # keeps tasks from being queued after the stop task
        self._is_open = self._is_running = True
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="rehit-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: list[Sequence]) -> None:
        if os.getpid() != self._process:
            raise RehitError("an engine does not survive a fork; create one in each process")
        if not self._post(lambda: self._scheduler.waiting.extend(sequences)):
            raise RehitError("the engine is closed")

    def on_change(self, change: Change) -> None:
        """Apply a change in the store to the pool, so that a purge removes pages from both."""
        if isinstance(change, Purged):
            self._post(partial(self._scheduler.purge, change.selector, change.at))
        elif isinstance(change, Lost):
            self._post(partial(self._scheduler.purge, Selector(), self._cache.clock()))
        elif isinstance(change, Removed) and change.layer == Layer.KV and self._cache.offload:
            self._post(partial(self._cache.offload.saved.discard, change.key))

    def close(self) -> None:
        """Fail what is running, and hand every unsaved page to the store."""
        with self._lock:
            self._is_open = False
            self._inbox.put(self._stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with suppress(RehitError):  # pages on a rank that has failed cannot be saved
            self._scheduler.fail_all(RehitError("the engine is closed"))
            if self._cache.offload:
                self._cache.offload.save_due()

    def _post(self, task: Callable[[], None]) -> bool:
        with self._lock:
            if self._is_open:
                self._inbox.put(task)
            return self._is_open

    def _stop(self) -> None:
        self._is_running = False

    def _run(self) -> None:
        while self._is_running:
            try:
                self._run_once()
            except Exception as error:
                _log.exception("The engine failed; the requests that it held are given up")
                if not isinstance(error, RehitError):
                    error = RehitError(f"the engine failed: {error!r}")
                with suppress(Exception):  # if freeing their pages fails too, the next iteration tries again
                    self._scheduler.fail_all(error)

    def _run_once(self) -> None:
        scheduler, offload = self._scheduler, self._cache.offload
        if not self._inbox.empty() or not (scheduler.has_work or (offload and offload.has_work)):
            self._inbox.get()()
            return
        if scheduler.has_work:
            scheduler.step()
        if offload:
            offload.save_due(_SAVES_PER_STEP)
