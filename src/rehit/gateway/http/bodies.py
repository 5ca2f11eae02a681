"""Request bodies that arrive in several reads."""

import asyncio
import io
from collections.abc import Callable
from typing import Self

import httptools

from rehit.gateway.http.heads import MAX_HEAD_BYTES, ProtocolError

_CHUNKED_HEAD = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


class Body:
    """Takes one body's bytes out of what a connection reads.

    The body is either taken whole once `is_complete`, or iterated over while it arrives.
    """

    def __init__(self, length: int | None, on_wanted: Callable[[], None]) -> None:
        """`length` is None for a chunked body. `on_wanted` is called when an iteration runs out of bytes."""
        self.length = length
        self.is_complete = False
        self.num_held = 0
        self._held = io.BytesIO()  # it grows in place, where joining pieces would copy them all at once
        self._remaining = length or 0
        self._framing_bytes = 0  # since the last byte of content
        self._on_wanted = on_wanted
        self._waiter: asyncio.Future[None] | None = None
        self._parser = None
        if length is None:
            self._parser = httptools.HttpRequestParser(self)
            self._parser.feed_data(_CHUNKED_HEAD)

    def feed(self, data: bytes) -> bytes:
        """Returns the bytes that follow the body."""
        if self._parser:
            end = self._feed_chunks(self._parser, data)
        else:
            end = min(self._remaining, len(data))
            self.on_body(data[:end])
            self._remaining -= end
            self.is_complete = not self._remaining
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        return data[end:]

    def take(self) -> bytes:
        held, self._held, self.num_held = self._held, io.BytesIO(), 0
        return held.getvalue()

    def close(self) -> None:
        """Breaks the cycle with the parser, so that the bytes are freed without a collection."""
        self._parser = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self.num_held:
            if self.is_complete:
                raise StopAsyncIteration
            self._waiter = asyncio.get_running_loop().create_future()
            self._on_wanted()
            await self._waiter
        return self.take()

    def on_body(self, content: bytes) -> None:
        self.num_held += self._held.write(content)
        self._framing_bytes = 0

    def on_message_complete(self) -> None:
        self.is_complete = True

    def _feed_chunks(self, parser: httptools.HttpRequestParser, data: bytes) -> int:
        """httptools does not say where a message ended, so it is fed up to each place where one could."""
        start = 0
        while start < len(data) and not self.is_complete:
            if start < 2:  # the closing blank line may have begun in the previous read
                end = start + 1
            else:
                blank_line = data.find(b"\n\r\n", start - 2)
                end = len(data) if blank_line < 0 else blank_line + 3
            self._framing_bytes += end - start
            try:
                parser.feed_data(data[start:end])
            except httptools.HttpParserError as error:
                raise ProtocolError(f"The request's chunks are not valid: {error}.") from None
            if self._framing_bytes > MAX_HEAD_BYTES:
                raise ProtocolError(f"The request's trailers are over {MAX_HEAD_BYTES // 1024} KiB.", 431)
            start = end
        return start
