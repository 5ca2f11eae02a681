"""Lets the log and the tracer see each request to its end, without taking hits off the fast path."""

from collections.abc import AsyncIterator, Callable
from functools import partial
from time import time_ns

from rehit.gateway.http.routes import Handler
from rehit.pipeline.exchange import Chunks, Continuation, Reply, Request

# Takes the reply, or None if the client left before it; the time at which a streamed one began, in
# nanoseconds since the epoch; and whether the reply reached its end.
OnEnd = Callable[[Reply | None, int | None, bool], None]


def observed(handler: Handler, on_start: Callable[[Request], OnEnd]) -> Handler:
    def handle(request: Request) -> Reply | Continuation:
        on_end = on_start(request)
        begun = handler(request)
        if not isinstance(begun, Reply):
            return partial(_finish, begun, on_end)
        on_end(begun, None, True)
        return begun

    return handle


async def _finish(continuation: Continuation, on_end: OnEnd) -> Reply:
    try:
        reply = await continuation()
    except BaseException:
        on_end(None, None, False)
        raise
    if isinstance(reply.body, bytes):
        on_end(reply, None, True)
        return reply
    return Reply(reply.status, reply.headers, _ObservedChunks(reply.body, partial(on_end, reply, time_ns())))


class _ObservedChunks:
    def __init__(self, body: Chunks, on_end: Callable[[bool], None]) -> None:
        self._body, self._on_end, self._is_complete = body, on_end, False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._body:
            yield chunk
        self._is_complete = True

    async def aclose(self) -> None:
        self._on_end(self._is_complete)
        await self._body.aclose()
