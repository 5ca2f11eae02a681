"""The feed follower: keeps an in-memory index in step with the entries that any process writes."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Protocol

from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError
from rehit.stores import lifecycle
from rehit.stores.base import Change, Lost, Purged, Removed, Written
from rehit.stores.changes.listeners import FollowedStore, on_change

log = logging.getLogger("rehit")

Later = Callable[[Callable[[], object]], object]  # runs a task off the request path

_BATCH = 500
_MAX_BACKLOG = 50_000  # changes that may wait for `catch_up`; after more, the view is reloaded
_RETRY_SECONDS = 2.0
_WAIT_SECONDS = 0.25


class View(Protocol):
    """The in-memory index that a follower updates."""

    def reset(self, entries: Iterable[Entry]) -> None: ...

    def take(self, entries: list[Entry]) -> None: ...

    def drop(self, keys: list[str], is_purge: bool) -> None: ...


class Follower:
    """Applies the store's changes to a view of the entries that match `selector` and start with `prefix`.

    A view only proposes keys and the store has the last word, so a late update costs a miss at most.
    Changes are applied by `catch_up`, and also in the background if `later` is given.
    """

    def __init__(
        self,
        store: FollowedStore,
        view: View,
        selector: Selector,
        prefix: str = "",
        later: Later | None = None,
    ) -> None:
        self._store, self._view, self._selector, self._prefix = store, view, selector, prefix
        self._later = later
        self._changes: deque[Change] = deque()
        self._own: set[str] = set()  # keys from `put` that the feed has not reported yet
        self._busy = threading.Lock()
        self._is_scheduled = False
        self._is_lost, self._retry_at = True, 0.0
        self._purged_at = -_RETRY_SECONDS
        self.close = on_change(store, self._queue)
        lifecycle.on_fork(child=self._reset_in_child)

    def put(self, entry: Entry) -> bool:
        """Store an entry that the caller adds to the view itself, so that it is not read back."""
        self._own.add(entry.key)
        is_taken = self._store.put(entry)
        if not is_taken:
            self._own.discard(entry.key)
        return is_taken

    def catch_up(self, wait_seconds: float = _WAIT_SECONDS, known: Container[str] = ()) -> None:
        """Apply the queued changes. Writes to `known` keys are not read back. Never raises."""
        if (self._changes or self._is_lost) and self._busy.acquire(timeout=wait_seconds):
            try:
                self._apply(known)
            except Exception as error:
                log.warning("An index could not read the store: %s", error)
                self._is_lost, self._retry_at = True, time.monotonic() + _RETRY_SECONDS
            finally:
                self._busy.release()

    def _reset_in_child(self) -> None:
        if self._busy.locked():  # another thread was updating the view at the fork
            self._busy, self._is_lost = threading.Lock(), True

    def _queue(self, change: Change) -> None:
        if isinstance(change, Written | Removed):
            if not change.key.startswith(self._prefix) or self._selector.layer not in (None, change.layer):
                return
            if isinstance(change, Written) and change.key in self._own:
                self._own.discard(change.key)
                return
        if self._later or len(self._changes) < _MAX_BACKLOG:
            self._changes.append(change)
        elif len(self._changes) == _MAX_BACKLOG:
            self._changes.append(Lost())
        if self._later and not self._is_scheduled:
            self._is_scheduled = True
            self._later(self._catch_up_later)

    def _catch_up_later(self) -> None:
        self._is_scheduled = False
        self.catch_up(wait_seconds=-1)

    def _apply(self, known: Container[str]) -> None:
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
            # A purge also removes puts that were still queued, and the feed never reports those.
            queued = list(self._own)
            gone = [
                key for key, entry in zip(queued, self._store.get_many(queued), strict=True) if entry is None
            ]
            self._own.difference_update(gone)
            self._view.drop(gone, is_purge=True)
        # A purge's removals follow it in the feed, perhaps in the next batch.
        is_purge = time.monotonic() - self._purged_at < _RETRY_SECONDS
        latest = {change.key: change for change in changes if isinstance(change, Written | Removed)}
        keys = [key for key, change in latest.items() if isinstance(change, Removed) or key not in known]
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            found = self._store.get_many(batch)  # the current state, whatever the order of the changes
            if None in found and self._store.problem:
                raise StoreError(self._store.problem)
            self._view.drop([key for key, entry in zip(batch, found, strict=True) if entry is None], is_purge)
            self._view.take([entry for entry in found if entry and self._selector.matches(entry)])
