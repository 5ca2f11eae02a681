"""An SDK client's own transport as the pipeline's upstream, with its proxies, certificates and timeouts.

A pump reads each reply where the transport can run, in a thread or on the caller's event loop, and hands
the pieces to the pipeline's loop.
"""

import asyncio
import contextvars
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import httpx2

from rehit.pipeline.exchange import Call, Reply, UpstreamError
from rehit.protocols.base import Api

CLIENT_FAILED = "The client's call to the upstream failed"

_DROPPED = {b"content-length", b"content-encoding", b"transfer-encoding", b"connection", b"keep-alive"}
_pumps: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, set[object]]" = weakref.WeakKeyDictionary()


def would_stall_a_pump() -> bool:
    """Whether this thread runs an event loop that is reading replies, which waiting here would stop."""
    try:
        return bool(_pumps.get(asyncio.get_running_loop()))
    except RuntimeError:
        return False


class _Channel:
    """Carries a response, its chunks and then None or an error, from a pump to the pipeline."""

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
            self._upstream.error = item if isinstance(item, Exception) else httpx2.ReadError("cancelled")
            status = 504 if isinstance(item, httpx2.TimeoutException) else 502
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


class ClientUpstream:
    """Sends the pipeline's upstream calls for one request through the caller's own transport."""

    def __init__(self, transport: Any, original: httpx2.Request, service: str, prefix: str) -> None:
        self.service = service
        self.was_used = False
        self.is_drained = False
        self.api: Api | None = None
        self.error: Exception | None = None  # as the transport raised it
        self._transport = transport
        self._original = original
        self._prefix = prefix
        self._context = contextvars.copy_context()  # the caller's, for its tracing

    async def send(self, call: Call) -> Reply:
        self.was_used, self.api = True, call.api
        asked, channel = call.request, _Channel(self)
        target = self._prefix + asked.path + (f"?{asked.query_string}" if asked.query_string else "")
        request = httpx2.Request(
            asked.method,
            self._original.url.copy_with(raw_path=target.encode()),
            headers=[
                header
                for header in asked.headers
                if header[0] not in (b"content-length", b"transfer-encoding")
            ],
            content=asked.body,
            extensions=self._original.extensions,
        )
        try:
            self._start_pump(request, channel)
        except RuntimeError as error:  # no thread can start, or the caller's loop has closed
            channel.emit(error)
        try:
            response = await channel.next()
        except BaseException:
            await channel.aclose()
            raise
        headers = [
            (name.lower(), value) for name, value in response.headers.raw if name.lower() not in _DROPPED
        ]
        return Reply(response.status_code, headers, channel)

    async def aclose(self) -> None:
        """The transport belongs to the client."""

    def _start_pump(self, request: httpx2.Request, channel: _Channel) -> None:
        raise NotImplementedError


class SyncUpstream(ClientUpstream):
    def _start_pump(self, request: httpx2.Request, channel: _Channel) -> None:
        run = self._context.copy().run
        threading.Thread(
            target=run, args=(self._pump, request, channel), name="rehit-call", daemon=True
        ).start()

    def _pump(self, request: httpx2.Request, channel: _Channel) -> None:
        try:
            response = self._transport.handle_request(request)
            try:
                channel.emit(response)
                for chunk in () if channel.is_abandoned else response.iter_bytes():
                    if channel.is_abandoned:
                        break
                    channel.emit(chunk)
            finally:
                response.close()
        except BaseException as error:
            channel.emit(error)
        else:
            channel.emit(None)


class AsyncUpstream(ClientUpstream):
    def __init__(self, transport: Any, original: httpx2.Request, service: str, prefix: str) -> None:
        super().__init__(transport, original, service, prefix)
        self._callers_loop = asyncio.get_running_loop()

    def _start_pump(self, request: httpx2.Request, channel: _Channel) -> None:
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

    async def _pump(self, request: httpx2.Request, channel: _Channel) -> None:
        response = await self._transport.handle_async_request(request)
        try:
            channel.emit(response)
            async for chunk in response.aiter_bytes():
                channel.emit(chunk)
        finally:
            await response.aclose()
