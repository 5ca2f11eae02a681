"""Single flight across processes: one holds a lease on the key and makes the call, and the rest wait."""

import asyncio
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from rehit.stores.tiered import TieredStore

Found = TypeVar("Found")

LEASE_SECONDS = 3.0  # so long after its holder dies, another takes over
_PATIENCE_SECONDS = 600.0


@asynccontextmanager
async def turn(
    store: TieredStore, name: str, look: Callable[[], Awaitable[Found | None]]
) -> AsyncIterator[Found | None]:
    """Gives what `look` finds once another process has stored it, or None: then it is our turn."""
    holder = secrets.token_hex(8)
    loop = asyncio.get_running_loop()
    deadline, pause = loop.time() + _PATIENCE_SECONDS, 0.01
    while not await store.alease(name, holder, LEASE_SECONDS):
        await asyncio.sleep(pause * random.uniform(0.5, 1))
        pause = min(pause * 1.5, 0.2)
        found = await look()
        if found is not None or loop.time() > deadline:
            yield found
            return
    renewal = asyncio.create_task(_renew(store, name, holder))
    try:
        yield await look()  # the last holder may have finished since our miss
    finally:
        renewal.cancel()
        await asyncio.shield(store.arelease(name, holder))


async def _renew(store: TieredStore, name: str, holder: str) -> None:
    while True:
        await asyncio.sleep(LEASE_SECONDS / 4)
        await store.alease(name, holder, LEASE_SECONDS)
