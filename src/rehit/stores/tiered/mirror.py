"""One process's copy of a store. docs/architecture.md explains how it stays consistent."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry, Selector
from rehit.stores.base import Change, Lost, Purged, Store, Written
from rehit.stores.changes.tombstones import Tombstones
from rehit.stores.options import StoreOptions
from rehit.stores.persistent import PersistentStore
from rehit.stores.tiered.health import Health
from rehit.stores.tiered.memory_tier import MemoryTier

# The memory tier is used only this long after the feed was read, so a purge takes effect within a second.
TRUST_SECONDS = 0.8

_MAX_UNDELIVERED = 500_000
_CLOCK_JITTER_SECONDS = 0.05
_REPEAT_SECONDS = 600.0


class Mirror:
    """Holds the memory tier and the unwritten puts, and applies the change feed to both."""

    def __init__(self, backing: Store, options: StoreOptions, health: Health) -> None:
        self.lock = threading.Lock()  # guards the tier, `pending` and `version`; never held during I/O
        self.tier = MemoryTier(min(options.memory_bytes, options.max_bytes))
        self.pending: dict[str, Entry] = {}  # in the order of their puts
        self.pending_bytes = 0
        self.version = 0  # rises whenever an entry that was read earlier may have become outdated
        self.trusted_until = 0.0
        # When the feed last had a gap, which may hide a purge. Older puts are served only once stored.
        self.lost_at = 0.0
        self.tombstones = Tombstones()
        self.undelivered: deque[Change] = deque()
        self.echoes: set[str] = set()  # this process's writes that the feed has not reported yet
        self._backing, self._health, self._clock = backing, health, options.clock
        self._following = threading.Lock()
        self._cursor: str | None = None
        self._has_failed = False
        self.wanted_at = float("-inf")  # when a read last relied on the feed, by the monotonic clock
        self.purges_to_repeat: deque[Selector] = deque()
        self._clock_reading = (self._clock(), time.monotonic())
        self._stepped_back_from = float("-inf")
        self._repeated: BoundedMap[Selector, float] = BoundedMap(1000)

    def add(self, entry: Entry) -> None:
        """Queue a put. The caller holds the lock."""
        self.unqueue(entry.key)
        self.pending[entry.key] = entry
        self.pending_bytes += entry.size
        if entry.created_at >= self.lost_at:
            self.tier.add(entry)
        else:
            self.tier.drop(entry.key)
        self.version += 1

    def unqueue(self, key: str) -> None:
        """Cancel a queued put. The caller holds the lock."""
        if old := self.pending.pop(key, None):
            self.pending_bytes -= old.size

    def forget(self, keys: Iterable[str]) -> None:
        with self.lock:
            for key in keys:
                self.tier.drop(key)
            self.version += 1

    def promote(self, entries: Sequence[Entry | None], version: int) -> None:
        with self.lock:
            if version == self.version:
                for entry in entries:
                    if entry:
                        self.tier.add(entry)

    def follow(self, wait_seconds: float = -1) -> bool:
        """Read the feed and apply it. False if that failed, or another thread kept it busy too long."""
        if not self._following.acquire(timeout=wait_seconds):
            return False
        try:
            began = time.time()
            try:
                cursor, changes = self._backing.changes(self._cursor)
            except Exception as error:
                self._health.failed("feed", error)
                self._has_failed = True
                return False
            if self._cursor is None and self._has_failed:
                changes = [Lost()]  # whatever was loaded before the store came up is incomplete
            self._cursor = cursor
            self.apply(changes)
            self.trusted_until = began + TRUST_SECONDS
            self._health.worked("feed")
            return True
        finally:
            self._following.release()

    def has_no_news(self) -> bool:
        """Whether reading the feed would bring nothing, as far as the store can tell for free."""
        self._watch_clock()
        backing, cursor = self._backing, self._cursor
        return isinstance(backing, PersistentStore) and cursor is not None and backing.has_no_news(cursor)

    def apply(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        self._watch_clock()
        changes = [self._dated(change) if isinstance(change, Purged) else change for change in changes]
        with self.lock:
            for change in changes:
                if isinstance(change, Purged):
                    self._apply_purge(change)
                elif isinstance(change, Lost):
                    self.lost_at = self._clock()
                    self.tier.clear()
                    self.echoes.clear()
                elif isinstance(change, Written) and change.key in self.echoes:
                    self.echoes.remove(change.key)
                    continue
                else:
                    self.tier.drop(change.key)
                self.version += 1
        if len(self.undelivered) > _MAX_UNDELIVERED:
            self.undelivered.clear()
            self.undelivered.append(Lost())
        self.undelivered.extend(changes)

    def reset_in_child(self) -> None:
        """Another thread may have been halfway through a change at the fork. The parent writes the queue."""
        self.lock, self._following = threading.Lock(), threading.Lock()
        self.tier.clear()
        for entry in self.pending.values():
            if entry.created_at >= self.lost_at:
                self.tier.add(entry)
        self.pending.clear()
        self.pending_bytes = 0
        self.echoes.clear()
        self.trusted_until = 0.0

    def _watch_clock(self) -> None:
        (before, steady_before), now, steady = self._clock_reading, self._clock(), time.monotonic()
        self._clock_reading = (now, steady)
        if now < before - _CLOCK_JITTER_SECONDS:
            self._stepped_back_from = max(self._stepped_back_from, before + steady - steady_before)

    def _dated(self, purge: Purged) -> Purged:
        """After the clock has stepped back, requests that began before a purge carry later times than it.

        The purge is then dated after them, and run again, for what this process wrote before it heard of it.
        """
        if purge.at >= self._stepped_back_from:
            return purge
        if time.monotonic() > self._repeated.get(purge.selector, 0.0):  # or each repeat would cause another
            self._repeated[purge.selector] = time.monotonic() + _REPEAT_SECONDS
            self.purges_to_repeat.append(purge.selector)
        return Purged(purge.selector, self._stepped_back_from)

    def _apply_purge(self, purge: Purged) -> None:
        selector = purge.selector
        self.tombstones.add(purge)
        if selector.key is not None and selector == Selector(key=selector.key):
            self.tier.drop(selector.key)  # its children follow as Removed
        else:
            for entry in filter(selector.matches, list(self.tier.entries.values())):
                self.tier.drop(entry.key)
        for entry in [e for e in self.pending.values() if e.created_at < purge.at and selector.matches(e)]:
            self.unqueue(entry.key)
            self.tier.drop(entry.key)
