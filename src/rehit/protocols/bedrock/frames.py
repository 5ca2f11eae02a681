"""AWS event streams: binary frames, each with its length, headers, a payload and two checksums."""

import re
import struct
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from rehit.protocols.framing import Events, Framing
from rehit.protocols.json_text import dumps, loads

_PRELUDE = struct.Struct(">III")  # the frame's length, its headers' length, and the checksum of those two
_CHECKSUM_BYTES = 4
_STRING = 7
_FIXED_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # by the type of a header's value
_CHUNK_DATA = re.compile(rb'"bytes"\s*:\s*"([A-Za-z0-9+/]{4,}=*)"')


class EventFrames(Framing):
    """An event is named by its `:event-type`. Every kind of exception is named `error`."""

    content_type = "application/vnd.amazon.eventstream"

    def could_be_stream(self, body: bytes) -> bool:
        return not body[:64].lstrip().startswith(b"{")

    def events(self, body: bytes) -> Events:
        events = []
        for data in _frames(body):
            payload_start = _PRELUDE.size + _PRELUDE.unpack_from(data)[1]
            headers = dict(_headers(data[_PRELUDE.size : payload_start]))
            is_event = headers.get(b":message-type", b"event") == b"event"
            name = headers.get(b":event-type", b"") if is_event else b"error"
            events.append((name, data[payload_start:-_CHECKSUM_BYTES]))
        return events

    def ends_cleanly(self, body: bytes) -> bool:
        return sum(map(len, _frames(body))) == len(body)


class ModelChunks(EventFrames):
    """InvokeModel's streams, in which each frame wraps one of the model's own events in base64."""

    def events(self, body: bytes) -> Events:
        return [
            (b"", b64decode(loads(data)["bytes"])) if name == b"chunk" else (name, data)
            for name, data in super().events(body)
        ]


FRAMES, CHUNKS = EventFrames(), ModelChunks()


def frame(name: str, value: Any) -> bytes:
    fields = {
        b":event-type": name.encode(),
        b":content-type": b"application/json",
        b":message-type": b"event",
    }
    headers = b"".join(
        bytes([len(n)]) + n + struct.pack(">BH", _STRING, len(v)) + v for n, v in fields.items()
    )
    payload = dumps(value)
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + _CHECKSUM_BYTES, len(headers))
    return _checksummed(_checksummed(lengths) + headers + payload)


def chunk(value: Any) -> bytes:
    return frame("chunk", {"bytes": b64encode(dumps(value)).decode()})


def has_last_chunk(tail: bytes) -> bool:
    """Whether the latest chunk carries the metrics that Bedrock adds to a model's final event."""
    found = _CHUNK_DATA.match(tail, max(tail.rfind(b'"bytes"'), 0))
    return found is not None and b"invocationMetrics" in b64decode(found[1][: len(found[1]) // 4 * 4])


def _checksummed(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(_CHECKSUM_BYTES)


def _frames(body: bytes) -> Iterator[bytes]:
    """The complete frames. Raises ValueError at one that is damaged."""
    start = 0
    while start + _PRELUDE.size <= len(body):
        length, _, checksum = _PRELUDE.unpack_from(body, start)
        if checksum != crc32(body[start : start + 8]) or length < _PRELUDE.size + _CHECKSUM_BYTES:
            raise ValueError("not an event frame")
        if len(data := body[start : start + length]) < length:
            return
        if data != _checksummed(data[:-_CHECKSUM_BYTES]):
            raise ValueError("a frame's checksum is wrong")
        yield data
        start += length


def _headers(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(data):
        name_end = at + 1 + data[at]
        name, size, at = data[at + 1 : name_end], _FIXED_SIZES.get(data[name_end]), name_end + 1
        if size is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        yield name, data[at : at + size]
        at += size
