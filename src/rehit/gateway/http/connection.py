"""One client's connection."""

import asyncio
import logging
import socket
import struct
from typing import TYPE_CHECKING, cast

from rehit.gateway.http.bodies import Body
from rehit.gateway.http.heads import (
    MAX_HEAD_BYTES,
    Head,
    ProtocolError,
    check_unfinished_head,
    parse_head,
    reply_head,
)
from rehit.gateway.http.routes import Route
from rehit.pipeline.exchange import Chunks, Continuation, Reply, Request, UpstreamError
from rehit.pipeline.reply import replies

if TYPE_CHECKING:
    from rehit.gateway.http.server import Server

log = logging.getLogger("rehit")

_BUFFER_BYTES = 1 << 18  # reading pauses when this much waits for a handler
_BODILESS = (204, 304)


class Connection(asyncio.Protocol):
    """Reads a client's requests and answers them in order, one at a time."""

    _transport: asyncio.Transport
    _head: Head
    _route: Route

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._before_length = self._after_length = b""  # of the last head
        self._unread = b""  # part of a head, or requests that wait for their turn
        self._body: Body | None = None  # while it is arriving
        self._task: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # set while the client is behind in reading
        self._owes_continue = self._is_closing = False
        self._since = server.now  # when the present wait began
        self._num_unsent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_serving()
        self._server.remove(self)

    def eof_received(self) -> None:
        self._server.outbox.send()  # the transport closes next

    def pause_writing(self) -> None:
        self._writable = self._server.loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)
        self._server.loop.call_soon(self._read_on)

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            return
        if self._unread:
            data, self._unread = self._unread + data, b""
        else:
            self._since = self._server.now
        try:
            if self._body:
                data = self._feed_body(self._body, data)
            while data and not (self._task or self._writable or self._is_closing):
                rest = self._read_request(data)
                if rest is None:
                    break
                data = rest
            if data and not self._is_closing:
                self._unread = data
                if len(data) > _BUFFER_BYTES:
                    self._transport.pause_reading()
                elif not (self._task or self._writable):
                    self._server.half_sent.hold(self, len(data))
        except ProtocolError as error:
            self.refuse(error.status, str(error))

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._since = self._server.now
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def refuse(self, status: int, message: str) -> None:
        """Ends the connection, with an error unless a reply may have begun."""
        if self._task is None:
            reply = replies.refusal(None, status, message)
            assert isinstance(reply.body, bytes)
            framing = b"\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(reply.body)
            self._write(reply_head(status, reply.headers) + framing + reply.body)
        self._close(is_client_sending=True)

    def close_if_idle(self) -> None:
        if not (self._task or self._body or self._unread):
            self._close()

    def abort(self) -> None:
        self._transport.abort()

    def check_timeouts(self) -> None:
        limits, now = self._server.limits, self._server.now
        if (num_unsent := self._transport.get_write_buffer_size()) != self._num_unsent:
            self._num_unsent, self._since = num_unsent, now
        waited = now - self._since
        if num_unsent:
            if waited > limits.unread_reply_seconds:
                self.abort()
        elif self._is_closing:
            if waited > limits.linger_seconds:
                self.abort()
        elif self._body or (self._unread and not self._task):
            if waited > limits.request_seconds and self._transport.is_reading():
                self.refuse(408, f"The rest of the request did not come in {limits.request_seconds:g} s.")
        elif not self._task and waited > limits.idle_seconds:
            self._close()

    def _read_request(self, data: bytes) -> bytes | None:
        """Begins the request at the start of `data`. Returns what follows, or None if its head is cut."""
        start = 0
        length: int | None
        if self._before_length and data.startswith(self._before_length):
            digits_at = len(self._before_length)
            end = data.find(b"\r\n", digits_at, digits_at + 16)
            if (
                end > 0
                and (digits := data[digits_at:end]).isdigit()
                and data.startswith(self._after_length, end)
            ):
                start, length = end + len(self._after_length), int(digits)
        if not start:
            if data[0] in b"\r\n":  # some clients end a body with a line break that its length leaves out
                return data.lstrip(b"\r\n")
            if (start := data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4) < 4:
                check_unfinished_head(data)
                return None
            head = self._head = parse_head(data[:start])
            self._before_length, self._after_length = head.before_length, head.after_length
            self._route, length = self._server.app(head.request), head.length
        if self in self._server.half_sent.held:
            self._server.half_sent.release(self)
        if length is not None and length <= len(data) - start and length <= self._route.max_held_bytes:
            self._begin(data[start : start + length])
            return data[start + length :]
        self._owes_continue, self._since = self._head.expects_continue, self._server.now
        self._body = Body(length, self._ask_for_body)
        return self._feed_body(self._body, data[start:])

    def _feed_body(self, body: Body, data: bytes) -> bytes:
        rest = body.feed(data)
        if body.is_complete:
            self._drop_body()
        if self._task:
            if body.num_held > _BUFFER_BYTES:
                self._transport.pause_reading()
        elif (body.length or body.num_held) > self._route.max_held_bytes:
            self._server.half_sent.release(self)
            self._begin(b"", body)
        elif body.is_complete:
            self._begin(body.take())
        else:
            if self._owes_continue:
                self._ask_for_body()
            self._server.half_sent.hold(self, body.num_held)
        return rest

    def _ask_for_body(self) -> None:
        if self._owes_continue:
            self._owes_continue = False
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.resume_reading()

    def _drop_body(self) -> None:
        if self._body:
            self._body.close()
        self._body, self._owes_continue = None, False
        self._server.half_sent.release(self)

    def _begin(self, body: bytes, rest: Body | None = None) -> None:
        asked, self._since = self._head.request, self._server.now
        request = Request(asked.method, asked.path, asked.query_string, asked.headers, body, rest)
        if rest and rest.length:
            request.headers = [*asked.headers, (b"content-length", b"%d" % rest.length)]
        try:
            begun = self._route.handler(request)
        except Exception:
            begun = _own_failure()
        if isinstance(begun, Reply):
            self._send_whole(begun)
        else:
            self._task = self._server.loop.create_task(self._finish(begun))

    async def _finish(self, continuation: Continuation) -> None:
        try:
            try:
                reply = await continuation()
            except Exception:
                reply = _own_failure()
            if isinstance(reply.body, bytes):
                self._task = None
                self._send_whole(reply)
            else:
                try:
                    await self._send_chunks(reply, reply.body)
                finally:
                    await reply.body.aclose()
        except BaseException as error:
            self._task = None
            self._break_off()
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, UpstreamError):  # the upstream's failures are logged where they occur
                log.exception("A reply broke off.")
        self._task = None
        self._read_on()

    def _send_whole(self, reply: Reply) -> None:
        head, body = self._head, reply.body
        assert isinstance(body, bytes)
        if self._is_closing:
            return
        goes_on = head.keep_alive and self._body is None and not self._server.is_stopping
        start = reply_head(reply.status, reply.headers)
        if head.is_http_1_0 or not goes_on:
            start += b"\r\nconnection: keep-alive" if goes_on else b"\r\nconnection: close"
        if head.request.method == "HEAD" or reply.status in _BODILESS:
            self._write(start + b"\r\n\r\n")
        elif len(body) > _BUFFER_BYTES:
            self._write(b"%b\r\ncontent-length: %d\r\n\r\n" % (start, len(body)))
            self._write(body)
        else:
            data = b"%b\r\ncontent-length: %d\r\n\r\n%b" % (start, len(body), body)
            self._server.outbox.add(self._transport, data)
        if not goes_on:
            self._close(is_client_sending=self._body is not None)

    async def _send_chunks(self, reply: Reply, chunks: Chunks) -> None:
        head, transport = self._head, self._transport
        if self._is_closing or head.request.method == "HEAD" or reply.status in _BODILESS:
            self._task = None
            return self._send_whole(Reply(reply.status, reply.headers, b""))
        is_chunked = not head.is_http_1_0  # HTTP/1.0 has no chunks: closing the connection ends the body
        goes_on = head.keep_alive and is_chunked and not self._server.is_stopping
        framing = b"\r\ntransfer-encoding: chunked" * is_chunked + b"\r\nconnection: close" * (not goes_on)
        self._owes_continue = False
        self._write(reply_head(reply.status, reply.headers) + framing + b"\r\n\r\n")
        async for chunk in chunks:
            if transport.is_closing() or self._is_closing:
                return None
            if chunk:
                transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
            if self._writable:
                await self._writable
        self._task = None
        if is_chunked and not self._is_closing:
            transport.write(b"0\r\n\r\n")
        if not goes_on or self._body or self._server.is_stopping:
            self._close(is_client_sending=self._body is not None)
        return None

    def _write(self, data: bytes) -> None:
        self._server.outbox.send()
        self._transport.write(data)

    def _read_on(self) -> None:
        """Goes on to the requests that came while a reply was being sent."""
        if not (self._task or self._is_closing):
            self.resume_reading()
            if self._unread:
                self.data_received(b"")

    def _break_off(self) -> None:
        """Leaves the body unfinished, which is the one failure that every client notices."""
        if self._head.is_http_1_0 and not self._transport.is_closing():
            # Here a plain close would be taken for the body's end, so the connection is reset.
            reset = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        self._close()

    def _close(self, is_client_sending: bool = False) -> None:
        self._stop_serving()
        self._server.outbox.send()
        if is_client_sending and not self._transport.is_closing():
            # Closing on unread bytes would reset the connection, and the client would lose the reply.
            self._transport.write_eof()
            self.resume_reading()
        else:
            self._transport.close()

    def _stop_serving(self) -> None:
        self._is_closing, self._unread, self._since = True, b"", self._server.now
        self._drop_body()
        if self._task:
            # Not at once: a task that is cancelled before its first step runs none of its clean-up.
            self._server.loop.call_soon(self._task.cancel)


def _own_failure() -> Reply:
    log.exception("A request failed inside the gateway.")
    return replies.refusal(None, 500, "The gateway failed; its log has the cause.")
