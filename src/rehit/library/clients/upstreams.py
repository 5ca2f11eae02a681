"""An SDK client's own transport as the pipeline's upstream, with its proxies, certificates and timeouts.

A pump reads each reply where the transport can run, in a thread or on the caller's event loop, and hands
the pieces to the pipeline's loop.
"""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from rehit.pipeline.exchange import Call, Headers, Reply, UpstreamError
from rehit.protocols.base import Api

CLIENT_FAILED = "The client's call to the upstream failed"

_DROPPED = {b"content-length", b"content-encoding", b"transfer-encoding", b"connection", b"keep-alive"}
_pumps: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[object]]" = weakref.WeakKeyDictionary()


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Headers
    body: bytes


class Sender(Protocol):
    """Sends in place of one request of an SDK, and speaks in the errors of that SDK's HTTP library."""

    @property
    def wait_seconds(self) -> float | None:
        """How long to wait for an identical call in flight: as long as this request's own timeouts."""

    @property
    def socket_path(self) -> str:
        """The Unix socket that the request goes through, if any. The URL then names no service."""

    def send(self, request: HttpRequest) -> AbstractContextManager[tuple[int, Headers, Iterator[bytes]]]:
        """Gives the status, the headers and the decoded body."""

    def timed_out(self, message: str) -> Exception: ...

    def broke_off(self, message: str) -> Exception: ...


class AsyncSender(Sender, Protocol):
    def asend(
        self, request: HttpRequest
    ) -> AbstractAsyncContextManager[tuple[int, Headers, AsyncIterator[bytes]]]: ...


def would_stall_a_pump() -> bool:
    """Whether this thread runs an event loop that is reading replies, which waiting here would stop."""
    try:
        return bool(_pumps.get(asyncio.get_running_loop()))
    except RuntimeError:
        return False


class _Channel:
    """Carries a status and headers, the chunks and then None or an error, from a pump to the pipeline."""

    def __init__(self, upstream: "ClientUpstream") -> None:
        self.is_abandoned = False
        self.on_abandon: Callable[[], object] = lambda: None
        self._upstream = upstream
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Any] = asyncio.Queue()

    def emit(self, item: object) -> None:
        with suppress(RuntimeError):  # the cache was closed
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def next(self) -> Any:
        item = await self._queue.get()
        if isinstance(item, BaseException):
            upstream = self._upstream
            upstream.error = item if isinstance(item, Exception) else upstream.sender.broke_off("cancelled")
            status = 504 if "Timeout" in type(item).__name__ else 502
            raise UpstreamError(f"{CLIENT_FAILED} ({type(item).__name__}).", status)
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (chunk := await self.next()) is None:
            self._upstream.is_drained = True
            raise StopAsyncIteration
        return bytes(chunk)

    async def aclose(self) -> None:
        self.is_abandoned = True
        self.on_abandon()


@dataclass(eq=False)
class ClientUpstream:
    """Sends the pipeline's upstream calls for one request through the caller's own transport."""

    sender: Sender
    root: str  # the URL that the pipeline's paths are appended to
    service: str
    authorized: Callable[[HttpRequest], HttpRequest] | None
    was_used: bool = False
    is_drained: bool = False
    api: Api | None = None
    error: Exception | None = None  # as the transport raised it
    _context: contextvars.Context = field(
        default_factory=contextvars.copy_context
    )  # for the caller's tracing

    async def send(self, call: Call) -> Reply:
        self.was_used, self.api = True, call.api
        asked, channel = call.request, _Channel(self)
        url = self.root + asked.path + (f"?{asked.query_string}" if asked.query_string else "")
        headers = [item for item in asked.headers if item[0] not in (b"content-length", b"transfer-encoding")]
        headers.append((b"content-length", b"%d" % len(asked.body)))
        request = HttpRequest(asked.method, url, headers, asked.body)
        if self.authorized is not None:
            request = self.authorized(request)
        try:
            self._start_pump(request, channel)
        except RuntimeError as error:  # no thread can start, or the caller's loop has closed
            channel.emit(error)
        try:
            status, headers = await channel.next()
        except BaseException:
            await channel.aclose()
            raise
        headers = [(name.lower(), value) for name, value in headers if name.lower() not in _DROPPED]
        return Reply(status, headers, channel)

    async def aclose(self) -> None:
        """The transport belongs to the client."""

    def _start_pump(self, request: HttpRequest, channel: _Channel) -> None:
        raise NotImplementedError


class SyncUpstream(ClientUpstream):
    def _start_pump(self, request: HttpRequest, channel: _Channel) -> None:
        run = self._context.copy().run
        threading.Thread(
            target=run, args=(self._pump, request, channel), name="rehit-call", daemon=True
        ).start()

    def _pump(self, request: HttpRequest, channel: _Channel) -> None:
        try:
            with self.sender.send(request) as (status, headers, chunks):
                channel.emit((status, headers))
                for chunk in () if channel.is_abandoned else chunks:
                    if channel.is_abandoned:
                        break
                    channel.emit(chunk)
        except BaseException as error:
            channel.emit(error)
        else:
            channel.emit(None)


@dataclass(eq=False)
class AsyncUpstream(ClientUpstream):
    sender: AsyncSender
    _callers_loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def _start_pump(self, request: HttpRequest, channel: _Channel) -> None:
        pump = self._pump(request, channel)
        try:
            future = self._context.copy().run(asyncio.run_coroutine_threadsafe, pump, self._callers_loop)
        except RuntimeError:
            pump.close()
            raise
        channel.on_abandon = future.cancel
        pumps = _pumps.setdefault(self._callers_loop, set())
        pumps.add(future)
        future.add_done_callback(pumps.discard)
        future.add_done_callback(
            lambda _: channel.emit(asyncio.CancelledError() if future.cancelled() else future.exception())
        )

    async def _pump(self, request: HttpRequest, channel: _Channel) -> None:
        async with self.sender.asend(request) as (status, headers, chunks):
            channel.emit((status, headers))
            async for chunk in chunks:
                channel.emit(chunk)
