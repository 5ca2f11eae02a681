"""Keeps enough of the disk free for a purge, which must write before it can give space back."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from rehit.stores.base import StoreFullError

_RESERVE_BYTES = 400_000  # the log of one small transaction, twice over


class Disk:
    """Measures the free space beside a SQLite file, and holds some in the file `reserve`."""

    def __init__(self, database_path: Path) -> None:
        self._path, self._reserve = database_path, database_path.with_name("reserve")

    def free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self._path.parent).free
        except OSError:
            return 2**62  # unknown: the write itself will tell

    def require(self, num_bytes: int) -> None:
        """A write goes to the log and then to the file. A log that cannot be emptied would block purges."""
        free = self.free_bytes()
        if free < 2 * num_bytes + 100_000_000:
            with suppress(OSError):
                free -= os.path.getsize(f"{self._path}-wal")
            if free < 2 * num_bytes + _RESERVE_BYTES:
                raise StoreFullError(f"{self._path}: the disk is full")

    def keep_reserve(self) -> None:
        if not self._reserve.exists() and self.free_bytes() > 8 * _RESERVE_BYTES:
            with suppress(OSError):
                self._reserve.touch(mode=0o600)
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # a file system may not store zeros

    def use_reserve(self) -> None:
        with suppress(OSError):
            self._reserve.unlink()
