"""Undoes a reply's gzip encoding as it arrives."""

import asyncio
import zlib
from typing import Self

from rehit.pipeline.exchange import Chunks, UpstreamError

DECODED = (b"gzip", b"x-gzip", b"deflate")

_PIECE_BYTES = 1 << 18  # so that a small reply that unpacks to gigabytes is never held at once
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Decompressed:
    """The `Chunks` of a compressed body, decompressed."""

    def __init__(self, body: Chunks) -> None:
        self._body, self._chunks = body, aiter(body)
        self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._pending = b""
        self._has_more = self._has_begun = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while True:
            if self._pending or self._has_more:
                await asyncio.sleep(0)
            elif (chunk := await anext(self._chunks, None)) is not None:
                self._pending, self._has_begun = chunk, True
            elif self._decoder.eof or not self._has_begun:
                raise StopAsyncIteration
            else:
                raise UpstreamError("The upstream's compressed reply stopped before its end.")
            if self._decoder.eof and self._pending:  # a gzip body may have several members
                self._decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece = self._decoder.decompress(self._pending, _PIECE_BYTES)
            except zlib.error:
                raise UpstreamError("The upstream's compressed reply is damaged.") from None
            self._pending = self._decoder.unused_data if self._decoder.eof else self._decoder.unconsumed_tail
            self._has_more = len(piece) == _PIECE_BYTES
            if piece:
                return piece

    async def aclose(self) -> None:
        await self._body.aclose()
