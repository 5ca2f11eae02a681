"""An upstream at a URL."""

import asyncio
from collections.abc import AsyncIterator, Collection
from math import inf
from time import monotonic

from rehit.core.counters import Counters
from rehit.core.reasons import Reason
from rehit.pipeline.exchange import (
    Call,
    RepeatedHeaders,
    Reply,
    Request,
    UnreachableError,
    UpstreamError,
    header_value,
)
from rehit.pipeline.reply import replies
from rehit.pipeline.request.credentials import names_credential, split_query
from rehit.upstreams.client.connection import ClosedBeforeReply, Connection, Response
from rehit.upstreams.client.decoding import DECODED, Decompressed
from rehit.upstreams.client.headers import HOP_BY_HOP, end_to_end
from rehit.upstreams.client.pool import Pool
from rehit.upstreams.failures import FailureLog
from rehit.upstreams.services import service_root

_NOT_SENT = HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding", b"expect"}
_NOT_RELAYED = HOP_BY_HOP | {b"content-length"}
_GOOGLE_KEY = b"x-goog-api-key"
_ANTHROPIC_BEARER = b"Bearer sk-ant-api"  # Anthropic's own API refuses an API key in this form
_SLICE_BYTES = 1 << 18  # a longer body goes out in slices, so that encrypting it stalls no one
_HAS_EFFECTS = (Reason.STATEFUL, Reason.HOSTED_TOOL)
# Servers close idle connections after 2 s or more, and a request can cross that close on the wire.
_SURELY_OPEN_SECONDS = 1.0
_CROSSING_SECONDS = 2.0  # a close that comes later than this was not already on its way


class HttpUpstream:
    """Forwards requests to a service over HTTP.

    With `key`, the gateway's own credential goes upstream in place of the client's.
    """

    def __init__(
        self,
        url: str,
        service: str | None = None,
        *,
        read_seconds: float = 600,
        key: str | None = None,
        key_header: str = "authorization",
        credential_headers: Collection[str] = (),
        counters: Counters | None = None,
    ) -> None:
        self.root = service_root(url)
        self.service = service or self.root
        scheme = "Bearer " if key_header.lower() == "authorization" else ""
        self._own_key = (key_header.lower().encode(), f"{scheme}{key}".encode()) if key else None
        self._credential_headers = credential_headers
        self._pool = Pool(self.root, read_seconds)
        self._failures = FailureLog(counters)

    async def send(self, call: Call) -> Reply:
        request = call.request
        if not request.path.startswith("/"):  # a path such as `*@host/` would change the URL's host
            return replies.refusal(call.api, 400, "The request's path must start with a slash.")
        is_counted = bool(call.began_at)  # a health check has no start time, and is logged by its replica
        try:
            response = await self._exchange(request, _may_repeat(call))
            if response.status > 599:
                await response.aclose()
                raise UpstreamError(f"The upstream answered with {response.status}, which is no HTTP status.")
        except UpstreamError as error:
            if is_counted:
                self._note_error(error)
            raise
        if is_counted:
            response.on_broken = self._note_error
            if response.status >= 500 or response.status == 429 or (response.status == 401 and self._own_key):
                self._failures.note(str(response.status), f"The upstream {self.root} gave {response.status}.")
        return _reply(request.method, response)

    async def aclose(self) -> None:
        self._pool.close()

    async def _exchange(self, request: Request, may_repeat: bool) -> Response:
        """A call that is safe to repeat takes any idle connection, and a new one if that was just closed."""
        if connection := self._pool.take_idle(inf if may_repeat else _SURELY_OPEN_SECONDS):
            sent_at, response = monotonic(), self._send_on(connection, request)
            try:
                await response.until_headers()
                return response
            except ClosedBeforeReply:
                if not may_repeat or monotonic() - sent_at > _CROSSING_SECONDS:
                    raise
        response = self._send_on(await self._pool.connect(), request)
        await response.until_headers()
        return response

    def _send_on(self, connection: Connection, request: Request) -> Response:
        method, body, rest, headers = request.method, request.body, request.rest, request.headers
        memo = headers.memo if isinstance(headers, RepeatedHeaders) and not rest else {}
        name = (self, method, request.path, request.query_string)
        if (head := memo.get(name)) is None:
            head = memo[name] = self._head(request)
        if rest and not header_value(headers, b"content-length"):
            head, rest = head + b"transfer-encoding: chunked\r\n", _in_chunks(rest)
        elif not rest and (body or method in ("POST", "PUT", "PATCH")):
            head += b"content-length: %d\r\n" % len(body)
        if len(body) > _SLICE_BYTES:
            body, rest = b"", _in_slices(body)
        return connection.send(method, b"%b\r\n%b" % (head, body), rest)

    def _head(self, request: Request) -> bytes:
        """The request line and headers, less those that frame a body which is held whole."""
        query_string = request.query_string
        headers = end_to_end(request.headers, _NOT_SENT - {b"content-length"} if request.rest else _NOT_SENT)
        if self._own_key:
            extra = self._credential_headers
            own_key = self._own_key
            if own_key[0] == b"authorization" and any(name == _GOOGLE_KEY for name, _ in headers):
                # There, a bearer is an OAuth token.
                own_key = (_GOOGLE_KEY, own_key[1].removeprefix(b"Bearer "))
            elif own_key[1].startswith(_ANTHROPIC_BEARER) and header_value(headers, b"anthropic-version"):
                own_key = (b"x-api-key", own_key[1].removeprefix(b"Bearer "))
            headers = [header for header in headers if not names_credential(header[0].decode(), extra)]
            headers.append(own_key)
            query_string, _ = split_query(query_string, extra)
        if not header_value(headers, b"range"):  # a range of a compressed body could not be decoded
            headers.append((b"accept-encoding", b"gzip"))
        target = self._pool.target_prefix + request.path + (f"?{query_string}" if query_string else "")
        line = f"{request.method} {target} HTTP/1.1\r\n".encode("latin-1")
        return line + self._pool.own_headers + b"".join([b"%b: %b\r\n" % header for header in headers])

    def _note_error(self, error: UpstreamError) -> None:
        kind = "timeout" if error.status == 504 else "broken"
        self._failures.note("unreachable" if isinstance(error, UnreachableError) else kind, str(error))


def _may_repeat(call: Call) -> bool:
    if call.query is not None:
        return call.query.bypass not in _HAS_EFFECTS
    return call.request.method in ("GET", "HEAD", "OPTIONS") and call.request.rest is None


def _reply(method: str, response: Response) -> Reply:
    encodings = [value.strip().lower() for name, value in response.headers if name == b"content-encoding"]
    if len(encodings) == 1 and encodings[0] in DECODED:
        headers = end_to_end(response.headers, _NOT_RELAYED | {b"content-encoding"})
        return Reply(response.status, headers, Decompressed(response))
    headers = end_to_end(response.headers, HOP_BY_HOP if method == "HEAD" else _NOT_RELAYED)
    return Reply(response.status, headers, b"".join(response.unread) if response.is_complete else response)


async def _in_chunks(body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for piece in body:
        if piece:
            yield b"%x\r\n%b\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"


async def _in_slices(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]
        await asyncio.sleep(0)
