"""The ASGI app: carries requests to the pipeline and its replies back."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from time import perf_counter
from typing import Any

from rehit.core.units import format_size
from rehit.pipeline.exchange import Reply, Request, UpstreamError, header_value
from rehit.pipeline.reply import replies, status
from rehit.protocols.registry import find_api

log = logging.getLogger("rehit")
request_log = logging.getLogger("rehit.requests")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Handler = Callable[[Request], Awaitable[Reply]]

CONTINUATION = "rehit.continuation"  # the scope's key for a request that the fast path has begun

_HELD_UPLOAD_BYTES = 1 << 20  # on a route that is not cached, a longer body is passed on as it comes
_SLICE_BYTES = 1 << 18  # long replies go out in slices, so a slow client's socket buffers no copy
_WATCH_AFTER_SECONDS = 0.06
_BODILESS = (204, 304)


class _ClientLeft(Exception):
    pass


class Gateway:
    """The ASGI app. Sends /rehit/ to the admin routes, and every other request to the handler."""

    def __init__(self, handler: Handler, admin: App, max_body_bytes: int) -> None:
        self._handler = handler
        self._admin = admin
        self._max_body_bytes = max_body_bytes
        self._verbose = request_log.isEnabledFor(logging.INFO)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/rehit/") or scope["path"] == "/rehit":
            return await self._admin(scope, receive, send)
        started = perf_counter()
        path, query_string = scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")
        request = Request(scope["method"], path, query_string, scope["headers"], b"")
        reply = watch = None
        try:
            if continuation := scope["state"].get(CONTINUATION):
                watch = _DisconnectWatch(receive)
                reply = await continuation()
            elif (reply := await self._read_body(request, receive)) is None:
                watch = None if request.rest else _DisconnectWatch(receive)
                reply = await self._handler(request)
            await _send_reply(reply, request.method, send)
        except _ClientLeft:
            pass
        except asyncio.CancelledError:
            if not (watch and watch.has_disconnected):
                raise
        finally:
            if watch:
                watch.pending.cancel()
            if reply is not None and not isinstance(reply.body, bytes):
                await reply.body.aclose()
            if self._verbose:
                _log_request(request, reply, perf_counter() - started)

    async def _read_body(self, request: Request, receive: Receive) -> Reply | None:
        """Reads the body into the request. Returns a 413 reply if it is too long."""
        api = find_api(request.method, request.path)
        limit = self._max_body_bytes if api else _HELD_UPLOAD_BYTES
        declared = header_value(request.headers, b"content-length")
        held, size, has_more = [], int(declared) if declared.isdigit() else 0, True
        while has_more and size <= limit:
            chunk, has_more = await _next_chunk(receive)
            held.append(chunk)
            size += 0 if declared else len(chunk)
        if size <= limit:
            request.body = b"".join(held)
            return None
        if api:
            message = f"The request is over {format_size(limit)}, this gateway's limit (--max-body)."
            return replies.refusal(api, 413, message)
        request.rest = _upload(b"".join(held), has_more, receive)
        return None


class _DisconnectWatch:
    """Cancels a request whose client has left. A watcher costs a task, so quick requests never get one."""

    def __init__(self, receive: Receive) -> None:
        self._receive, self._request = receive, asyncio.current_task()
        self.has_disconnected = False
        self.pending: asyncio.Handle | asyncio.Task[None]
        self.pending = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start)

    def _start(self) -> None:
        self.pending = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if self._request is not None:
            self.has_disconnected = self._request.cancel()


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    message = await receive()
    if message["type"] != "http.request":
        raise _ClientLeft
    return message.get("body", b""), message.get("more_body", False)


async def _upload(held: bytes, has_more: bool, receive: Receive) -> AsyncIterator[bytes]:
    yield held
    while has_more:
        chunk, has_more = await _next_chunk(receive)
        yield chunk


async def _send_reply(reply: Reply, method: str, send: Send) -> None:
    body, headers = reply.body, reply.headers
    if isinstance(body, bytes) and method != "HEAD" and reply.status not in _BODILESS:
        headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    try:
        async for chunk in _slices(body) if isinstance(body, bytes) else body:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except UpstreamError as error:
        # Leaving the body unfinished drops the connection: the one failure that every client notices.
        log.warning("%s The client's connection is dropped, so that it sees the failure.", error)
    else:
        await send({"type": "http.response.body", "body": b""})


async def _slices(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), _SLICE_BYTES):
        yield body[start : start + _SLICE_BYTES]


def _log_request(request: Request, reply: Reply | None, seconds: float) -> None:
    """No query string, header or body: they can hold credentials and prompts."""
    outcome = "- client left"
    if reply:
        words = [value or name for name, value in status.parameters(reply.headers).items() if name != "key"]
        outcome = f"{reply.status} {' '.join(words) or 'refused'}"
    request_log.info("%s %s %s %.1f ms", request.method, request.path, outcome, seconds * 1000)
