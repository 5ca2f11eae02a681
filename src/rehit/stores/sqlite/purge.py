"""Purges in steps that fit the free disk, and clears what was purged out of the files."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import accumulate

from rehit.core.entry import Selector
from rehit.core.errors import StoreError
from rehit.stores.base import Lost, Purged, StoreBusyError, StoreFullError
from rehit.stores.changes.feed import MAX_REMOVALS
from rehit.stores.sqlite import maintenance, traces
from rehit.stores.sqlite.batch import Batch
from rehit.stores.sqlite.database import Database
from rehit.stores.sqlite.disk import Disk
from rehit.stores.sqlite.schema import IN_LIST, as_json, condition_for
from rehit.stores.tiered.writer import retry_busy

logger = logging.getLogger("rehit")

_MAX_STEP_BYTES = 400_000_000  # of log
_ROW_BYTES = 16_000  # the log that a deletion takes besides the entry's own size


class Purge:
    """One purge. Zeroing an entry writes its size to the log, so each step is a transaction of its own."""

    def __init__(
        self,
        selector: Selector,
        database: Database,
        disk: Disk,
        begin: Callable[[], AbstractContextManager[Batch]],
        clock: Callable[[], float],
    ) -> None:
        self._selector, self._database, self._disk = selector, database, disk
        self._begin, self._clock = begin, clock
        self._step_bytes = min(disk.free_bytes() // 4, _MAX_STEP_BYTES)
        self._counts: Counter[str] = Counter()
        self._num_removed = 0
        self._has_tombstone = False
        self._zeroes = True  # False once an entry has proved larger than the free disk

    def run(self) -> dict[str, int]:
        is_done = False
        while not is_done:
            try:
                is_done = retry_busy(self._step)
            except StoreBusyError as error:
                if self._has_tombstone:  # starting again would lose the counts
                    raise StoreError(f"The purge is not complete: {error}. Purge again") from error
                raise
            except StoreFullError:
                if not self._zeroes:
                    raise
                self._disk.use_reserve()
                self._zeroes = self._step_bytes > 0
                self._step_bytes //= 16
                with suppress(StoreError):
                    maintenance.empty_log(self._database)
        if self._selector.is_erasure:
            erase_traces(self._database, self._disk)
        elif self._num_removed:
            with suppress(StoreError):
                maintenance.shrink(self._database, self._disk)
                maintenance.empty_log(self._database)
                if self._selector.key is None:  # programs purge single keys too often to wait for this
                    traces.sweep(self._database)
        return dict(self._counts)

    def _step(self) -> bool:
        """Erase some of the entries. Returns whether they were the last."""
        if self._step_bytes < _MAX_STEP_BYTES:
            self._disk.use_reserve()
            maintenance.empty_log(self._database)
        self._database.ensure_open()
        with self._begin() as batch:
            now = self._clock()
            if not self._has_tombstone:
                batch.add_tombstone(Purged(self._selector, now))
            live, expired, is_last = self._choose(batch, now)
            if not self._zeroes:
                batch.leave_free_pages_unzeroed()
            try:
                removed_expired = batch.erase(f"id {IN_LIST}", (as_json(expired),))
                removed = batch.erase(f"id {IN_LIST}", (as_json(live),))
            finally:
                batch.connection.execute("PRAGMA secure_delete = ON")
            num_removed = self._num_removed + len(removed) + len(removed_expired)
            if num_removed <= MAX_REMOVALS:
                batch.changes += removed + removed_expired
            elif is_last:
                batch.changes.append(Lost())
        self._has_tombstone, self._num_removed = True, num_removed
        self._counts.update(gone.layer for gone in removed)
        if self._step_bytes < _MAX_STEP_BYTES and not is_last:
            with suppress(StoreError):  # what this step freed lets the next one be larger
                maintenance.shrink(self._database, self._disk)
            self._step_bytes = min(
                self._disk.free_bytes() // 4, 2 * self._step_bytes + _ROW_BYTES, _MAX_STEP_BYTES
            )
            self._zeroes = True
        return is_last

    def _choose(self, batch: Batch, now: float) -> tuple[list[int], list[int], bool]:
        """The ids of this step's live entries and of its expired ones, and whether no more match."""
        condition, parameters = condition_for(self._selector)
        limit = self._step_bytes // _ROW_BYTES + 2
        rows = batch.rows(
            "id, expired, coalesce(size, 0)",
            f"(SELECT id, slot, expires <= ? AS expired FROM entries WHERE {condition} LIMIT {limit}) "
            "LEFT JOIN slots USING (slot)",
            [now, *parameters],
        )
        totals = accumulate(size + _ROW_BYTES for _, _, size in rows)
        chosen = rows[: max(1, sum(total <= self._step_bytes for total in totals))]
        live, expired = ([row[0] for row in chosen if bool(row[1]) is wanted] for wanted in (False, True))
        return live, expired, len(chosen) == len(rows)


def erase_traces(database: Database, disk: Disk) -> None:
    """Leave nothing of deleted rows in the folder: not in the log, the pages, or a damaged file."""
    try:
        for damaged in database.path.parent.glob("*.sqlite.damaged-*"):
            damaged.unlink(missing_ok=True)
            logger.warning("%s is deleted, since it may hold what was erased.", damaged)
        retry_busy(lambda: maintenance.shrink(database, disk))
        retry_busy(lambda: traces.sweep(database))
    except (StoreError, OSError) as error:
        raise StoreError(
            f"The entries are purged, but traces may be left on disk: {error}. Purge again"
        ) from error
