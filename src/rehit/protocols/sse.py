"""Server-sent events, as the HTML standard defines them."""

from codecs import BOM_UTF8
from typing import Any

from rehit.protocols.framing import Events, Framing
from rehit.protocols.json_text import dumps

DONE = b"data: [DONE]\n\n"


class ServerSentEvents(Framing):
    content_type = "text/event-stream; charset=utf-8"

    def is_stream(self, content_type: str) -> bool:
        return "event-stream" in content_type.lower()

    def could_be_stream(self, body: bytes) -> bool:
        return not body[:64].lstrip().startswith(b"{")

    def ends_cleanly(self, body: bytes) -> bool:
        return _with_plain_newlines(body[-4:]).endswith(b"\n\n")

    def events(self, body: bytes) -> Events:
        return parse_events(body)


SSE = ServerSentEvents()


def parse_events(body: bytes) -> Events:
    """The name and data of each event. A last event that lacks its blank line is left out."""
    events = []
    for block in _with_plain_newlines(body).removeprefix(BOM_UTF8).split(b"\n\n")[:-1]:
        if block.startswith(b"data: ") and b"\n" not in block:
            name, data = b"", block[6:]
        else:
            name, data = _parse_block(block)
        if data or name == b"error":
            events.append((name, data))
    return events


def last_events(tail: bytes, count: int) -> Events:
    """Up to `count` events from the end of a stream, at a cost that does not grow with the rest."""
    tail = _with_plain_newlines(tail)
    start = len(tail)
    for _ in range(count + 1):
        start = max(tail.rfind(b"\n\n", 0, start), 0)
    return parse_events(tail[start:])


def event(value: Any, name: str = "") -> bytes:
    data = b"data: %b\n\n" % dumps(value)
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def _with_plain_newlines(body: bytes) -> bytes:
    return body.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in body else body


def _parse_block(block: bytes) -> tuple[bytes, bytes]:
    name, data = b"", []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
    return name, b"\n".join(data)
