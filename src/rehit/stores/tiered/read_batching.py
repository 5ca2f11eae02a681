"""Turns an event loop's many small reads into few round trips."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice

from rehit.core.entry import Entry

Read = Callable[[Sequence[str]], list[Entry | None]]
_Waiter = tuple[Sequence[str], "asyncio.Future[list[Entry | None]]"]

_MAX_KEYS = 8  # a larger read is sent alone, so that it does not delay small ones


class ReadBatcher:
    """Batches reads: those that arrive while one is in flight wait, and are then sent together."""

    def __init__(self) -> None:
        self._rounds: dict[asyncio.AbstractEventLoop, tuple[list[_Waiter], asyncio.Task[None]]] = {}

    async def read(self, read: Read, keys: Sequence[str]) -> list[Entry | None]:
        """Read the keys with `read`, a blocking function that never raises."""
        loop = asyncio.get_running_loop()
        if len(keys) > _MAX_KEYS:
            return await loop.run_in_executor(None, read, keys)
        if loop not in self._rounds:
            waiting: list[_Waiter] = []
            task = loop.create_task(_drain(read, waiting, lambda: self._end(loop, waiting)))
            task.add_done_callback(lambda _: self._end(loop, waiting))  # it may be cancelled before it starts
            self._rounds[loop] = (waiting, task)
        future: asyncio.Future[list[Entry | None]] = loop.create_future()
        self._rounds[loop][0].append((keys, future))
        return await future

    def _end(self, loop: asyncio.AbstractEventLoop, waiting: list[_Waiter]) -> None:
        if loop in self._rounds and self._rounds[loop][0] is waiting:
            del self._rounds[loop]
        for keys, future in waiting:
            if not future.done():
                future.set_result([None] * len(keys))


async def _drain(read: Read, waiting: list[_Waiter], end: Callable[[], None]) -> None:
    while count := len(waiting):
        keys = [key for some, _ in waiting for key in some]
        found = iter(await asyncio.get_running_loop().run_in_executor(None, read, keys))
        for some, future in waiting[:count]:
            entries = list(islice(found, len(some)))
            if not future.done():
                future.set_result(entries)
        del waiting[:count]
    end()
