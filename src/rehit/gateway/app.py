"""The ASGI app: carries requests to the pipeline and its replies back."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from time import perf_counter
from typing import Any

from rehit.core.units import format_size
from rehit.pipeline.exchange import Chunks, Reply, Request, UpstreamError, header_value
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
_TICK_SECONDS = 0.04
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
        self._watch = _DisconnectWatch()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/rehit/") or scope["path"] == "/rehit":
            return await self._admin(scope, receive, send)
        started = perf_counter()
        path, query_string = scope["raw_path"].decode("latin-1"), scope["query_string"].decode("latin-1")
        request = Request(scope["method"], path, query_string, scope["headers"], b"")
        reply = None
        try:
            if continuation := scope["state"].get(CONTINUATION):
                self._watch.add(receive)
                reply = await continuation()
            elif (reply := await self._read_body(request, receive)) is None:
                if request.rest is None:
                    self._watch.add(receive)
                reply = await self._handler(request)
            await _send_reply(reply, request.method, send)
        except _ClientLeft:
            pass
        except asyncio.CancelledError:
            if not self._watch.has_disconnected(receive):
                raise
        finally:
            self._watch.discard(receive)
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

    def __init__(self) -> None:
        self._young: dict[Receive, asyncio.Task[Any] | None] = {}
        self._aged: dict[Receive, asyncio.Task[Any] | None] = {}  # those that were there at the last tick
        self._watchers: dict[Receive, asyncio.Task[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, receive: Receive) -> None:
        self._young[receive] = asyncio.current_task()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def discard(self, receive: Receive) -> None:
        if self._young.pop(receive, None) or self._aged.pop(receive, None):
            return
        if watcher := self._watchers.pop(receive, None):
            watcher.cancel()

    def has_disconnected(self, receive: Receive) -> bool:
        return receive in self._watchers and self._watchers[receive].done()

    def _tick(self) -> None:
        for receive, task in self._aged.items():
            self._watchers[receive] = asyncio.create_task(_cancel_on_disconnect(receive, task))
        self._aged, self._young = self._young, {}
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_TICK_SECONDS, self._tick) if self._aged else None


async def _cancel_on_disconnect(receive: Receive, task: "asyncio.Task[Any] | None") -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if task is not None:
        task.cancel()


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
    if not isinstance(body, bytes):
        return await _send_chunks(body, send)
    start = 0
    while len(body) - start > _SLICE_BYTES:
        await send(
            {"type": "http.response.body", "body": body[start : start + _SLICE_BYTES], "more_body": True}
        )
        start += _SLICE_BYTES
    await send({"type": "http.response.body", "body": body[start:]})
    return None


async def _send_chunks(body: Chunks, send: Send) -> None:
    try:
        async for chunk in body:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    except UpstreamError as error:
        # Leaving the body unfinished drops the connection: the one failure that every client notices.
        log.warning("%s The client's connection is dropped, so that it sees the failure.", error)
    else:
        await send({"type": "http.response.body", "body": b""})


def _log_request(request: Request, reply: Reply | None, seconds: float) -> None:
    """No query string, header or body: they can hold credentials and prompts."""
    outcome = "- client left"
    if reply:
        words = [value or name for name, value in status.parameters(reply.headers).items() if name != "key"]
        outcome = f"{reply.status} {' '.join(words) or 'refused'}"
    request_log.info("%s %s %s %.1f ms", request.method, request.path, outcome, seconds * 1000)
