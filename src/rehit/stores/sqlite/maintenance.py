"""Trims the feed, empties the log, and gives free space back to the disk."""

import time

from rehit.stores.changes.feed import FEED_SECONDS
from rehit.stores.sqlite.database import Database
from rehit.stores.sqlite.disk import Disk

_SPARE_PAGES = 128
_MAX_STEP_PAGES = 2048
_LOG_BYTES_PER_PAGE = 100_000  # moving a page also rewrites those that point to it


def trim_feed(database: Database) -> None:
    # The newest of the old rows stays: it is the cursor of every process that has kept up.
    query = "SELECT id FROM changes WHERE at < ? ORDER BY id DESC LIMIT 2"
    if len(old := database.read(query, (time.time() - FEED_SECONDS,))) == 2:
        with database.writer() as connection:
            connection.execute("DELETE FROM changes WHERE id < ?", old[0])


def shrink(database: Database, disk: Disk) -> None:
    while shrink_some(database, disk):
        empty_log(database)


def shrink_some(database: Database, disk: Disk) -> bool:
    """Give some free pages back, if they are many or were not zeroed. Returns whether it did."""
    ((free, total, is_unzeroed),) = database.read(
        "SELECT *, EXISTS (SELECT 1 FROM unswept WHERE tree = 'free pages') "
        "FROM pragma_freelist_count, pragma_page_count"
    )
    if free <= (0 if is_unzeroed else max(_SPARE_PAGES, total // 8)):
        return False
    num_pages = max(1, min(disk.free_bytes() // _LOG_BYTES_PER_PAGE, _MAX_STEP_PAGES))
    with database.writer() as connection:
        connection.executescript(f"PRAGMA incremental_vacuum({num_pages})")
        return bool(connection.execute("PRAGMA page_count").fetchone()[0] < total)


def empty_log(database: Database) -> None:
    """The log holds earlier versions of pages, and disk space. A long read elsewhere may keep it as it is."""
    with database.writer() as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
