"""Leases, in a file of their own: taking one never waits behind a batch of entries, nor for the disk."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from rehit.stores.sqlite.database import Database, insert_rows

_PRAGMAS = "PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 64; PRAGMA secure_delete = ON;"
_TAKE = """
INSERT INTO leases VALUES (?1, ?2, ?3 + ?4)
ON CONFLICT (name) DO UPDATE SET holder = ?2, until = ?3 + ?4 WHERE holder = ?2 OR until <= ?3
"""
# A few at a time, since whoever takes a lease waits meanwhile.
_DROP = "DELETE FROM leases WHERE name IN (SELECT name FROM leases WHERE until <= ? LIMIT 2000)"


class Leases:
    """Grants named leases that expire, so that one process at a time computes an entry."""

    def __init__(self, path: Path, clock: Callable[[], float]) -> None:
        self.database = Database(path, _prepare, _PRAGMAS, wait_seconds=0.1)
        self._clock = clock

    def take(self, name: str, holder: str, seconds: float) -> bool:
        with self.database.writer() as connection:
            return connection.execute(_TAKE, (name, holder, self._clock(), seconds)).rowcount > 0

    def release(self, leases: Sequence[tuple[str, str]]) -> None:
        with self.database.writer() as connection:
            insert_rows(connection, "DELETE FROM leases WHERE (name, holder) IN (VALUES {})", leases)

    def drop_lapsed(self) -> bool:
        """Returns whether there may be more."""
        if self.database.has_vanished() or not self.database.path.exists():
            return False
        self.database.ensure_open()
        now = self._clock()
        if not self.database.read("SELECT 1 FROM leases WHERE until <= ? LIMIT 1", (now,)):
            return False
        with self.database.writer() as connection:
            connection.execute(_DROP, (now,))
        return True


def _prepare(connection: sqlite3.Connection) -> None:
    connection.execute(
        "CREATE TABLE IF NOT EXISTS leases (name TEXT PRIMARY KEY, holder TEXT, until REAL) WITHOUT ROWID"
    )
    connection.execute("CREATE INDEX IF NOT EXISTS leases_by_end ON leases (until)")
