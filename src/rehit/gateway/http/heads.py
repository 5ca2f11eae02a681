"""Reads the head of a request, and writes the head of a reply. No I/O."""

from contextlib import suppress
from http import HTTPStatus

import httptools
from msgspec import Struct

from rehit.pipeline.exchange import Headers, RepeatedHeaders, Request
from rehit.upstreams.client.headers import HOP_BY_HOP, end_to_end

MAX_HEAD_BYTES = 64 * 1024

_CHECKED_BYTES = 1024  # an unfinished head is checked this far, so that other protocols are refused at once
_FRAMING = HOP_BY_HOP | {b"content-length", b"expect"}
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {code: b"HTTP/1.1 %d %b" % (code, _PHRASES.get(code, b"")) for code in range(100, 600)}


class ProtocolError(Exception):
    """The client's bytes cannot be served, and the connection cannot go on."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Head(Struct):
    """A request up to its body. `request` has no body, and none of the headers that frame one."""

    request: Request
    length: int | None  # None for a chunked body
    is_http_1_0: bool
    keep_alive: bool
    expects_continue: bool
    # The bytes on both sides of the Content-Length value. A client's next head mostly differs only there.
    before_length: bytes
    after_length: bytes


class _Fields:
    """Collects what httptools finds."""

    def __init__(self) -> None:
        self.target = b""
        self.headers: Headers = []

    def on_url(self, target: bytes) -> None:
        self.target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))


def parse_head(raw: bytes) -> Head:
    """`raw` ends with the blank line. An offer to upgrade, such as to h2c, is ignored."""
    fields = _Fields()
    parser = _parsed(raw, fields)
    version, method = parser.get_http_version(), parser.get_method().decode()
    if version not in ("1.0", "1.1"):
        raise ProtocolError("This gateway speaks HTTP/1.1.", 505)
    named = dict(fields.headers)
    length: int | None = int(named.get(b"content-length", b"0").lstrip(b"0") or 0)
    if b"transfer-encoding" in named:
        codings = [value.lower() for name, value in fields.headers if name == b"transfer-encoding"]
        if codings != [b"chunked"] or version == "1.0" or b"content-length" in named:
            raise ProtocolError("A body needs either Content-Length or Transfer-Encoding: chunked.")
        length = None
    options = named.get(b"connection", b"").lower().replace(b",", b" ").split()
    path, _, query_string = _origin_form(fields.target).decode("latin-1").partition("?")
    before, is_found, _ = raw.lower().partition(b"\r\ncontent-length: ")
    start = len(before) + len(is_found)
    return Head(
        Request(method, path, query_string, RepeatedHeaders(end_to_end(fields.headers, _FRAMING)), b""),
        length,
        is_http_1_0=version == "1.0",
        keep_alive=b"close" not in options and (version == "1.1" or b"keep-alive" in options),
        expects_continue=version == "1.1" and named.get(b"expect", b"").lower() == b"100-continue",
        before_length=raw[:start] if is_found else b"",
        after_length=raw[raw.find(b"\r\n", start) :] if is_found else b"",
    )


def check_unfinished_head(raw: bytes) -> None:
    if len(raw) >= MAX_HEAD_BYTES:
        raise ProtocolError(f"The request's URL and headers are over {MAX_HEAD_BYTES // 1024} KiB.", 431)
    _parsed(raw[:_CHECKED_BYTES], None)


def reply_head(status: int, headers: Headers) -> bytes:
    """The status line and the headers, with no line break at the end."""
    return b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers)])


def _parsed(raw: bytes, fields: _Fields | None) -> httptools.HttpRequestParser:
    parser = httptools.HttpRequestParser(fields)
    try:
        with suppress(httptools.HttpParserUpgrade):
            parser.feed_data(raw)
    except httptools.HttpParserError as error:
        raise ProtocolError(f"The request is not valid HTTP/1.1: {error}.") from None
    return parser


def _origin_form(target: bytes) -> bytes:
    """The path and query. The host of an absolute URL is dropped: requests go only to the upstream."""
    if target.lower().startswith((b"http://", b"https://")):
        target = b"/" + target.split(b"/", 3)[3] if target.count(b"/") > 2 else b"/"
    if not target.startswith(b"/"):
        raise ProtocolError("The request's path must start with a slash.")
    return target.partition(b"#")[0]
