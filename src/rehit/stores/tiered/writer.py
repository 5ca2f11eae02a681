"""The write-behind queue of a tiered store."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from rehit.core.counters import Counters
from rehit.core.entry import Entry
from rehit.core.errors import StoreError
from rehit.stores.base import Store, StoreBusyError
from rehit.stores.history.history import History
from rehit.stores.tiered.health import Health
from rehit.stores.tiered.mirror import Mirror

Result = TypeVar("Result")

BUSY_RETRY_SECONDS = 5.0  # how long to retry while another process has the store locked

_BATCH_ENTRIES = 2048
_BATCH_BYTES = 8_000_000  # other processes wait while a batch is written
_MAX_QUEUED = 100_000
_MAX_USES_PER_ENTRY = 8  # in one batch; more would tell an eviction policy nothing new


class Writer:
    """Writes a process's queued puts, tags, uses, lease releases and counts to the store in batches."""

    def __init__(
        self, backing: Store, mirror: Mirror, counters: Counters, history: History, health: Health
    ) -> None:
        self.lock = threading.RLock()  # one batch at a time, so that writes reach the store in order
        self.counting = threading.Lock()
        self.used: deque[Entry] = deque(maxlen=_MAX_QUEUED)
        self.touched: deque[Entry] = deque(maxlen=_MAX_QUEUED)  # uses that keep their order, after the puts
        self.retags: deque[tuple[Sequence[str], Sequence[str], float]] = deque(maxlen=_MAX_QUEUED)
        self.releases: deque[tuple[str, str]] = deque(maxlen=_MAX_QUEUED)
        self._backing, self._mirror, self._counters, self._health = backing, mirror, counters, health
        self._history = history

    def write(self) -> None:
        """Write what is queued now. Raises if the store fails; what was not written stays queued."""
        with self.lock:
            num_releases, num_retags, num_touched = len(self.releases), len(self.retags), len(self.touched)
            with self._mirror.lock:
                entries = list(self._mirror.pending.values())
            try:
                early_uses = self._pass_on_uses()
                self._write_entries(entries)
                self._backing.touch(early_uses)
                self._backing.touch([self.touched.popleft() for _ in range(num_touched)])
                self._write_tags(num_retags)
                while repeats := self._mirror.purges_to_repeat:
                    self._backing.purge(repeats[0])
                    repeats.popleft()
            except Exception as error:
                self._health.failed("write", error)
                if not isinstance(error, StoreBusyError):
                    with suppress(StoreError):
                        self._write_purged_tags()
                raise
            finally:
                # Leases are released after the puts, so that the next holder finds this holder's entry.
                self._release(num_releases)
            self._health.worked("write")

    def try_write(self, retry_seconds: float = 0) -> bool:
        """Write without raising, and retry for `retry_seconds` while the store is locked."""
        try:
            retry_busy(self.write, retry_seconds)
        except Exception:
            return False
        return True

    def save_counts(self, when_due: bool = False) -> None:
        with self.counting:
            try:
                if amounts := self._counters.unsaved():
                    self._backing.add_counts(amounts)
                    self._counters.mark_saved(amounts)
                self._history.save(when_due)
                self._health.worked("count")
            except Exception as error:
                self._health.failed("count", error)

    def reset_in_child(self) -> None:
        self.lock, self.counting = threading.RLock(), threading.Lock()
        for queue in (self.used, self.touched, self.retags, self.releases):
            queue.clear()
        self._counters.mark_saved(self._counters.unsaved())

    def _pass_on_uses(self) -> list[Entry]:
        """Report uses to the store. Returns the uses of entries that are not written yet."""
        pending, used = self._mirror.pending, self.used
        seen: dict[str, int] = {}
        written: list[Entry] = []
        unwritten: list[Entry] = []
        for entry in reversed([used.popleft() for _ in range(len(used))]):
            key = entry.key
            count = seen.get(key, 0)
            if count < _MAX_USES_PER_ENTRY:
                seen[key] = count + 1
                (unwritten if key in pending else written).append(entry)
        self._backing.touch(written[::-1])
        return unwritten[::-1]

    def _write_entries(self, entries: list[Entry]) -> None:
        start = size = 0
        for end, entry in enumerate(entries, start=1):
            size += entry.size
            if end == len(entries) or end - start >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                self._write_batch(entries[start:end])
                start, size = end, 0

    def _write_batch(self, entries: list[Entry]) -> None:
        mirror = self._mirror
        keys = [entry.key for entry in entries]
        mirror.echoes.update(keys)
        try:
            taken = self._backing.put_many(entries)
        except StoreError:
            mirror.echoes.difference_update(keys)
            raise
        except Exception as error:  # this is no outage, and retrying would block every later put
            self._health.failed("write", error)
            taken = [False] * len(entries)
        with mirror.lock:
            for entry, is_taken in zip(entries, taken, strict=True):
                if not is_taken:
                    mirror.echoes.discard(entry.key)
                    mirror.tier.drop(entry.key)
                if mirror.pending.get(entry.key) is entry:
                    mirror.unqueue(entry.key)

    def _write_tags(self, count: int) -> None:
        groups: dict[tuple[tuple[str, ...], float], list[str]] = {}
        earliest: dict[tuple[str, ...], float] = {}
        for keys, tags, at in (self.retags[index] for index in range(count)):
            # Tags added before a purge and after it must keep their own times.
            first = earliest.setdefault(tuple(tags), at)
            if self._mirror.tombstones.any_since(first):
                first = at
            groups.setdefault((tuple(tags), first), []).extend(keys)
        for (tags, at), keys in groups.items():
            try:
                self._backing.add_tags(list(dict.fromkeys(keys)), tags, at)
            except StoreError:
                raise
            except Exception as error:
                self._health.failed("write", error)
        for _ in range(count):
            self.retags.popleft()

    def _write_purged_tags(self) -> None:
        """A full store refuses new tags, but must still erase the entries that were purged by those tags."""
        tombstones = self._mirror.tombstones
        for retag in self.retags.copy():
            keys, tags, at = retag
            if tombstones.match_any_tag(tags, at):
                self._backing.add_tags(keys, tags, at)
                self._mirror.forget(keys)
                with suppress(ValueError):  # the queue may have overflowed meanwhile
                    self.retags.remove(retag)

    def _release(self, count: int) -> None:
        if leases := [self.releases.popleft() for _ in range(count)]:
            try:
                self._backing.release_many(leases)
            except Exception as error:  # the leases expire anyway
                self._health.failed("lease", error)


def retry_busy(action: Callable[[], Result], seconds: float = BUSY_RETRY_SECONDS) -> Result:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except StoreBusyError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.005)
