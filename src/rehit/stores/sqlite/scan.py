"""Lists the rows that a selector matches, newest first, without holding a read open."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rehit.core.entry import Selector
from rehit.stores.sqlite.database import Database
from rehit.stores.sqlite.schema import IN_LIST, RECORD_COLUMNS, as_json, condition_for

_PAGE_ROWS = 200
_PAGE_BYTES = 16_000_000


def scan_rows(database: Database, selector: Selector) -> Iterator[Any]:
    """Each row is a key, followed by the `RECORD_COLUMNS`."""
    condition, parameters = condition_for(selector)
    query = f"SELECT json_group_array(id) FROM (SELECT id FROM entries WHERE {condition} AND id < ? {{}})"
    before = 2**63 - 1
    # The first page comes at once, for someone who is browsing. The rest is listed after it.
    for limit in (f"ORDER BY id DESC LIMIT {_PAGE_ROWS}", ""):
        ids = sorted(msgspec.json.decode(database.read(query.format(limit), [*parameters, before])[0][0]))
        yield from _rows_at(database, ids[::-1])
        if len(ids) < _PAGE_ROWS:
            return
        before = ids[0]


def _rows_at(database: Database, ids: list[int]) -> Iterator[Any]:
    query = f"SELECT key, {RECORD_COLUMNS} FROM entries WHERE id {IN_LIST} ORDER BY id DESC"
    start, count = 0, 8
    while start < len(ids):
        rows = database.read(query, (as_json(ids[start : start + count]),))
        start += count
        largest = max((len(row[2] or b"") for row in rows), default=0)
        count = max(1, min(2 * count, _PAGE_ROWS, _PAGE_BYTES // (largest + 1)))
        yield from rows
