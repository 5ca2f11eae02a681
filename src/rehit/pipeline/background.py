"""Work that goes on after its request has been answered."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

log = logging.getLogger("rehit")

Result = TypeVar("Result")

LARGE_BYTES = 1 << 18  # work on a body longer than this would hold up other clients
_LARGE_AT_ONCE = 2  # each takes several times its body's size in memory


async def run_sized(num_bytes: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """Does work on this many bytes: at once if they are few, and otherwise in a thread."""
    if num_bytes <= LARGE_BYTES:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_threads(os.getpid()), work, *arguments)


@cache
def _threads(process_id: int) -> ThreadPoolExecutor:
    """A pool for each process, since a fork's child inherits no threads."""
    return ThreadPoolExecutor(_LARGE_AT_ONCE, "rehit-large")


class Background:
    """Holds the tasks that no request waits for, so that a shutdown can wait for them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def drain(self, seconds: float) -> None:
        """Wait for the work, and give up what takes longer."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            log.warning("Background work failed.", exc_info=task.exception())
