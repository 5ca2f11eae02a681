"""An entry as stored bytes: a head and a body.

The head starts with the format version and the flags. In a plain record a checksum and the fields follow,
and the body is the value itself, so it is read without a copy. In a compressed or encrypted record the
body holds the fields and the value together.
"""

import zlib
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from rehit.core.entry import OVERHEAD_BYTES, Entry, Layer
from rehit.stores.encryption import Keyring
from rehit.stores.options import MAX_ENTRY_BYTES

RECORD_VERSION = 1

_COMPRESSED, _ENCRYPTED = 1, 2
_PLAIN = bytes((RECORD_VERSION, 0))
_ZIPPED = bytes((RECORD_VERSION, _COMPRESSED))
_SEALED = bytes((RECORD_VERSION, _ENCRYPTED))
_ZIPPED_AND_SEALED = bytes((RECORD_VERSION, _COMPRESSED | _ENCRYPTED))

_Fields = tuple[
    str, str, bytes, float, float, float, str, str, str, tuple[str, ...], str, float, float, bool,
    bytes | None, dict[str, Any],
]  # fmt: skip
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(_Fields).decode


class Record(NamedTuple):
    head: bytes
    body: bytes
    size: int  # what it counts toward a limit


class RecordCodec:
    """Turns entries into records and back, with optional compression and encryption."""

    def __init__(self, keyring: Keyring | None = None, compress: bool = False) -> None:
        self.keyring = keyring
        self.trusts_plain = keyring is None  # in an encrypted store, a plain record could be forged
        self.compresses = compress

    def encode(self, entry: Entry) -> Record | None:
        """None if a field cannot be stored, such as text with a lone surrogate."""
        try:
            return self._encode(entry)
        except (TypeError, ValueError, OverflowError, RecursionError):
            return None

    def decode(self, key: str, head: bytes, body: bytes) -> Entry | None:
        """None if the record is damaged, of an unknown version, under another key, or another entry's."""
        try:
            kind, cipher = head[:2], ""
            if kind == _PLAIN:
                packed = head[10:]
                if not self.trusts_plain or head[2:10] != xxh3_64_digest(body, xxh3_64_intdigest(packed)):
                    return None
            elif kind in (_SEALED, _ZIPPED_AND_SEALED) and self.keyring:
                header = head[2:]
                packed, cipher = self.keyring.open(header, body, kind), self.keyring.id_in(header)
                if kind == _ZIPPED_AND_SEALED:
                    packed = zlib.decompressobj().decompress(packed, 2 * MAX_ENTRY_BYTES)
            elif kind == _ZIPPED and self.trusts_plain and head[2:] == xxh3_64_digest(body):
                packed = zlib.decompressobj().decompress(body, 2 * MAX_ENTRY_BYTES)
            else:
                return None
            (
                own_key, layer, value, created_at, fresh_until, keep_until, tenant, namespace, model, tags,
                parent, cost, seconds, pinned, request, meta,
            ) = _unpack(packed)  # fmt: skip
        except (msgspec.DecodeError, zlib.error, TypeError, ValueError, RecursionError):
            return None
        if own_key != key:
            return None
        return Entry(
            key=key, layer=layer, value=body if kind == _PLAIN else value, created_at=created_at,
            fresh_until=fresh_until, keep_until=keep_until, tenant=tenant, namespace=namespace, model=model,
            tags=tags, parent=parent, cost=cost, seconds=seconds, pinned=pinned, cipher=cipher,
            request=request, meta=meta,
        )  # fmt: skip

    def _encode(self, entry: Entry) -> Record:
        size = entry.size
        if self.compresses and entry.layer != Layer.KV:
            zipped = zlib.compress(_fields(entry, entry.value))
            if len(zipped) + OVERHEAD_BYTES < size:
                size = len(zipped) + OVERHEAD_BYTES
                if self.keyring:
                    return _sealed(self.keyring, _ZIPPED_AND_SEALED, zipped, size)
                return Record(_ZIPPED + xxh3_64_digest(zipped), zipped, size)
        if self.keyring:
            return _sealed(self.keyring, _SEALED, _fields(entry, entry.value), size)
        packed = _fields(entry, b"")
        return Record(
            _PLAIN + xxh3_64_digest(entry.value, xxh3_64_intdigest(packed)) + packed, entry.value, size
        )


def _fields(entry: Entry, value: bytes) -> bytes:
    return _pack(
        (
            entry.key, entry.layer, value, entry.created_at, entry.fresh_until, entry.keep_until,
            entry.tenant, entry.namespace, entry.model, entry.tags, entry.parent, entry.cost, entry.seconds,
            entry.pinned, entry.request, entry.meta,
        )
    )  # fmt: skip


def _sealed(keyring: Keyring, kind: bytes, plain: bytes, size: int) -> Record:
    header, body = keyring.seal(plain, kind)
    return Record(kind + header, body, size)
