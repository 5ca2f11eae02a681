"""Keeps something in memory true to one kind of entry in the store."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError
from rehit.stores.base import Change, Lost, Purged, Removed, Written
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

Later = Callable[[Callable[[], object]], object]  # runs a task off the request path

_BATCH = 500
_RETRY_SECONDS = 2.0
_PATIENCE_SECONDS = 0.25


class View(Protocol):
    """What is kept in memory."""

    def reset(self, entries: Iterable[Entry]) -> None: ...

    def take(self, entries: list[Entry]) -> None: ...

    def drop(self, keys: list[str], is_purge: bool) -> None: ...


class Follower:
    def __init__(
        self, store: TieredStore, view: View, selector: Selector, prefix: str, later: Later | None
    ) -> None:
        """Follows the keys that start with `prefix`. Without `later`, only `catch_up` applies changes."""
        self._store, self._view, self._selector, self._prefix = store, view, selector, prefix
        self._later = later
        self._changes: deque[Change] = deque()
        self._own: set[str] = set()
        self._busy = threading.Lock()
        self._is_scheduled = False
        self._is_lost, self._retry_at = True, 0.0
        self._purged_at = -_RETRY_SECONDS
        self.close = store.subscribe(self._hear)

    def put(self, entry: Entry) -> bool:
        """Stores an entry that the view is given directly."""
        self._own.add(entry.key)
        is_taken = self._store.put(entry)
        if not is_taken:
            self._own.discard(entry.key)
        return is_taken

    def catch_up(self, patience_seconds: float = _PATIENCE_SECONDS) -> None:
        if (self._changes or self._is_lost) and self._busy.acquire(timeout=patience_seconds):
            try:
                self._apply()
            except Exception as error:
                log.warning("The semantic cache could not read the store: %s", error)
                self._is_lost, self._retry_at = True, time.monotonic() + _RETRY_SECONDS
            finally:
                self._busy.release()

    def _hear(self, change: Change) -> None:
        if isinstance(change, Written | Removed):
            if not change.key.startswith(self._prefix):
                return
            if isinstance(change, Written) and change.key in self._own:
                self._own.discard(change.key)
                return
        self._changes.append(change)
        if self._later and not self._is_scheduled:
            self._is_scheduled = True
            self._later(self._catch_up_later)

    def _catch_up_later(self) -> None:
        self._is_scheduled = False
        self.catch_up(patience_seconds=-1)

    def _apply(self) -> None:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        self._is_lost |= any(isinstance(change, Lost) for change in changes)
        if self._is_lost:
            if time.monotonic() >= self._retry_at:
                self._own.clear()
                entries = self._store.scan(self._selector)
                self._view.reset(entry for entry in entries if entry.key.startswith(self._prefix))
                self._is_lost = False
            return
        if any(isinstance(change, Purged) for change in changes):
            self._purged_at = time.monotonic()
            # A purge also takes puts that were still queued, and the feed never hears of those.
            queued = list(self._own)
            gone = [
                key for key, entry in zip(queued, self._store.get_many(queued), strict=True) if entry is None
            ]
            self._own.difference_update(gone)
            self._view.drop(gone, is_purge=True)
        # A purge's removals follow it in the feed, perhaps in the next batch.
        is_purge = time.monotonic() - self._purged_at < _RETRY_SECONDS
        keys = list(dict.fromkeys(change.key for change in changes if isinstance(change, Written | Removed)))
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            found = self._store.get_many(batch)  # what is there now, whatever happened in between
            if None in found and self._store.problem:
                raise StoreError(self._store.problem)
            self._view.drop([key for key, entry in zip(batch, found, strict=True) if entry is None], is_purge)
            self._view.take([entry for entry in found if entry is not None])
