"""A whole store as JSON Lines: a header, one line for each entry, and a last line with their count."""

import base64
import binascii
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from rehit.admin.end_users import missing_user_tags
from rehit.core.entry import Entry, Selector
from rehit.core.errors import InputError
from rehit.core.keys import KEY_VERSION
from rehit.core.prices import Usage
from rehit.files.reading import read_rows
from rehit.files.rows import Row
from rehit.stores.changes.tombstones import with_tags
from rehit.stores.identity import secret_fingerprint
from rehit.stores.tiered.store import TieredStore

FORMAT, VERSION = "rehit-export", 1
MAX_LINE_BYTES = 700_000_000  # the largest entry that a store takes, in base64

_BYTES_FIELDS = ("value", "request")
_BATCH = 256


class _TrustedMeta(msgspec.Struct):
    """The fields of an entry's `meta` that a hit uses unchecked, so an import must validate them."""

    usage: Usage | None = None
    version: str = ""
    source: str = ""


def export_store(store: TieredStore, file: BinaryIO) -> int:
    """Returns the number of entries. An encrypted store's entries stay encrypted."""
    header = {"format": FORMAT, "version": VERSION, "key_version": KEY_VERSION}
    file.write(_line({**header, "secret_fingerprint": secret_fingerprint(store.secret)}))
    count = 0
    for entry in store.scan(Selector()):
        file.write(_line(_sealed(store, entry) if store.codec.keyring else _plain(entry)))
        count += 1
    file.write(_line({"entries": count}))
    return count


def check_origin(path: Path, secret: bytes | None) -> None:
    """Refuses a file that is not an export, or whose tenant ids were derived from another secret."""
    header = next(_rows(path), None)
    if header is None or header.fields.get("format") != FORMAT:
        raise InputError(f"{path} is not a rehit export. For a table of questions and answers, add --faq")
    if (header.fields.get("version"), header.fields.get("key_version")) != (VERSION, KEY_VERSION):
        raise header.error("the export has a format version that this release of rehit does not read")
    if secret is None or header.fields.get("secret_fingerprint") != secret_fingerprint(secret):
        raise InputError(
            f"{path} was exported under another secret, so no caller would find its entries. "
            "Set REHIT_SECRET to that one (the file `secret` in the first store's folder), "
            "here and wherever this store is used"
        )


def import_store(store: TieredStore, path: Path) -> dict[str, int]:
    """The whole file is checked before anything is written. An entry never replaces a newer one."""
    check_origin(path, store.secret)
    for _ in _entries(store, path):
        pass
    counts = Counter({"imported": 0, "expired": 0, "already_there": 0, "refused": 0})
    entries, now = _entries(store, path), store.clock()
    while batch := list(islice(entries, _BATCH)):
        kept = [entry for entry in batch if entry.is_kept(now)]
        pairs = zip(kept, store.get_many([entry.key for entry in kept]), strict=True)
        new = [entry for entry, old in pairs if not old or old.created_at < entry.created_at]
        new = [with_tags(entry, missing_user_tags(store.secret, entry)) for entry in new]
        taken = sum(store.restore(new))
        counts.update(
            imported=taken,
            expired=len(batch) - len(kept),
            already_there=len(kept) - len(new),
            refused=len(new) - taken,
        )
    return dict(counts)


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _plain(entry: Entry) -> dict[str, Any]:
    """Text stays readable; other bytes go under `value_base64` or `request_base64`."""
    fields = msgspec.structs.asdict(entry)
    del fields["cipher"]
    for name in _BYTES_FIELDS:
        data = fields.pop(name)
        try:
            fields[name] = None if data is None else data.decode()
        except UnicodeDecodeError:
            fields[f"{name}_base64"] = data
    return fields


def _sealed(store: TieredStore, entry: Entry) -> dict[str, Any]:
    record = store.codec.encode(entry)
    assert record is not None, "the entry came from this codec"
    return {"key": entry.key, "sealed": [record.head, record.body]}


def _rows(path: Path) -> Iterator[Row]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} must be a file, since it is read twice")
    return read_rows(path, max_line_bytes=MAX_LINE_BYTES)


def _entries(store: TieredStore, path: Path) -> Iterator[Entry]:
    stated, count = None, 0
    for row in islice(_rows(path), 1, None):
        stated = row.fields["entries"] if row.fields.keys() == {"entries"} else None
        if stated is None:
            count += 1
            yield _entry(store, row)
    if stated is None:
        raise InputError(f"{path} is cut short: its last line, with the number of entries, is missing")
    if stated != count:
        raise InputError(f"{path} holds {count} entries, but its last line says {stated}")


def _entry(store: TieredStore, row: Row) -> Entry:
    fields = dict(row.fields)
    try:
        if "sealed" in fields:
            return _unsealed(store, row)
        for name in _BYTES_FIELDS:
            if f"{name}_base64" in fields:
                fields[name] = base64.b64decode(fields.pop(f"{name}_base64"), validate=True)
            elif isinstance(fields.get(name), str):
                fields[name] = fields[name].encode()
        entry = msgspec.convert(fields, Entry, builtin_types=(bytes,))
        if "api" in entry.meta:
            msgspec.convert(entry.meta, _TrustedMeta)
        return entry
    except (msgspec.ValidationError, binascii.Error, TypeError, UnicodeError) as error:
        raise row.error(f"this is not an entry: {error}") from None


def _unsealed(store: TieredStore, row: Row) -> Entry:
    key, (head, body) = str(row.fields.get("key")), msgspec.convert(row.fields["sealed"], tuple[bytes, bytes])
    entry = store.codec.decode(key, head, body) if store.codec.keyring else None
    if entry is None:
        raise row.error("the entry is encrypted, and is damaged or needs another REHIT_ENCRYPTION_KEY")
    return entry
