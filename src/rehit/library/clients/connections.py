"""Gives each process and each event loop connections of its own.

An SDK client keeps one pool. After a fork, parent and child would read each other's replies from a shared
socket and store them; on a new event loop, the old loop's sockets raise.
"""

import asyncio
import os
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.clients.httpx_adapter import has_connections, transport_of, with_empty_pool


class Connections:
    """Chooses the transport for a request, with a pool that belongs to the current process and loop."""

    def __init__(self, http_client: Any, closes_original: bool) -> None:
        self.http_client = http_client  # holding it also keeps its connections open
        self._closes_original = closes_original
        self._is_async = hasattr(http_client, "aclose")
        self._pid = os.getpid()
        # By process, loop and the client's transport: that transport, and the one to use in its place.
        self._chosen: dict[tuple[int, asyncio.AbstractEventLoop | None, int], tuple[Any, Any]] = {}

    def transport_for(self, url: Any) -> Any:
        transport, pid = transport_of(self.http_client, url), os.getpid()
        owner = pid, asyncio.get_running_loop() if self._is_async else None, id(transport)
        if (chosen := self._chosen.get(owner)) is None:
            for other in list(self._chosen):
                if other[1] is not None and other[1].is_closed():
                    self._chosen.pop(other, None)
            chosen = self._chosen.setdefault(owner, (transport, self._choose(transport, pid)))
        return chosen[1]

    def close(self) -> None:
        for transport in self._take_copies(None):
            transport.close()
        if self._closes_original:
            self.http_client.close()

    async def aclose(self) -> None:
        for transport in self._take_copies(asyncio.get_running_loop()):
            await transport.aclose()
        if self._closes_original:
            await self.http_client.aclose()

    def _choose(self, transport: Any, pid: int) -> Any:
        """Sockets that are open already may be those of a parent that used the client before it forked."""
        if pid == self._pid and not self._is_async and not has_connections(transport):
            return transport
        # Within one process, an unknown transport is as safe as it is without rehit.
        if (own := with_empty_pool(transport)) is None and pid != self._pid:
            raise ConfigError(
                f"A wrapped client cannot use its {type(transport).__name__} after a fork, since parent and "
                "child could read each other's replies. Create and wrap the client in the child."
            )
        return own or transport

    def _take_copies(self, loop: asyncio.AbstractEventLoop | None) -> list[Any]:
        taken = [self._chosen.pop(owner) for owner in list(self._chosen) if owner[:2] == (os.getpid(), loop)]
        return [own for original, own in taken if own is not original]
