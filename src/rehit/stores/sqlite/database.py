"""One SQLite file that threads, forks and other processes share, and that replaces itself when damaged."""

import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from rehit.core.errors import StoreError
from rehit.stores import lifecycle
from rehit.stores.base import StoreBusyError, StoreFullError

logger = logging.getLogger("rehit")

_NUM_READERS = 4
_MAX_ROWS = 256  # of one statement
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)  # a quota, or no room for `-shm`, gives the second

# Closing any descriptor of a file drops all of this process's locks on it, SQLite's too. So a file that is
# opened beside SQLite stays open while the process has a connection to it.
_raw_files: dict[tuple[int, int] | None, BinaryIO] = {}
_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_connecting = threading.RLock()


class _Lane:
    """A connection, and the lock that gives it to one thread at a time."""

    def __init__(self, wait_seconds: float) -> None:
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        self.wait_seconds = wait_seconds

    def close(self) -> None:
        if self.connection:
            with suppress(sqlite3.Error):
                self.connection.close()
            self.connection = None


class Database:
    """Opens a SQLite file and hands out its connections.

    `prepare` makes or checks the tables, before the file is first used and after it is replaced.
    The file is not memory-mapped: a mapped file that is truncated, or whose disk fails, kills the process.
    """

    def __init__(
        self, path: Path, prepare: Callable[[sqlite3.Connection], None], pragmas: str, wait_seconds: float
    ) -> None:
        self.path = path
        self._prepare, self._pragmas = prepare, pragmas
        self._writer = _Lane(wait_seconds)
        self._readers = [_Lane(0.05) for _ in range(_NUM_READERS)]
        self._lanes = [self._writer, *self._readers]
        self._file: tuple[int, int] | None = None  # device and inode of the file that was prepared
        self._damage: str | None = None
        self._has_vanished = False
        self._unready = f"{path} is not open"
        lifecycle.on_fork(before=self._before_fork, parent=self._after_fork, child=self._after_fork)

    def read(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        if self._has_vanished:
            self.ensure_open()
        for lane in self._readers:
            if lane.lock.acquire(False):
                break
        else:
            lane.lock.acquire()
        try:
            return (lane.connection or self._connect(lane)).execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from error
        finally:
            lane.lock.release()

    @contextmanager
    def writer(self) -> Iterator[sqlite3.Connection]:
        """The writing connection, outside any transaction."""
        if self._file is None or self._damage or self._has_vanished:
            self.ensure_open()
        lane = self._writer
        if not lane.lock.acquire(timeout=lane.wait_seconds):
            raise StoreBusyError(f"{self.path} is busy")
        try:
            yield lane.connection or self._connect(lane)
        except sqlite3.Error as error:
            raise self._failure(error) from error
        finally:
            if lane.connection and lane.connection.in_transaction:
                try:
                    lane.connection.rollback()
                except sqlite3.Error:
                    lane.close()
            lane.lock.release()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.writer() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def has_vanished(self) -> bool:
        """Whether the file was deleted. Maintenance must not recreate it, or it could never be removed."""
        self._has_vanished = self._file is not None and _identity(self.path) is None
        return self._has_vanished

    def ensure_open(self) -> None:
        """Open the file, afresh if it was damaged, moved or deleted."""
        self._has_vanished = False
        if self._file and not self._damage and self._file == _identity(self.path):
            return
        with self._all_lanes():
            try:
                for is_retry in (False, True):
                    try:
                        self._reopen()
                        return
                    except sqlite3.Error as error:
                        failure = self._failure(error)
                        if is_retry or not self._damage:
                            raise failure from error
            except Exception as error:
                self._writer.close()
                self._file = None
                self._unready = (
                    f"{self.path} cannot be opened: {error}" if isinstance(error, OSError) else str(error)
                )
                if isinstance(error, OSError):
                    raise StoreError(self._unready) from error
                raise

    def raw_file(self) -> BinaryIO:
        """The file itself, unbuffered. Call this inside `writer`, and do not close it."""
        with _connecting:
            if self._file not in _raw_files:
                file = self.path.open("r+b", buffering=0)
                status = os.fstat(file.fileno())
                _raw_files.setdefault((status.st_dev, status.st_ino), file)
            if self._file not in _raw_files:
                raise StoreError(f"{self.path} was moved or deleted")
            return _raw_files[self._file]

    def close(self) -> None:
        with self._all_lanes():
            for lane in reversed(self._lanes):
                lane.close()
            with _connecting:
                in_use = {
                    other._file for other in _databases if any(lane.connection for lane in other._lanes)
                }
                for identity in _raw_files.keys() - in_use:
                    _raw_files.pop(identity).close()

    def _before_fork(self) -> None:
        # SQLite tracks file locks by process: a child of an open file would believe it held the parent's.
        for lane in self._lanes:
            lane.lock.acquire()
        for lane in reversed(self._lanes):
            lane.close()

    def _after_fork(self) -> None:
        for lane in self._lanes:
            lane.lock.release()

    def _reopen(self) -> None:
        if self._file and not self._damage and self._file == _identity(self.path):
            return  # another thread did it
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _folder_lock(self.path.parent):
            if self._damage and self._file is not None and self._file == _identity(self.path):
                self._move_aside()
            for lane in self._lanes:
                lane.close()
            self._damage = None
            if not self.path.exists():
                for suffix in ("-wal", "-shm"):  # another file's log must not be replayed into a new one
                    Path(f"{self.path}{suffix}").unlink(missing_ok=True)
                self.path.touch(mode=0o600)
            self._file = _identity(self.path)
            connection = self._connect(self._writer)
            if not connection.execute("PRAGMA page_count").fetchone()[0]:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                connection.execute("PRAGMA journal_mode = WAL")
            self._prepare(connection)

    def _move_aside(self) -> None:
        aside = f"{self.path}.damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        if os.name == "nt":  # an open file cannot be renamed there
            for lane in self._lanes:
                lane.close()
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", aside + suffix)
        logger.warning(
            "The store's file was damaged (%s). It is now %s; a new one is used.", self._damage, aside
        )

    def _connect(self, lane: _Lane) -> sqlite3.Connection:
        if self._file is None:
            raise StoreError(self._unready)
        if self._file != _identity(self.path):
            raise StoreError(f"{self.path} was moved or deleted")
        with _connecting:
            _databases.add(self)
            lane.connection = sqlite3.connect(
                f"{self.path.as_uri()}?mode=rw",
                uri=True,
                timeout=lane.wait_seconds,
                isolation_level=None,
                check_same_thread=False,
            )
        try:
            lane.connection.executescript(self._pragmas)
        except sqlite3.Error:
            lane.close()
            raise
        return lane.connection

    def _failure(self, error: sqlite3.Error) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        # A file emptied under an open connection reads as a sound database with no tables.
        if code in _DAMAGED or str(error).startswith("no such table"):
            self._damage = str(error)
        kind = StoreBusyError if code in _BUSY else StoreFullError if code in _FULL else StoreError
        return kind(f"{self.path}: {error}")

    @contextmanager
    def _all_lanes(self) -> Iterator[None]:
        with ExitStack() as held:
            for lane in self._lanes:
                held.enter_context(lane.lock)
            yield


def insert_rows(connection: sqlite3.Connection, template: str, rows: Sequence[Sequence[object]]) -> None:
    """Run `template`, whose `{}` stands for a list of VALUES, on many rows a statement.

    `executemany` gives up the GIL for every row, and beside a busy thread waits 5 ms to get it back.
    """
    start = 0
    while start < len(rows):
        count = min(_MAX_ROWS, 1 << (len(rows) - start).bit_length() - 1)  # few sizes keep statements cached
        chunk = rows[start : start + count]
        connection.execute(_with_values(template, len(chunk[0]), count), tuple(chain.from_iterable(chunk)))
        start += count


@cache
def _with_values(template: str, width: int, count: int) -> str:
    return template.format(",".join([f"({','.join('?' * width)})"] * count))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Lets one process at a time create or replace a file. After a timeout, it goes on unlocked."""
    if os.name == "nt":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.002)
            except OSError:  # a file system without locks
                break
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a fork may hold a copy of the descriptor
        os.close(descriptor)
