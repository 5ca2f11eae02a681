"""Looks at a reply's body on its way past."""

from collections.abc import Callable
from typing import Self

from rehit.pipeline.exchange import Chunks, Reply, UpstreamError


class WatchedChunks:
    """Reports a body's first chunk, and once that it is over and whether it broke."""

    def __init__(
        self, body: Chunks, on_first: Callable[[bytes], None], on_end: Callable[[bool], None] | None
    ) -> None:
        self._body, self._chunks = body, aiter(body)
        self._on_first: Callable[[bytes], None] | None = on_first
        self._on_end = on_end
        self._held: bytes | None = None

    async def wait_for_first(self) -> bool:
        """False if the body ended with no byte. The chunk is still there to be read."""
        self._held = await anext(self, None)
        return self._held is not None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._held is not None:
            chunk, self._held = self._held, None
            return chunk
        try:
            chunk = await anext(self._chunks)
        except (StopAsyncIteration, UpstreamError) as end:
            self._end(isinstance(end, UpstreamError))
            raise
        if on_first := self._on_first:
            self._on_first = None
            on_first(chunk)
        return chunk

    async def aclose(self) -> None:
        self._end(False)
        await self._body.aclose()

    def _end(self, is_broken: bool) -> None:
        if on_end := self._on_end:
            self._on_end = None
            on_end(is_broken)


def watch(
    reply: Reply, on_first: Callable[[bytes], None], on_end: Callable[[bool], None] = lambda _: None
) -> Reply:
    if not isinstance(reply.body, bytes):
        return Reply(reply.status, reply.headers, WatchedChunks(reply.body, on_first, on_end))
    on_first(reply.body)
    on_end(False)
    return reply
