"""Passes an upstream's reply on, and hands a whole copy of it to the recorder before its end."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Chunks, UpstreamError

_TAIL_BYTES = 64 * 1024


class Capture:
    """A reply's body. It is read to its end even if the program stops reading, so that a replay has it all.

    `record` takes the bytes so far and whether they are all that will come, and says whether it is done.
    """

    def __init__(
        self,
        body: Chunks,
        is_ending: Callable[[bytes], bool],
        record: Callable[[bytes | None, bool], Awaitable[bool]],
        background: Background,
    ) -> None:
        self._unread: asyncio.Queue[bytes | UpstreamError | None] = asyncio.Queue()
        background.start(self._read(body, is_ending, record))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := await self._unread.get()) is not None:
            if isinstance(chunk, UpstreamError):
                raise chunk
            yield chunk

    async def aclose(self) -> None:
        pass

    async def _read(
        self,
        body: Chunks,
        is_ending: Callable[[bytes], bool],
        record: Callable[[bytes | None, bool], Awaitable[bool]],
    ) -> None:
        held, is_recorded, end = bytearray(), False, None
        try:
            async for chunk in body:
                held += chunk
                # An SDK stops at the final event, and its next request must find the recording.
                if not is_recorded and is_ending(bytes(held[-_TAIL_BYTES:])):
                    is_recorded = await record(bytes(held), False)
                self._unread.put_nowait(chunk)
        except UpstreamError as error:
            end = error
        finally:
            with suppress(Exception):
                if not is_recorded:
                    await record(None if end else bytes(held), True)
            self._unread.put_nowait(end)
            await body.aclose()
