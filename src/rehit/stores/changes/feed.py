"""The stored form of the change feed, which keeps every process's memory tier and indexes current."""

import os
from collections.abc import Sequence
from typing import Any

import msgspec
from blake3 import blake3

from rehit.core.entry import Selector
from rehit.stores.base import Change, Lost, Purged, Removed, Written

FEED_SECONDS = 20.0  # how long changes are kept; a process that falls further behind reloads
MAX_REMOVALS = 20_000  # listed for one purge; after a larger purge, followers reload instead

_VERSION = 1
_NONCE_BYTES = 16
_WRITTEN, _REMOVED, _PURGED, _LOST = range(4)
_decode_batch = msgspec.msgpack.Decoder(tuple[int, list[tuple[int, Any, str | float]]]).decode


def removals(removed: Sequence[Removed]) -> list[Change]:
    return list(removed) if len(removed) <= MAX_REMOVALS else [Lost()]


class FeedCodec:
    """Encodes and decodes batches of changes.

    A purge's selector is masked with the store's secret, so that the feed does not keep an erased name.
    """

    def __init__(self, secret: bytes) -> None:
        self._key = blake3(secret, derive_key_context="rehit 1 purge selectors").digest()

    def encode(self, changes: Sequence[Change]) -> bytes:
        rows: list[tuple[int, str | bytes, str | float]] = []
        for change in changes:
            if isinstance(change, Purged):
                nonce, selector = os.urandom(_NONCE_BYTES), msgspec.msgpack.encode(change.selector)
                rows.append((_PURGED, nonce + self._xor(nonce, selector), change.at))
            elif isinstance(change, Lost):
                rows.append((_LOST, "", ""))
            else:
                rows.append((_WRITTEN if isinstance(change, Written) else _REMOVED, change.key, change.layer))
        return msgspec.msgpack.encode((_VERSION, rows))

    def decode(self, data: bytes) -> list[Change]:
        """A batch that cannot be read is reported as Lost."""
        try:
            version, rows = _decode_batch(data)
            return [self._change(*row) for row in rows] if version == _VERSION else [Lost()]
        except (msgspec.DecodeError, TypeError, ValueError):
            return [Lost()]

    def _change(self, kind: int, subject: str | bytes, detail: str | float) -> Change:
        if kind == _PURGED and isinstance(subject, bytes):
            selector = self._xor(subject[:_NONCE_BYTES], subject[_NONCE_BYTES:])
            return Purged(msgspec.msgpack.decode(selector, type=Selector), float(detail))
        if kind in (_WRITTEN, _REMOVED):
            return (Written if kind == _WRITTEN else Removed)(str(subject), str(detail))
        return Lost()

    def _xor(self, nonce: bytes, data: bytes) -> bytes:
        stream = blake3(nonce, key=self._key).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
