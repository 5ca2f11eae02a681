"""Write transactions on the SQLite store."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from rehit.core.entry import Entry
from rehit.stores.base import Change, Purged, Removed, Written
from rehit.stores.changes.feed import FeedCodec
from rehit.stores.changes.tombstones import REMEMBER_SECONDS, Tombstones
from rehit.stores.records import Record
from rehit.stores.sqlite import parts, traces
from rehit.stores.sqlite.database import insert_rows
from rehit.stores.sqlite.schema import EVERYONE, IN_LIST, as_json, tags_text


class Placed(NamedTuple):
    """An entry on its way into a slot, with the history that eviction needs."""

    slot: int
    entry: Entry
    record: Record
    parts: str | None
    cost: float
    hits: int
    used_at: float


class Batch:
    """Collects the changes of one transaction, with the usage totals and feed rows that commit with them."""

    def __init__(self, connection: sqlite3.Connection, feed: FeedCodec) -> None:
        self.connection = connection
        self.changes: list[Change] = []
        self._feed = feed
        self._usage: defaultdict[tuple[str, str, bool], list[int]] = defaultdict(lambda: [0, 0])
        self._left_scopes: set[int] = set()

    def rows(self, columns: str, source: str, parameters: Sequence[object] = ()) -> list[Any]:
        """The rows of a query, fetched as one, so that the GIL is released once and not per row."""
        sql = f"SELECT json_group_array(json_array({columns})) FROM {source}"
        rows: list[Any] = msgspec.json.decode(self.connection.execute(sql, parameters).fetchone()[0])
        return rows

    def tombstones_since(self, when: float) -> Tombstones:
        rows = self.connection.execute("SELECT purge FROM purges WHERE at > ?", (when,))
        changes = (change for (data,) in rows for change in self._feed.decode(data))
        return Tombstones(change for change in changes if isinstance(change, Purged))

    def add_tombstone(self, purge: Purged) -> None:
        self.connection.execute("DELETE FROM purges WHERE at < ?", (purge.at - REMEMBER_SECONDS,))
        self.connection.execute("INSERT INTO purges VALUES (?, ?)", (purge.at, self._feed.encode([purge])))
        self.changes.append(purge)

    def insert(self, placed: Sequence[Placed]) -> None:
        """Write entries, whose slots differ, in place of whatever those slots hold."""
        slots = as_json([item.slot for item in placed])
        replaced = self.remove(f"id IN (SELECT entry FROM slots WHERE slot {IN_LIST})", (slots,))
        if replaced:
            keys = {item.entry.key for item in placed}
            self.changes += (gone for gone in replaced if gone.key not in keys)
        (row_id,) = self.connection.execute("SELECT coalesce(max(id), 0) FROM entries").fetchone()
        scopes: dict[tuple[object, ...], int] = {}
        entry_rows, slot_rows = [], []
        for slot, entry, (head, body, size), listed, cost, hits, used_at in placed:
            row_id += 1
            layer, pinned = entry.layer, entry.pinned
            labels = (entry.tenant, layer, entry.namespace, entry.model, tuple(entry.tags))
            scope = scopes.get(labels) or scopes.setdefault(labels, self._scope_id(*labels))
            expires = None if pinned else entry.keep_until
            entry_rows.append(
                (row_id, slot, entry.key, scope, entry.parent or None, expires, head, body, listed)
            )
            slot_rows.append((slot, row_id, scope, None if pinned else layer, size, cost, hits, used_at))
            usage = self._usage[entry.tenant, layer, pinned]
            usage[0] += 1
            usage[1] += size
            self.changes.append(Written(entry.key, layer))
        # OR FAIL spares SQLite a journal for each statement; the transaction is what rolls back.
        insert_rows(self.connection, "INSERT OR FAIL INTO entries VALUES {}", entry_rows)
        insert_rows(self.connection, "INSERT OR REPLACE INTO slots VALUES {}", slot_rows)

    def remove(self, condition: str, parameters: Sequence[object] = (), limit: int = -1) -> list[Removed]:
        """Delete the rows of `entries` that the condition matches. The caller announces them."""
        rows = self.rows(
            "e.id, e.slot, e.key, e.scope, tenant, scopes.layer, slots.layer IS NULL, coalesce(size, 0), "
            "CAST(e.parts AS TEXT)",
            f"(SELECT id, slot, key, scope, parts FROM entries WHERE {condition} LIMIT {limit}) AS e "
            "LEFT JOIN slots ON slots.slot = e.slot LEFT JOIN scopes ON scopes.id = e.scope",
            parameters,
        )
        if not rows:
            return []
        for _, _, _, scope, tenant, layer, pinned, size, _ in rows:
            self._left_scopes.add(scope)
            usage = self._usage[tenant or "", layer or "", bool(pinned)]
            usage[0] -= 1
            usage[1] -= size
        self.connection.execute(f"DELETE FROM entries WHERE id {IN_LIST}", (as_json([r[0] for r in rows]),))
        self.connection.execute(f"DELETE FROM slots WHERE slot {IN_LIST}", (as_json([r[1] for r in rows]),))
        traces.note_deleted(self.connection, "entries", (row[0] for row in rows))
        if lists := [row[8] for row in rows if row[8]]:
            parts.release(self.connection, lists)
        return [Removed(row[2], row[5] or "") for row in rows]

    def erase(self, condition: str, parameters: Sequence[object] = (), limit: int = -1) -> list[Removed]:
        """Remove entries, and the entries that describe them."""
        removed = generation = self.remove(condition, parameters, limit)
        while generation:
            generation = self.remove(f"parent {IN_LIST}", (as_json([gone.key for gone in generation]),))
            removed = removed + generation
        return removed

    def leave_free_pages_unzeroed(self) -> None:
        """For a disk with no room to log the zeroes. The pages are cut off the file afterwards."""
        self.connection.execute("INSERT OR IGNORE INTO unswept VALUES ('free pages', 0)")
        self.connection.execute("PRAGMA secure_delete = FAST")

    def usage_of(self, tenant: str | None) -> list[Any]:
        """Rows of layer, pinned, entries and bytes, as they stand in this transaction."""
        self._save_usage()
        return self.rows("layer, pinned, entries, bytes", "usage WHERE tenant = ?", (_account(tenant),))

    def finish(self) -> None:
        self._save_usage()
        execute = self.connection.execute
        if self._left_scopes:
            unused = "NOT EXISTS (SELECT 1 FROM entries WHERE scope = scopes.id)"
            execute(
                f"DELETE FROM scopes WHERE id {IN_LIST} AND {unused}", (as_json(list(self._left_scopes)),)
            )
        if self.changes:
            batch = self._feed.encode(self.changes)
            execute("INSERT INTO changes VALUES (NULL, random(), ?, ?)", (time.time(), batch))

    def _scope_id(self, tenant: str, layer: str, namespace: str, model: str, tags: tuple[str, ...]) -> int:
        labels = (tenant, layer, namespace, model, tags_text(tags))
        found = self.connection.execute(
            "SELECT id FROM scopes WHERE (tenant, layer, namespace, model, tags) = (?, ?, ?, ?, ?)",
            labels,
        ).fetchone()
        if found:
            return int(found[0])
        return (
            self.connection.execute("INSERT INTO scopes VALUES (NULL, ?, ?, ?, ?, ?)", labels).lastrowid or 0
        )

    def _save_usage(self) -> None:
        rows = [
            (_account(owner), layer, pinned, count, size)
            for (tenant, layer, pinned), (count, size) in self._usage.items()
            for owner in (tenant, None)
        ]
        insert_rows(
            self.connection,
            "INSERT INTO usage VALUES {} ON CONFLICT (tenant, layer, pinned) DO UPDATE "
            "SET entries = entries + excluded.entries, bytes = bytes + excluded.bytes",
            rows,
        )
        if shrunk := [row[0] for row in rows if row[3] < 0]:
            self.connection.execute(
                f"DELETE FROM usage WHERE tenant {IN_LIST} AND entries <= 0", (as_json(shrunk),)
            )
        self._usage.clear()


def _account(tenant: str | None) -> str:
    return EVERYONE if tenant is None else f"={tenant}"
