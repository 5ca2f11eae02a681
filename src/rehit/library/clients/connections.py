"""Gives each process and each event loop connections of its own.

An SDK client keeps one pool. After a fork, parent and child would read each other's replies from a shared
socket and store them; on a new event loop, the old loop's sockets raise.
"""

import asyncio
import os
from typing import Any

import httpx2

from rehit.library.clients.httpx_adapter import for_forked_child, transport_of, with_empty_pool


class Connections:
    """Chooses the transport for a request, with a pool that belongs to the current process and loop."""

    def __init__(self, http_client: Any) -> None:
        self.http_client = http_client  # holding it also keeps its connections open
        self._pid = os.getpid()
        self._copies: dict[tuple[int, asyncio.AbstractEventLoop | None, int], Any] = {}

    def transport_for(self, url: httpx2.URL) -> Any:
        transport, pid = transport_of(self.http_client, url), os.getpid()
        loop = asyncio.get_running_loop() if isinstance(self.http_client, httpx2.AsyncClient) else None
        if loop is None and pid == self._pid:
            return transport
        owner = pid, loop, id(transport)
        if (own := self._copies.get(owner)) is None:
            for other in list(self._copies):
                if other[1] is not None and other[1].is_closed():
                    self._copies.pop(other, None)
            # Within one process, an unknown transport is as safe as it is without rehit.
            own = (
                (with_empty_pool(transport) or transport) if pid == self._pid else for_forked_child(transport)
            )
            own = self._copies.setdefault(owner, own)
        return own

    def close(self) -> None:
        for transport in self._take(None):
            transport.close()
        self.http_client.close()

    async def aclose(self) -> None:
        for transport in self._take(asyncio.get_running_loop()):
            await transport.aclose()
        await self.http_client.aclose()

    def _take(self, loop: asyncio.AbstractEventLoop | None) -> list[Any]:
        return [self._copies.pop(owner) for owner in list(self._copies) if owner[:2] == (os.getpid(), loop)]
