"""Stores long requests in parts that entries share. Each turn of a conversation repeats all earlier turns."""

import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from blake3 import blake3
from xxhash import xxh3_64_intdigest

from rehit.core.entry import FOREVER, Entry
from rehit.stores.records import Record, RecordCodec
from rehit.stores.sqlite import traces
from rehit.stores.sqlite.database import insert_rows
from rehit.stores.sqlite.schema import IN_LIST, as_json

Read = Callable[[str, Sequence[object]], list[Any]]

_MIN_REQUEST_BYTES = 8192  # a shorter request stays in its entry's record
_TYPICAL_PART_BYTES = 4096
_MIN_SEGMENT_BYTES = 64


class Parts:
    """Splits requests, counts the entries that use each part, and joins requests again.

    The entry's record holds the request's hash in its place, so a missing or altered part is a miss.
    """

    def __init__(self, secret: bytes, codec: RecordCodec) -> None:
        # Parts under an old encryption key must not be shared with entries under the new one.
        key_id = codec.keyring.ids[0] if codec.keyring else ""
        self._key = blake3(secret + key_id.encode(), derive_key_context="rehit 2 request parts").digest()
        self._codec = codec

    def encode(self, entry: Entry) -> tuple[Record | None, dict[str, bytes], list[str]]:
        """The entry's record, its parts by digest, and the digests in order."""
        request = entry.request
        if request is None or len(request) < _MIN_REQUEST_BYTES:
            return self._codec.encode(entry), {}, []
        digest = blake3(request).digest()
        record = self._codec.encode(msgspec.structs.replace(entry, request=digest))
        if record is None:
            return None, {}, []
        tenant_key = blake3(entry.tenant.encode(), key=self._key).digest()
        parts = [(blake3(part, key=tenant_key).hexdigest(16), part) for part in split(request)]
        # The whole request counts toward the limit, since the entries that share its parts may go first.
        size = len(zlib.compress(request, 1)) if self._codec.compresses else len(request)
        size = record.size - len(digest) + min(size, len(request))
        return record._replace(size=size), dict(parts), [name for name, _ in parts]

    def acquire(
        self, connection: sqlite3.Connection, parts: dict[str, bytes], order: list[str]
    ) -> str | None:
        """Write the parts that are new, and count a use of each. Returns the value of `entries.parts`."""
        if not parts:
            return None
        query = f"SELECT json_group_object(digest, id) FROM part_uses WHERE digest {IN_LIST}"
        ids = msgspec.json.decode(connection.execute(query, (as_json(list(parts)),)).fetchone()[0])
        connection.execute(
            f"UPDATE part_uses SET uses = uses + 1 WHERE id {IN_LIST}", (as_json([*ids.values()]),)
        )
        if new := [digest for digest in parts if digest not in ids]:
            (last,) = connection.execute("SELECT coalesce(max(id), 0) FROM parts").fetchone()
            ids |= {digest: last + number for number, digest in enumerate(new, start=1)}
            rows = [(ids[digest], *self._record_of(parts[digest])[:2]) for digest in new]
            insert_rows(connection, "INSERT INTO parts VALUES {}", rows)
            insert_rows(connection, "INSERT INTO part_uses VALUES {}", [(ids[d], d, 1) for d in new])
        return as_json([ids[digest] for digest in order])

    def join(self, entry: Entry, listed: str, read: Read) -> Entry | None:
        """Give a decoded entry its request back. `listed` is its `entries.parts`."""
        query = f"SELECT id, CAST(head AS BLOB), CAST(body AS BLOB) FROM parts WHERE id {IN_LIST}"
        ids = _ids_in(listed)
        parts = {id_: self._codec.decode("", head, body) for id_, head, body in read(query, (as_json(ids),))}
        request = b"".join(part.value for part in map(parts.get, ids) if part)
        if blake3(request).digest() != entry.request:
            return None
        entry.request = request
        return entry

    def _record_of(self, part: bytes) -> Record:
        entry = Entry(key="", layer="", value=part, created_at=0, fresh_until=FOREVER, keep_until=FOREVER)
        record = self._codec.encode(entry)
        assert record is not None, "any bytes can be encoded"
        return record


def release(connection: sqlite3.Connection, lists: Sequence[str]) -> None:
    """Count off the parts of deleted entries, and delete those that no entry uses."""
    uses = Counter(part for listed in lists for part in set(_ids_in(listed)))
    count_off = (
        "UPDATE part_uses SET uses = uses - gone.column2 FROM (VALUES {}) AS gone WHERE id = gone.column1"
    )
    insert_rows(connection, count_off, list(uses.items()))
    query = f"SELECT json_group_array(id) FROM part_uses WHERE id {IN_LIST} AND uses <= 0"
    (unused,) = connection.execute(query, (as_json(list(uses)),)).fetchone()
    for table in ("parts", "part_uses"):
        connection.execute(f"DELETE FROM {table} WHERE id {IN_LIST}", (unused,))
    traces.note_deleted(connection, "parts", _ids_in(unused))


def split(request: bytes) -> Iterator[bytes]:
    """Cut between JSON objects, at places chosen by content, so that equal messages give equal parts."""
    start = position = 0
    while (end := request.find(b"},", position + _MIN_SEGMENT_BYTES)) >= 0:
        # The longer a segment, the likelier a cut after it.
        if xxh3_64_intdigest(request[position:end]) % _TYPICAL_PART_BYTES < end - position:
            yield request[start:end]
            start = end
        position = end
    yield request[start:]


def _ids_in(listed: str) -> list[int]:
    try:
        return msgspec.json.decode(listed, type=list[int])
    except (msgspec.DecodeError, TypeError):
        return []
