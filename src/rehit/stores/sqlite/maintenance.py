"""Gives free space back to the disk, and clears what a purge removed out of the files."""

import logging
import time
from contextlib import suppress

from rehit.core.entry import Selector
from rehit.core.errors import StoreError
from rehit.stores.changes.feed import FEED_SECONDS
from rehit.stores.sqlite.database import Database

logger = logging.getLogger("rehit")

_SPARE_PAGES = 128
_CHECKPOINT_ATTEMPTS = 5


def tidy(database: Database) -> None:
    # The newest of the old rows stays: it is the cursor of every process that has kept up.
    query = "SELECT id FROM changes WHERE at < ? ORDER BY id DESC LIMIT 2"
    if len(old := database.read(query, (time.time() - FEED_SECONDS,))) == 2:
        with database.writer() as connection:
            connection.execute("DELETE FROM changes WHERE id < ?", old[0])
    ((free, total),) = database.read("SELECT * FROM pragma_freelist_count, pragma_page_count")
    if free > max(_SPARE_PAGES, total // 8):
        with database.writer() as connection:
            connection.executescript("PRAGMA incremental_vacuum(2048)")


def scrub(database: Database, selector: Selector, removed_any: bool) -> None:
    """Deleting zeroes an entry's pages, but the log holds their earlier versions until it is emptied."""
    if not selector.is_erasure:
        if removed_any:
            with suppress(StoreError):
                _empty_log(database, attempts=1)
        return
    warn_of_damaged_files(database, "Erasure")
    try:
        rebuild(database)
    except StoreError as error:
        raise StoreError(
            f"The entries are purged, but traces may be left on disk: {error}. Purge again"
        ) from error


def warn_of_damaged_files(database: Database, action: str) -> None:
    for damaged in database.path.parent.glob(f"{database.path.name}.damaged-*"):
        logger.warning("%s does not reach %s, which may hold the same data. Delete it.", action, damaged)


def rebuild(database: Database) -> None:
    """When SQLite moves rows between pages it can leave copies in their unused space. VACUUM leaves none."""
    with database.writer() as connection:
        connection.execute("PRAGMA temp_store = FILE")
        try:
            connection.execute("VACUUM")
        finally:
            connection.execute("PRAGMA temp_store = MEMORY")
    _empty_log(database, _CHECKPOINT_ATTEMPTS)


def _empty_log(database: Database, attempts: int) -> None:
    for _ in range(attempts):
        with database.writer() as connection:
            if not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return
        time.sleep(0.05)
    raise StoreError("another process is in the middle of a long read")
