"""Single flight across processes: one holds a lease on the key and makes the call, and the rest wait."""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from rehit.stores.tiered.store import TieredStore

Found = TypeVar("Found")

LEASE_SECONDS = 3.0  # so long after its holder dies, another takes over
_NOTICE_SECONDS = 3.0  # for each waiter in turn to see it
_PATIENCE_SECONDS = 600.0


@asynccontextmanager
async def turn(
    store: TieredStore, name: str, look: Callable[[], Awaitable[Found | None]], was_stored: Callable[[], bool]
) -> AsyncIterator[Found | None]:
    """Gives what `look` finds once another process has stored it, or None: then it is our turn.

    A holder whose answer could not be stored says so by a second lease, so that the rest do not queue.
    """
    notice = f"{name}:unstored"
    holder = secrets.token_hex(8)
    loop = asyncio.get_running_loop()
    deadline, pause, has_waited = loop.time() + _PATIENCE_SECONDS, 0.01, False
    while not await store.alease(name, holder, LEASE_SECONDS):
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause, has_waited = min(pause * 1.5, 0.2), True
        found = await look()
        if found is not None or loop.time() > deadline:
            yield found
            return
    if has_waited and not await store.alease(notice, holder, 0.001):
        await store.arelease(name, holder)
        yield await look()
        return
    renewal = asyncio.create_task(_renew(store, name, holder))
    try:
        found = await look()  # the last holder may have finished since our miss
        yield found
        if found is None and not was_stored():
            await store.alease(notice, holder, _NOTICE_SECONDS)
    finally:
        renewal.cancel()
        await asyncio.shield(store.arelease(name, holder))


async def _renew(store: TieredStore, name: str, holder: str) -> None:
    while True:
        await asyncio.sleep(LEASE_SECONDS / 4)
        await store.alease(name, holder, LEASE_SECONDS)
