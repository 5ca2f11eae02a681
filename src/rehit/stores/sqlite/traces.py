"""Clears the stray copies of rows that SQLite leaves inside pages that are still in use.

`secure_delete` zeroes a deleted row. But when a deletion makes SQLite repack the neighbouring pages, old
copies of their rows stay in each page's unallocated region, and outlive the rows. Only VACUUM clears those,
by rewriting the whole file. So deletions are noted, and an erasure zeroes that region in the pages around
them. SQLite never reads the region; see "B-tree Pages" in https://www.sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import struct
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from rehit.core.errors import StoreError
from rehit.stores.sqlite.database import Database, insert_rows

_BLOCK_ROWS = 64  # deletions are noted by blocks of this many ids
_REACH_PAGES = 8  # a repacking spans three pages, whose rows later deletions can spread over a few more
_NOTED_TREES = ("entries", "parts")
_LABEL_TREES = ("scopes", "sqlite_autoindex_scopes_1", "usage", "documents")  # small, so swept whole
_INTERIOR_TABLE, _INTERIOR_KINDS, _LEAF_KINDS = 5, (2, 5), (10, 13)
_LAST_ID = 2**63
_MAX_DEPTH = 20
_PATIENCE_SECONDS = 5.0


def note_deleted(connection: sqlite3.Connection, tree: str, ids: Iterable[int]) -> None:
    blocks = {row_id // _BLOCK_ROWS for row_id in ids}
    insert_rows(connection, "INSERT OR IGNORE INTO unswept VALUES {}", [(tree, block) for block in blocks])


def merge_notes(connection: sqlite3.Connection) -> None:
    """Keep the notes in proportion to the store: an empty block lies in the same page as the next one."""
    for tree in _NOTED_TREES:
        connection.execute(
            "DELETE FROM unswept WHERE tree = ?1 "
            "AND block + 1 IN (SELECT block FROM unswept WHERE tree = ?1) "
            f"AND NOT EXISTS (SELECT 1 FROM {tree} WHERE id >= block * ?2 AND id < (block + 1) * ?2)",
            (tree, _BLOCK_ROWS),
        )


def sweep(database: Database) -> None:
    """Empty the log, and clear the pages around every deletion since the last sweep."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with database.writer() as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            connection.execute("BEGIN IMMEDIATE")
            # With the log empty and the write lock held, the file is current and no one else writes to it.
            if not os.path.getsize(f"{database.path}-wal"):
                _sweep_locked(connection, database.raw_file())
                # Any commit makes other connections drop their cached pages, which still hold the copies.
                connection.execute("DELETE FROM unswept")
                connection.execute("INSERT INTO unswept VALUES ('entries', 0)")
                connection.commit()
                connection.execute("PRAGMA shrink_memory")
                return
        time.sleep(0.02)
    raise StoreError("another process is in the middle of a long read")


def _sweep_locked(connection: sqlite3.Connection, file: BinaryIO) -> None:
    roots = dict(connection.execute("SELECT name, rootpage FROM sqlite_master"))
    pages = _Pages(file, connection.execute("PRAGMA page_size").fetchone()[0])
    noted = connection.execute("SELECT tree, block FROM unswept").fetchall()
    is_all_noted = ("everything", 0) in noted
    for name in _LABEL_TREES:
        pages.sweep(roots[name], None)
    for name in _NOTED_TREES:
        pages.sweep(roots[name], None if is_all_noted else [block for tree, block in noted if tree == name])
    os.fsync(file.fileno())


class _Pages:
    def __init__(self, file: BinaryIO, page_bytes: int) -> None:
        self._file, self._page_bytes = file, page_bytes

    def sweep(self, root: int, blocks: Sequence[int] | None) -> None:
        """Go down a tree level by level, through the pages near the blocks, or through all."""
        level = [(root, _LAST_ID)]  # pages, each with the highest id that it may hold
        for _ in range(_MAX_DEPTH):
            level = [child for number, last_id in level for child in _children(self._clear(number), last_id)]
            if not level:
                return
            if blocks is not None:
                reach = _REACH_PAGES if self._clear(level[0][0])[0] in _LEAF_KINDS else 1
                level = _near(level, blocks, reach)
        raise StoreError("the file is damaged")

    def _clear(self, number: int) -> bytes:
        offset = (number - 1) * self._page_bytes
        self._file.seek(offset)
        page = self._file.read(self._page_bytes)
        if len(page) < self._page_bytes or page[0] not in _INTERIOR_KINDS + _LEAF_KINDS:
            raise StoreError("the file is damaged")
        num_cells, end = struct.unpack_from(">HH", page, 3)
        start = (8 if page[0] in _LEAF_KINDS else 12) + 2 * num_cells
        if page[start:end] != bytes(length := len(page[start:end])):
            self._file.seek(offset + start)
            self._file.write(bytes(length))
        return page


def _children(page: bytes, last_id: int) -> list[tuple[int, int]]:
    if page[0] in _LEAF_KINDS:
        return []
    cells = struct.unpack_from(f">{int.from_bytes(page[3:5])}H", page, 12)
    is_table = page[0] == _INTERIOR_TABLE
    left = [(int.from_bytes(page[at : at + 4]), _varint(page, at + 4) if is_table else 0) for at in cells]
    return [*left, (int.from_bytes(page[8:12]), last_id)]


def _varint(page: bytes, at: int) -> int:
    value = 0
    for byte in page[at : at + 8]:
        value = value << 7 | byte & 0x7F
        if byte < 0x80:
            break
    return value


def _near(level: list[tuple[int, int]], blocks: Sequence[int], reach: int) -> list[tuple[int, int]]:
    last_ids = [last_id for _, last_id in level]
    positions: set[int] = set()
    for block in blocks:
        first, last = (bisect_left(last_ids, edge * _BLOCK_ROWS) for edge in (block, block + 1))
        positions.update(range(max(first - reach, 0), min(last + reach + 1, len(level))))
    return [level[position] for position in sorted(positions)]
