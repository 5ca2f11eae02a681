"""The embedded store."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError
from rehit.stores.base import Change, Holding, Lost, Purged, Removed
from rehit.stores.changes.feed import FeedCodec, removals
from rehit.stores.identity import marks_to_add, retired_marks
from rehit.stores.options import StoreOptions
from rehit.stores.persistent import PersistentStore
from rehit.stores.records import RecordCodec
from rehit.stores.sqlite import maintenance, schema
from rehit.stores.sqlite.batch import IN_LIST, Batch, Placed
from rehit.stores.sqlite.database import Database, insert_rows
from rehit.stores.sqlite.eviction import Evictor
from rehit.stores.sqlite.leases import Leases
from rehit.stores.sqlite.schema import as_json, slot_of

_RECORDS = "FROM slots JOIN entries ON id = entry WHERE slots.slot"
_BYTES = "CAST(head AS BLOB), CAST(body AS BLOB)"  # whatever damage has made of them
_GET_ONE = f"SELECT slots.slot, {_BYTES} {_RECORDS} = ?"
_GET_MANY = f"SELECT slots.slot, {_BYTES} {_RECORDS} {IN_LIST}"
_NO_FILE = "0:"  # a cursor
_SCAN_ROWS = 200
_PURGE_ROWS = 25_000
_MAINTENANCE_SECONDS = 1.0
_SAVE_USES_SECONDS = 5.0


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
        self._options, self._clock = options, options.clock
        self._secret, self.codec, self._feed = secret, codec, FeedCodec(secret)
        self._on_create = on_create
        self._database = Database(folder / "cache.sqlite", self._prepare, schema.PRAGMAS, wait_seconds=1.0)
        self._leases = Leases(folder / "leases.sqlite", options.clock)
        self._evictor = Evictor(options)
        self._maintained_at = self._uses_saved_at = time.monotonic()

    def open(self) -> None:
        self._database.ensure_open()

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        slots = list(map(slot_of, keys))
        if len(slots) == 1:
            rows = self._database.read(_GET_ONE, slots)
        else:
            rows = self._database.read(_GET_MANY, (as_json(slots),))
        records, now = {row[0]: row for row in rows}, self._clock()
        found: list[Entry | None] = [None] * len(keys)
        for index, slot in enumerate(slots):
            row = records.get(slot)
            if row and (entry := self.codec.decode(keys[index], row[1], row[2])) and entry.is_kept(now):
                self._evictor.note_use(slot, entry)
                found[index] = entry
        return found

    def touch(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._evictor.note_use(slot_of(entry.key), entry)

    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        if not entries:
            return []
        records = list(map(self.codec.encode, entries))
        placed: dict[int, Placed] = {}
        taken = []
        with self._batch() as batch:
            tombstones = batch.tombstones_since(min(entry.created_at for entry in entries))
            for entry, record in zip(entries, records, strict=True):
                is_taken = record is not None and record.size <= self._options.largest_entry(entry.tenant)
                if is_taken and tombstones.any_since(entry.created_at):
                    is_taken = not tombstones.matches(entry, entry.created_at) and _has_parent(
                        batch, entry, placed
                    )
                if is_taken and record:
                    slot = slot_of(entry.key)
                    placed[slot] = (slot, entry, record, *self._evictor.history_for(slot, entry, record.size))
                taken.append(is_taken)
            batch.insert(list(placed.values()))
            self._evictor.make_room(batch, {item[1].tenant for item in placed.values()}, placed)
        return taken

    def rewrite(
        self, keys: Sequence[str], change: Callable[[Entry], Entry | None], at: float | None = None
    ) -> int:
        keys_by_slot = {slot_of(key): key for key in keys}
        placed: list[Placed] = []
        with self._batch() as batch:
            tombstones = None if at is None else batch.tombstones_since(at)
            query = f"SELECT slots.slot, id, {_BYTES}, cost, hits, used_at {_RECORDS} {IN_LIST}"
            rows = batch.connection.execute(query, (as_json(list(keys_by_slot)),)).fetchall()
            purged = []
            for slot, row_id, head, body, cost, hits, used_at in rows:
                old = self.codec.decode(keys_by_slot[slot], head, body)
                entry = change(old) if old and old.is_kept(self._clock()) else None
                if entry and tombstones and at is not None and tombstones.matches(entry, at):
                    purged.append(row_id)
                elif entry and (record := self.codec.encode(entry)):
                    placed.append((slot, entry, record, cost, hits, used_at))
            batch.insert(placed)
            if purged:
                batch.changes += batch.erase(f"id {IN_LIST}", (as_json(purged),))
        return len(placed)

    def delete(self, keys: Sequence[str]) -> None:
        with self._batch() as batch:
            slots = as_json(list(map(slot_of, keys)))
            batch.changes += batch.remove(f"id IN (SELECT entry FROM slots WHERE slot {IN_LIST})", (slots,))

    def purge(self, selector: Selector) -> dict[str, int]:
        self._database.ensure_open()
        condition, parameters = schema.condition_for(selector)
        removed: list[Removed] = []
        with self._batch() as batch:
            now = self._clock()
            batch.add_tombstone(Purged(selector, now))
            expired = batch.erase(f"{condition} AND +expires <= ?", [*parameters, now])
            while some := batch.erase(condition, parameters, _PURGE_ROWS):
                removed += some
            batch.changes += removals(removed + expired)
        maintenance.scrub(self._database, selector, bool(removed or expired))
        return dict(Counter(gone.layer for gone in removed))

    def scan(self, selector: Selector) -> Iterator[Entry]:
        condition, parameters = schema.condition_for(selector)
        query = f"SELECT json_group_array(id) FROM (SELECT id FROM entries WHERE {condition} AND id < ? {{}})"
        before = 2**63 - 1
        # The first page comes at once, for someone who is browsing. The rest is listed after it.
        for limit in (f"ORDER BY id DESC LIMIT {_SCAN_ROWS}", ""):
            ids = sorted(
                msgspec.json.decode(self._database.read(query.format(limit), [*parameters, before])[0][0])
            )
            yield from self._entries_at(ids[::-1], selector)
            if len(ids) < _SCAN_ROWS:
                return
            before = ids[0]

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
            add = "INSERT INTO counts VALUES {} ON CONFLICT DO UPDATE SET value = value + excluded.value"
            insert_rows(connection, add, list(amounts.items()))

    def counts(self) -> dict[str, float]:
        return dict(self._database.read("SELECT name, coalesce(value, 0) FROM counts"))

    def holdings(self) -> dict[str, Holding]:
        deadline = time.monotonic() + _MAINTENANCE_SECONDS
        with suppress(StoreError):
            while self._expire() and time.monotonic() < deadline:
                pass
        query = "SELECT layer, sum(entries), sum(bytes) FROM usage WHERE tenant = ? GROUP BY layer"
        return {layer: Holding(*held) for layer, *held in self._database.read(query, (schema.EVERYONE,))}

    def maintain(self) -> None:
        if self._database.has_vanished():
            return
        now = time.monotonic()
        if now - self._uses_saved_at > _SAVE_USES_SECONDS:
            self._uses_saved_at = now
            self._save_uses()
        if now - self._maintained_at > _MAINTENANCE_SECONDS:
            self._maintained_at = now
            if self._expire():
                self._maintained_at = 0  # there may be more
            maintenance.tidy(self._database)
            with suppress(StoreError):
                self._leases.drop_lapsed()

    def retire_old_keys(self) -> None:
        with self._database.transaction() as connection:
            if self.codec.keyring:
                retired = retired_marks(schema.read_marks(connection) or {}, self.codec.keyring)
                connection.execute(f"DELETE FROM marks WHERE name {IN_LIST}", (as_json(retired),))
        while self._expire():  # a scan skips expired entries, so they still have the old key
            pass
        maintenance.warn_of_damaged_files(self._database, "Encryption")
        maintenance.rebuild(self._database)

    def close(self) -> None:
        with suppress(StoreError):
            if not self._database.has_vanished():
                self._save_uses()
        self._database.close()
        self._leases.database.close()

    def _prepare(self, connection: sqlite3.Connection) -> None:
        def missing(marks: dict[str, str] | None) -> dict[str, str]:
            name = f"the store in {self._database.path.parent}"
            return marks_to_add(marks or {}, self._secret, self.codec.keyring, name)

        seen = schema.read_marks(connection)  # a read first, so that a locked store still opens
        if added := missing(seen):
            connection.execute("BEGIN IMMEDIATE")
            if (marks := schema.read_marks(connection)) != seen:  # another process wrote them
                added = missing(marks)
            if marks is None:
                self._on_create()
                schema.create_tables(connection)
            connection.executemany("INSERT INTO marks VALUES (?, ?)", added.items())
            connection.commit()

    @contextmanager
    def _batch(self) -> Iterator[Batch]:
        with self._database.transaction() as connection:
            batch = Batch(connection, self._feed)
            yield batch
            batch.finish()

    def _entries_at(self, ids: list[int], selector: Selector) -> Iterator[Entry]:
        query = f"SELECT key, {_BYTES} FROM entries WHERE id {IN_LIST} ORDER BY id DESC"
        start, count = 0, 8
        while start < len(ids):
            rows = self._database.read(query, (as_json(ids[start : start + count]),))
            start += count
            largest = max((len(row[2] or b"") for row in rows), default=0)
            count = max(1, min(2 * count, _SCAN_ROWS, 16_000_000 // (largest + 1)))
            for key, head, body in rows:
                entry = self.codec.decode(key, head, body)
                if entry and entry.is_kept(self._clock()) and selector.matches(entry):
                    yield entry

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


def _has_parent(batch: Batch, entry: Entry, placed: Mapping[int, Placed]) -> bool:
    """After a purge, a missing parent is taken to have been purged."""
    if not entry.parent or (slot := slot_of(entry.parent)) in placed:
        return True
    return bool(batch.connection.execute("SELECT 1 FROM slots WHERE slot = ?", (slot,)).fetchall())
