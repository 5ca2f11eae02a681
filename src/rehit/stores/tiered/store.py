"""The store that every layer uses."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import time as wall_clock

import msgspec

from rehit.core.counters import Counters
from rehit.core.entry import Entry, Selector
from rehit.stores import lifecycle
from rehit.stores.base import Change, Holding, Purged, Store, StoreBusyError
from rehit.stores.changes.tombstones import with_tags
from rehit.stores.documents import Documents, EntryDocuments
from rehit.stores.history.history import History
from rehit.stores.options import StoreOptions
from rehit.stores.persistent import PersistentStore
from rehit.stores.records import RecordCodec
from rehit.stores.tiered.health import Health
from rehit.stores.tiered.mirror import Mirror
from rehit.stores.tiered.purge import purge_everywhere
from rehit.stores.tiered.read_batching import ReadBatcher
from rehit.stores.tiered.threads import StoreThreads
from rehit.stores.tiered.writer import BUSY_RETRY_SECONDS, Writer, retry_busy

_MAX_BACKLOG_BYTES = 128_000_000  # with more than this queued, a put waits for the store
_MAX_OUTAGE_BYTES = 32_000_000  # with more than this queued for a failing store, puts are dropped


class TieredStore(Store):
    """Puts a memory tier in front of another store, and writes to that store in background batches.

    A put is visible in this process at once. Gets, puts, tags and leases never raise: a failure is a miss,
    and shows in `problem`. Purges, pins, deletes and scans go straight to the store, and may raise.
    """

    def __init__(
        self,
        backing: Store,
        options: StoreOptions,
        secret: bytes,
        codec: RecordCodec | None = None,
        folder: Path | None = None,
    ) -> None:
        self.backing, self.options, self.secret, self.folder = backing, options, secret, folder
        self.codec = codec or RecordCodec()
        self.clock = options.clock
        self.counters = Counters()
        self.documents = _documents_of(backing, self.clock)
        self.is_remote, self.is_shared = backing.is_remote, backing.is_shared
        self.history = History(self.counters, self.documents, self.codec, self.clock)
        self._health = Health(self.counters)
        self._mirror = Mirror(backing, options, self._health)
        self._writer = Writer(backing, self._mirror, self.counters, self.history, self._health)
        self._hot, self._note_use = self._mirror.tier.entries, self._writer.used.append
        # A batch must be small beside the store, or writing it would evict recently used entries.
        self._backlog_bytes = min(_MAX_BACKLOG_BYTES, options.max_bytes // 8)
        self._read_batcher = ReadBatcher()
        self._threads = StoreThreads(backing, self._mirror, self._writer, self._health)
        self._threads.subscribe(self.history.note_change)
        self._writes_through = lifecycle.may_exit_abruptly()
        lifecycle.on_fork(child=self._reset_in_child)
        lifecycle.follow_exit(self)
        self._catch_up()

    @property
    def problem(self) -> str | None:
        """Why the store is degraded, or None."""
        return next(iter(self._health.problems.copy().values()), None)

    def subscribe(self, listener: Callable[[Change], None]) -> Callable[[], None]:
        """Call the listener with every change, in order, from any thread. Returns the unsubscribe function.

        The listener must be quick, and must not wait for a lock that is held around `purge` or `flush`.
        """
        return self._threads.subscribe(listener)

    def peek(self, key: str) -> Entry | None:
        """The entry if the memory tier has it. This counts as a use."""
        entry = self._hot.get(key)
        if entry is None or wall_clock() > self._mirror.trusted_until:
            return None
        if self.clock() >= entry.keep_until and not entry.pinned:
            return None
        try:
            self._hot.move_to_end(key)
        except KeyError:
            return None
        self._note_use(entry)
        return entry

    def get(self, key: str) -> Entry | None:
        mirror = self._mirror
        if key in self._hot or key in mirror.pending or wall_clock() > mirror.trusted_until or self.is_remote:
            return self.get_many((key,))[0]
        version = mirror.version
        try:
            entry = self.backing.get(key)
        except Exception as error:
            self._health.failed("read", error)
            return None
        if entry and self.options.memory_bytes:
            mirror.promote((entry,), version)
        return entry

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        mirror = self._mirror
        if wall_clock() > mirror.trusted_until and not self._catch_up():
            return [None] * len(keys)
        version = mirror.version
        found = list(map(self._held, keys))
        missing = [key for key, entry in zip(keys, found, strict=True) if entry is None]
        if not missing:
            return found
        try:
            read = self.backing.get_many(missing)
        except Exception as error:
            self._health.failed("read", error)
            return found
        if self.options.memory_bytes and any(read):
            mirror.promote(read, version)
        if len(missing) == len(keys):
            return read
        rest = iter(read)
        return [entry or next(rest) for entry in found]

    async def aget_many(self, keys: Sequence[str]) -> list[Entry | None]:
        if not self.is_remote:
            return self.get_many(keys)
        if wall_clock() <= self._mirror.trusted_until:
            pending = self._mirror.pending
            if all(key in self._hot or key in pending for key in keys) and all(
                found := list(map(self._held, keys))
            ):
                return found
        elif "feed" in self._health.problems:
            return [None] * len(keys)
        return await self._read_batcher.read(self.get_many, keys)

    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        if self._mirror.pending_bytes > self._backlog_bytes and not self._cannot_write():
            self._writer.try_write()
            self._mirror.follow(0)
        mirror, largest_entry = self._mirror, self.options.largest_entry
        is_failing = bool(self._health.problems) and self._cannot_write()
        taken = []
        with mirror.lock:
            for entry in entries:
                is_taken = not (
                    entry.size > largest_entry(entry.tenant)
                    or (is_failing and mirror.pending_bytes + entry.size > _MAX_OUTAGE_BYTES)
                    or mirror.tombstones.matches(entry, entry.created_at)
                )
                if is_taken:
                    mirror.add(entry)
                taken.append(is_taken)
        self._queued()
        return taken

    async def aput_many(self, entries: Sequence[Entry]) -> list[bool]:
        if self._writes_through or self._mirror.pending_bytes > self._backlog_bytes:
            return await asyncio.to_thread(self.put_many, entries)
        return self.put_many(entries)

    def restore(self, entries: Sequence[Entry]) -> list[bool]:
        """Write imported entries now, even those that an earlier purge matches. May raise."""
        retry_busy(self._writer.write)
        taken = retry_busy(lambda: self.backing.put_many(entries))
        now = self.clock()
        refused = [entry for entry, is_taken in zip(entries, taken, strict=True) if not is_taken]
        renewed = [msgspec.structs.replace(entry, created_at=now) for entry in refused]
        second = iter(retry_busy(lambda: self.backing.put_many(renewed)))
        self._sync()
        return [is_taken or next(second) for is_taken in taken]

    def add_tags(self, keys: Sequence[str], tags: Sequence[str], at: float | None = None) -> None:
        mirror = self._mirror
        changed = []
        with mirror.lock:
            for key in keys:
                entry = mirror.pending.get(key) or self._hot.get(key)
                tagged = entry and with_tags(entry, tags)
                if entry and tagged is entry:
                    continue
                changed.append(key)
                if tagged and key in mirror.pending:
                    mirror.pending[key] = tagged
                if tagged and key in self._hot:
                    mirror.tier.add(tagged)
        if changed and tags:
            self._writer.retags.append((changed, tuple(tags), self.clock() if at is None else at))
            self._queued()

    def touch(self, entries: Sequence[Entry]) -> None:
        """Queue a use of each entry. The store gets them in this order, after the puts queued so far."""
        self._writer.touched.extend(entries)
        self._queued()

    def set_pinned(self, key: str, pinned: bool) -> bool:
        retry_busy(self._writer.write)
        found = retry_busy(lambda: self.backing.set_pinned(key, pinned))
        self._mirror.forget([key])
        self._sync()
        return found

    def delete(self, keys: Sequence[str]) -> None:
        with self._writer.lock:
            with self._mirror.lock:
                for key in keys:
                    self._mirror.unqueue(key)
            try:
                retry_busy(lambda: self.backing.delete(keys))
            finally:
                self._mirror.forget(keys)

    def purge(self, selector: Selector) -> dict[str, int]:
        """This process's listeners have been told of the purge by the time this returns."""
        try:
            purge = Purged(selector, self.clock())
            return purge_everywhere(purge, self.backing, self.history, self._writer, self._mirror)
        finally:
            self._threads.deliver()

    def scan(self, selector: Selector) -> Iterator[Entry]:
        self._write_if_able()
        return self.backing.scan(selector)

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        try:
            if (name, holder) in self._writer.releases:
                self._write_if_able()  # or the queued release would end the new lease
            return self.backing.lease(name, holder, seconds)
        except StoreBusyError:
            return True
        except Exception as error:
            self._health.failed("lease", error)
            return True

    async def alease(self, name: str, holder: str, seconds: float) -> bool:
        if self.is_remote:
            return "feed" in self._health.problems or await asyncio.to_thread(
                self.lease, name, holder, seconds
            )
        return self.lease(name, holder, seconds)

    def release(self, name: str, holder: str) -> None:
        """Takes effect once this process's earlier puts are in the store."""
        self._writer.releases.append((name, holder))
        self._write_if_able()

    async def arelease(self, name: str, holder: str) -> None:
        """Queue the release without waiting for it."""
        self._writer.releases.append((name, holder))
        self._queued()

    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        self._write_if_able()
        return self.backing.changes(cursor)

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        self.backing.add_counts(amounts)

    def counts(self) -> dict[str, float]:
        """The counts of all processes or, while the store fails, of this process only."""
        with self._writer.counting:
            try:
                totals = self.backing.counts()
            except Exception as error:
                self._health.failed("read", error)
                return dict(self.counters.values.copy())
            for name, amount in self.counters.unsaved().items():
                totals[name] = totals.get(name, 0) + amount
        return totals

    def holdings(self) -> dict[str, Holding]:
        self._write_if_able()
        return self.backing.holdings()

    def flush(self) -> None:
        """Write what is queued, and read other processes' changes. Never raises."""
        self._writer.try_write(BUSY_RETRY_SECONDS)
        self._writer.save_counts()
        self._sync()

    def close(self) -> None:
        self._threads.stop()
        self._writes_through = True
        self._writer.try_write(BUSY_RETRY_SECONDS)
        self._writer.save_counts()
        self._threads.join()
        self.backing.close()

    def __enter__(self) -> "TieredStore":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # The collector may run in a thread that holds one of this store's locks, so another one closes.
        if hasattr(self, "_threads") and not self._threads.is_stopped:
            self._threads.stop()
            lifecycle.finish_in_thread(self.close)

    def before_exit(self) -> None:
        if not self._threads.is_stopped:
            self.close()

    def _reset_in_child(self) -> None:
        self._mirror.reset_in_child()
        self._writer.reset_in_child()
        self._threads.reset()
        self._writes_through = True  # a child usually ends with os._exit, which runs no handlers

    def _held(self, key: str) -> Entry | None:
        entry = self._mirror.pending.get(key)
        if entry is None:
            return self.peek(key) if key in self._hot else None
        if not entry.is_kept(self.clock()) or entry.created_at < self._mirror.lost_at:
            return None
        self._note_use(entry)
        return self._hot.get(key, entry)

    def _cannot_write(self) -> bool:
        return "write" in self._health.problems or "feed" in self._health.problems

    def _write_if_able(self) -> None:
        if not self._cannot_write():
            self._writer.try_write()

    def _queued(self) -> None:
        if self._writes_through and not self._cannot_write():
            self._writer.try_write(BUSY_RETRY_SECONDS)
        self._threads.wake()

    def _catch_up(self) -> bool:
        """Read the feed now, because the watcher is behind, as after a pause or a fork."""
        self._threads.start()
        self._mirror.wanted_at = time.monotonic()
        return "feed" not in self._health.problems and self._mirror.follow(0.25)

    def _sync(self) -> None:
        self._mirror.follow()
        self._threads.deliver()


def _documents_of(backing: Store, clock: Callable[[], float]) -> Documents:
    if isinstance(backing, PersistentStore):
        return backing.documents
    return EntryDocuments(backing, clock) if backing.is_shared else Documents()
