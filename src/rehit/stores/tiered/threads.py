"""The background threads of a tiered store."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from rehit.stores.base import Change, Store
from rehit.stores.tiered.health import Health
from rehit.stores.tiered.mirror import TRUST_SECONDS, Mirror
from rehit.stores.tiered.writer import Writer

logger = logging.getLogger("rehit")

_BATCH_SECONDS = 0.01  # a longer pause makes a larger batch, and requests wait while one is written
_FOLLOW_SECONDS = 0.04
_TICK_SECONDS = 0.25
_IDLE_SECONDS = 3.0  # without a read
_IDLE_FOLLOW_SECONDS = 4.0


class StoreThreads:
    """Runs a writer thread for queued writes, and a watcher that reads the feed and calls listeners."""

    def __init__(self, backing: Store, mirror: Mirror, writer: Writer, health: Health) -> None:
        self._backing, self._mirror, self._writer, self._health = backing, mirror, writer, health
        self._listeners: list[Callable[[Change], None]] = []
        self._ticked_at = 0.0
        self.reset()

    def reset(self) -> None:
        """Start with no threads, as a forked child must also do."""
        self.delivering = threading.RLock()
        self._wake, self._stop = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    @property
    def is_stopped(self) -> bool:
        return self._stop.is_set()

    def subscribe(self, listener: Callable[[Change], None]) -> Callable[[], None]:
        def unsubscribe() -> None:
            self._listeners = [other for other in self._listeners if other is not listener]

        self._listeners = [*self._listeners, listener]
        return unsubscribe

    def deliver(self) -> None:
        undelivered = self._mirror.undelivered
        with self.delivering:
            while undelivered:
                change = undelivered.popleft()
                for listener in self._listeners:
                    try:
                        listener(change)
                    except Exception:
                        logger.exception("A listener to the store failed")

    def wake(self) -> None:
        if not self._threads:
            self.start()
        if not self._wake.is_set():
            self._wake.set()

    def start(self) -> None:
        # The threads hold this weakly, so a store that its owner forgets is still collected.
        steps = {"writer": (StoreThreads._write, self._wake), "watcher": (StoreThreads._watch, None)}
        with self._mirror.lock:
            if self._threads:
                return
            self._threads = [
                threading.Thread(
                    None, _repeat, f"rehit-store-{name}", (weakref.ref(self), *step, self._stop), daemon=True
                )
                for name, step in steps.items()
            ]
        with suppress(RuntimeError):  # the interpreter is shutting down
            for thread in self._threads:
                thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()

    def join(self) -> None:
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(1)

    def _write(self) -> float:
        """A lone put is written at once; under load, the pause that this returns lets a batch build up."""
        if self._writer.used:
            self._mirror.wanted_at = time.monotonic()
        is_written = self._writer.try_write()
        if time.monotonic() - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = time.monotonic()
            self._writer.save_counts(when_due=True)
            try:
                self._backing.maintain()
            except Exception as error:
                self._health.failed("maintenance", error)
            else:
                for operation in ("maintenance", "read", "lease"):
                    self._health.worked(operation)
        return _BATCH_SECONDS if is_written else _TICK_SECONDS

    def _watch(self) -> float:
        is_followed = not self._is_feed_due() or self._mirror.follow()
        self.deliver()
        return _FOLLOW_SECONDS if is_followed else _TICK_SECONDS

    def _is_feed_due(self) -> bool:
        """A store that announces news is asked only to keep the memory tier trusted, and seldom when idle."""
        mirror = self._mirror
        if not mirror.has_no_news() or self._health.problems:
            return True
        is_idle = time.monotonic() - mirror.wanted_at > _IDLE_SECONDS
        age = time.time() - (mirror.trusted_until - TRUST_SECONDS)
        return not 0 <= age < (_IDLE_FOLLOW_SECONDS if is_idle else TRUST_SECONDS / 3)


def _repeat(
    owner: "weakref.ref[StoreThreads]",
    step: Callable[[StoreThreads], float],
    wake: threading.Event | None,
    stop: threading.Event,
) -> None:
    pause = 0.0 if wake else _FOLLOW_SECONDS
    while not stop.wait(pause):
        if wake:
            wake.wait(_TICK_SECONDS)
            wake.clear()
        threads = owner()
        if threads is None or stop.is_set():
            return
        pause = step(threads)
        del threads
