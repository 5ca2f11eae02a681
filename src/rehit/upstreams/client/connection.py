"""One connection to an upstream, and the reply that is arriving on it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Self, cast

import httptools

from rehit.pipeline.exchange import Headers, UpstreamError

_BUFFER_BYTES = 1 << 18  # reading pauses when this much has not been taken
_MAX_HEAD_BYTES = 1 << 20


class ClosedBeforeReply(UpstreamError):
    """The connection ended before the first byte of a reply."""


class Response:
    """A reply as it arrives. Its body is `Chunks`, still in its content encoding."""

    def __init__(self, connection: "Connection") -> None:
        self.status = 0
        self.headers: Headers = []
        self.is_complete = False
        self.error: UpstreamError | None = None
        self.on_broken: Callable[[UpstreamError], None] | None = None
        self.unread: deque[bytes] = deque()
        self.num_unread = 0
        self._connection = connection
        self._waiter: asyncio.Future[None] | None = None

    async def until_headers(self) -> None:
        try:
            while not self.status:
                await self._wait()
        except BaseException:
            await self.aclose()
            raise

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        unread = self.unread
        while not unread:
            if self.is_complete:
                raise StopAsyncIteration
            await self._wait()
        if self.num_unread > _BUFFER_BYTES and self._connection.response is self:
            self._connection.resume_reading()
        chunk, self.num_unread = b"".join(unread), 0
        unread.clear()
        return chunk

    async def aclose(self) -> None:
        if self._connection.response is self:
            self._connection.close()

    def _wait(self) -> asyncio.Future[None]:
        if self.error is not None:
            if self.on_broken:
                self.on_broken(self.error)
            raise self.error.copy()
        self._waiter = self._connection.loop.create_future()
        return self._waiter


class Connection(asyncio.Protocol):
    """Carries one call at a time. It calls `on_idle` when it can take another, and `on_lost` at its end."""

    transport: asyncio.Transport

    def __init__(
        self, name: str, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.response: Response | None = None
        self.active_at = monotonic()
        self._name, self._on_idle, self._on_lost = name, on_idle, on_lost
        self._parser: httptools.HttpResponseParser | None = None
        self._method = ""
        self._head_bytes = 0
        self._is_reusable = False
        self._upload: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None

    def send(self, method: str, start: bytes, rest: AsyncIterator[bytes] | None = None) -> Response:
        """Writes `start`, and then `rest` at the upstream's pace. The reply may come before the end of it."""
        self.response = response = Response(self)
        self._method, self._head_bytes, self.active_at = method, 0, monotonic()
        if self.transport.is_closing():
            self.fail(ClosedBeforeReply(f"{self._name} closed the connection without a reply."))
            return response
        self.transport.write(start)
        self._upload = self.loop.create_task(self._send_rest(rest)) if rest else None
        return response

    def fail(self, error: UpstreamError) -> None:
        if self.response:
            self.response.error = error
            self.response.wake()
        self.close()

    def close(self) -> None:
        self.response = self._parser = None
        if self._upload:
            self._upload.cancel()
        self._on_lost(self)
        self.transport.abort()

    def resume_reading(self) -> None:
        self.active_at = monotonic()
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def is_waiting_for_upstream(self) -> bool:
        return self.response is not None and self.response.num_unread <= _BUFFER_BYTES

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)
        # The usual clients accept these, so servers that send them exist.
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def connection_lost(self, exc: Exception | None) -> None:
        response = self.response
        if response and response.status and exc is None and _ends_at_close(response.headers):
            response.is_complete = True
            response.wake()
            self.close()
        elif self._head_bytes:
            self.fail(UpstreamError(f"{self._name} broke off its reply."))
        else:
            self.fail(ClosedBeforeReply(f"{self._name} closed the connection without a reply."))

    def pause_writing(self) -> None:
        self._writable = self.loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)

    def data_received(self, data: bytes) -> None:
        response, self.active_at = self.response, monotonic()
        if response is None or self._parser is None:  # nothing was asked: a server's goodbye, such as a 408
            return self.close()
        if not response.status:
            if self._head_bytes > _MAX_HEAD_BYTES:
                return self.fail(UpstreamError(f"{self._name} sent over 1 MiB of headers."))
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._is_reusable = False
            if not response.is_complete:
                return self.fail(UpstreamError(f"{self._name} sent a reply that is not HTTP: {error}."))
        response.wake()
        if not response.is_complete:
            if response.num_unread > _BUFFER_BYTES:
                self.transport.pause_reading()
        elif self._is_reusable and not self._upload:
            self._on_idle(self)
        elif self._method != "CONNECT" or response.status != 200:
            self.close()
        return None

    def on_message_begin(self) -> None:
        self._is_reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.response and not self.response.status:  # trailers are dropped
            self.response.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self.response is None or self._parser is None:
            return
        status = self._parser.get_status_code()
        if status < 200:  # 100 Continue or 103 Early Hints; the real reply follows
            self.response.headers = []
            return
        self.response.status = status
        if self._method in ("HEAD", "CONNECT"):  # httptools cannot be told that no body follows
            self.response.is_complete, self.response = True, None

    def on_body(self, content: bytes) -> None:
        if response := self.response:
            response.unread.append(content)
            response.num_unread += len(content)

    def on_message_complete(self) -> None:
        if self.response and self.response.status and self._parser:
            self.response.is_complete, self.response = True, None
            self._is_reusable = self._parser.should_keep_alive()

    async def _send_rest(self, rest: AsyncIterator[bytes]) -> None:
        async for piece in rest:
            if self._writable:
                await self._writable
            if self.transport.is_closing():
                return
            self.transport.write(piece)
            self.active_at = monotonic()
        self._upload = None


def _ends_at_close(headers: Headers) -> bool:
    return not any(name in (b"content-length", b"transfer-encoding") for name, _ in headers)
