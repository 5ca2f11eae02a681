"""The embedded store."""

import sqlite3
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rehit.core.entry import Entry, Selector
from rehit.core.errors import ConfigError, StoreError
from rehit.stores.base import Change, Holding, Lost, StoreFullError
from rehit.stores.changes.feed import FeedCodec
from rehit.stores.identity import marks_to_add, retired_marks
from rehit.stores.options import StoreOptions
from rehit.stores.persistent import PersistentStore
from rehit.stores.records import RecordCodec
from rehit.stores.size_limit import SizeLimit
from rehit.stores.sqlite import maintenance, schema, traces
from rehit.stores.sqlite.batch import Batch, Placed
from rehit.stores.sqlite.database import Database, insert_rows
from rehit.stores.sqlite.disk import Disk
from rehit.stores.sqlite.documents import SqliteDocuments
from rehit.stores.sqlite.eviction import Evictor
from rehit.stores.sqlite.leases import Leases
from rehit.stores.sqlite.parts import Parts
from rehit.stores.sqlite.purge import Purge, erase_traces
from rehit.stores.sqlite.scan import scan_rows
from rehit.stores.sqlite.schema import IN_LIST, RECORD_COLUMNS, as_json, slot_of

_OLDEST_SQLITE = (3, 34)
_RECORDS = "FROM slots JOIN entries ON id = entry WHERE slots.slot"
_GET_ONE = f"SELECT {RECORD_COLUMNS} {_RECORDS} = ?"
_GET_MANY = f"SELECT slots.slot, {RECORD_COLUMNS} {_RECORDS} {IN_LIST}"
_NO_FILE = "0:"  # a cursor
_MAINTENANCE_SECONDS = 1.0
_SAVE_USES_SECONDS = 5.0
_MERGE_NOTES_SECONDS = 600.0


class SqliteStore(PersistentStore):
    """Keeps entries in SQLite files in one folder, which the processes of one host share."""

    is_remote = False

    def __init__(
        self,
        folder: Path,
        options: StoreOptions,
        secret: bytes,
        codec: RecordCodec,
        on_create: Callable[[], object] = lambda: None,
    ) -> None:
        """Nothing is opened until `open` or the first write. `on_create` runs before a new file is made."""
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise ConfigError(
                f"A folder store needs SQLite 3.34 or later. Python has {sqlite3.sqlite_version}"
            )
        self._options, self._clock = options, options.clock
        self._secret, self.codec, self._feed = secret, codec, FeedCodec(secret)
        self._on_create = on_create
        self._database = Database(folder / "cache.sqlite", self._prepare, schema.PRAGMAS, wait_seconds=1.0)
        self._leases = Leases(folder / "leases.sqlite", options.clock)
        self._disk, self._parts = Disk(self._database.path), Parts(secret, codec)
        self.documents = SqliteDocuments(self._database)
        self._limit = SizeLimit(self.documents, options, lambda: sum(h.bytes for h in self._held().values()))
        self._evictor = Evictor(options, self._limit)
        self._maintained_at = self._uses_saved_at = self._merged_at = time.monotonic()

    def open(self) -> None:
        try:
            self._database.ensure_open()
        except StoreFullError:
            self._disk.use_reserve()
            self._database.ensure_open()
        self._disk.keep_reserve()
        self._limit.renew()

    def get(self, key: str) -> Entry | None:
        slot = slot_of(key)
        for row in self._database.read(_GET_ONE, (slot,)):
            if entry := self._decode(key, *row):
                self._evictor.sample_use(slot, entry)
                return entry
        return None

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        if len(keys) == 1:
            return [self.get(keys[0])]
        slots = list(map(slot_of, keys))
        rows = {row[0]: row[1:] for row in self._database.read(_GET_MANY, (as_json(slots),))}
        found: list[Entry | None] = [None] * len(keys)
        for index, slot in enumerate(slots):
            if slot in rows and (entry := self._decode(keys[index], *rows[slot])):
                self._evictor.note_use(slot, entry)
                found[index] = entry
        return found

    def touch(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._evictor.note_use(slot_of(entry.key), entry)

    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        if not entries:
            return []
        encoded = list(map(self._parts.encode, entries))
        self._disk.require(sum(record.size for record, _, _ in encoded if record))
        accepted: dict[int, int] = {}  # by slot, the index of its last entry
        taken = []
        with self._batch() as batch:
            tombstones = batch.tombstones_since(min(entry.created_at for entry in entries))
            for index, (entry, (record, _, _)) in enumerate(zip(entries, encoded, strict=True)):
                largest = min(self._options.largest_entry(entry.tenant), self._limit.max_bytes)
                is_taken = record is not None and record.size <= largest
                if is_taken and tombstones.any_since(entry.created_at):
                    is_purged = tombstones.matches(entry, entry.created_at)
                    is_taken = not is_purged and _has_parent(batch, entry, accepted)
                if is_taken:
                    accepted[slot_of(entry.key)] = index
                taken.append(is_taken)
            placed = []
            for slot, index in accepted.items():
                entry, (record, parts, order) = entries[index], encoded[index]
                assert record is not None
                listed = self._parts.acquire(batch.connection, parts, order)
                placed.append(
                    Placed(slot, entry, record, listed, *self._evictor.history_for(slot, entry, record.size))
                )
            batch.insert(placed)
            self._evictor.make_room(batch, {item.entry.tenant for item in placed}, accepted)
        self._limit.note_write()
        return taken

    def rewrite(
        self, keys: Sequence[str], change: Callable[[Entry], Entry | None], at: float | None = None
    ) -> int:
        keys_by_slot = {slot_of(key): key for key in keys}
        placed: list[Placed] = []
        with self._batch() as batch:
            tombstones = None if at is None else batch.tombstones_since(at)
            query = f"SELECT slots.slot, id, {RECORD_COLUMNS}, cost, hits, used_at {_RECORDS} {IN_LIST}"
            rows = batch.connection.execute(query, (as_json(list(keys_by_slot)),)).fetchall()
            purged = []
            for slot, row_id, head, body, listed, *history in rows:
                old = self._decode(keys_by_slot[slot], head, body, listed)
                entry = old and change(old)
                if entry and tombstones and at is not None and tombstones.matches(entry, at):
                    purged.append(row_id)
                elif entry:
                    record, parts, order = self._parts.encode(entry)
                    if record:
                        listed = self._parts.acquire(batch.connection, parts, order)
                        placed.append(Placed(slot, entry, record, listed, *history))
            batch.insert(placed)
            if purged:
                batch.changes += batch.erase(f"id {IN_LIST}", (as_json(purged),))
        return len(placed)

    def delete(self, keys: Sequence[str]) -> None:
        with self._batch() as batch:
            slots = as_json(list(map(slot_of, keys)))
            batch.changes += batch.remove(f"id IN (SELECT entry FROM slots WHERE slot {IN_LIST})", (slots,))

    def purge(self, selector: Selector) -> dict[str, int]:
        return Purge(selector, self._database, self._disk, self._batch, self._clock).run()

    def scan(self, selector: Selector) -> Iterator[Entry]:
        entries = (self._decode(*row) for row in scan_rows(self._database, selector))
        return (entry for entry in entries if entry and selector.matches(entry))

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        return self._leases.take(name, holder, seconds)

    def release_many(self, leases: Sequence[tuple[str, str]]) -> None:
        self._leases.release(leases)

    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        if self._database.has_vanished():
            return _NO_FILE, [] if cursor in (None, _NO_FILE) else [Lost()]
        self._database.ensure_open()
        if cursor is not None:
            start = int(cursor.partition(":")[0])
            query = (
                "SELECT id || ':' || token, iif(id > ?1, batch, NULL) FROM changes WHERE id >= ?1 ORDER BY id"
            )
            rows = self._database.read(query, (start,))
            # The cursor's own row is gone if the feed was trimmed past it, or this is another file.
            if rows and rows[0][0] == cursor:
                return rows[-1][0], [change for _, data in rows[1:] for change in self._feed.decode(data)]
        latest = self._database.read("SELECT id || ':' || token FROM changes ORDER BY id DESC LIMIT 1")
        return latest[0][0], [] if cursor is None else [Lost()]

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        with self._database.transaction() as connection:
            add = (
                "INSERT INTO counts VALUES {} ON CONFLICT (name) DO UPDATE SET value = value + excluded.value"
            )
            insert_rows(connection, add, list(amounts.items()))

    def counts(self) -> dict[str, float]:
        return dict(self._database.read("SELECT name, coalesce(value, 0) FROM counts"))

    def holdings(self) -> dict[str, Holding]:
        deadline = time.monotonic() + _MAINTENANCE_SECONDS
        with suppress(StoreError):
            while self._expire() and time.monotonic() < deadline:
                pass
        return self._held()

    def maintain(self) -> None:
        if self._database.has_vanished():
            return
        now = time.monotonic()
        if now - self._uses_saved_at > _SAVE_USES_SECONDS:
            self._uses_saved_at = now
            self._save_uses()
        if now - self._maintained_at > _MAINTENANCE_SECONDS:
            self._maintained_at = now
            self._limit.renew()
            if self._expire():
                self._maintained_at = 0  # there may be more
            maintenance.trim_feed(self._database)
            maintenance.shrink_some(self._database, self._disk)
            self._disk.keep_reserve()
            with suppress(StoreError):
                if self._leases.drop_lapsed():
                    self._maintained_at = 0
        if now - self._merged_at > _MERGE_NOTES_SECONDS:
            self._merged_at = now
            with self._database.transaction() as connection:
                traces.merge_notes(connection)

    def retire_old_keys(self) -> None:
        with self._database.transaction() as connection:
            if self.codec.keyring:
                retired = retired_marks(schema.read_marks(connection) or {}, self.codec.keyring)
                connection.execute(f"DELETE FROM marks WHERE name {IN_LIST}", (as_json(retired),))
        while self._expire():  # a scan skips expired entries, so they still have the old key
            pass
        erase_traces(self._database, self._disk)

    def close(self) -> None:
        with suppress(StoreError):
            if not self._database.has_vanished():
                self._limit.withdraw()
                self._save_uses()
        self._database.close()
        self._leases.database.close()

    def _prepare(self, connection: sqlite3.Connection) -> None:
        def missing(marks: dict[str, str] | None) -> dict[str, str]:
            name = f"the store in {self._database.path.parent}"
            return marks_to_add(marks or {}, self._secret, self.codec.keyring, name, schema.FORMATS)

        seen = schema.read_marks(connection)  # a read first, so that a locked store still opens
        if (added := missing(seen)) or (seen and seen["format"] == "1"):
            connection.execute("BEGIN IMMEDIATE")
            if (marks := schema.read_marks(connection)) != seen:  # another process wrote them
                added = missing(marks)
            if marks is None:
                self._on_create()
                schema.create_tables(connection)
            elif marks.get("format") == "1":
                schema.migrate(connection)
            connection.executemany("INSERT INTO marks VALUES (?, ?)", added.items())
            connection.commit()

    @contextmanager
    def _batch(self) -> Iterator[Batch]:
        with self._database.transaction() as connection:
            batch = Batch(connection, self._feed)
            yield batch
            batch.finish()

    def _decode(self, key: str, head: bytes, body: bytes, parts: str | None) -> Entry | None:
        entry = self.codec.decode(key, head, body)
        if entry is None or not (self._clock() < entry.keep_until or entry.pinned):
            return None
        return entry if parts is None else self._parts.join(entry, parts, self._database.read)

    def _held(self) -> dict[str, Holding]:
        query = "SELECT layer, sum(entries), sum(bytes) FROM usage WHERE tenant = ? GROUP BY layer"
        return {layer: Holding(*held) for layer, *held in self._database.read(query, (schema.EVERYONE,))}

    def _expire(self) -> bool:
        now = self._clock()
        if not self._database.read("SELECT 1 FROM entries WHERE expires <= ? LIMIT 1", (now,)):
            return False
        with self._batch() as batch:
            batch.changes += batch.remove("expires <= ?", (now,), limit=2000)
        return True

    def _save_uses(self) -> None:
        if self._evictor.uses:
            with self._batch() as batch:
                self._evictor.save_uses(batch)


def _has_parent(batch: Batch, entry: Entry, placed: Container[int]) -> bool:
    """After a purge, a missing parent is taken to have been purged."""
    if not entry.parent or (slot := slot_of(entry.parent)) in placed:
        return True
    return bool(batch.connection.execute("SELECT 1 FROM slots WHERE slot = ?", (slot,)).fetchall())
