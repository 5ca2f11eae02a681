"""Sends the replies of one turn of the event loop together."""

import asyncio

_MAX_WAITING = 64


class Outbox:
    """Holds one short reply for each transport, until the loop has run what is ready.

    Sending is slow when it must wake the client, and it pushes the gateway's code out of the CPU's caches.
    In a burst, only the first reply pays for that. Call `send` before any other write to the transport.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiting: dict[asyncio.Transport, bytes] = {}

    def add(self, transport: asyncio.Transport, data: bytes) -> None:
        if transport in self._waiting or len(self._waiting) >= _MAX_WAITING:
            self.send()
        if not self._waiting:
            self._loop.call_soon(self.send)
        self._waiting[transport] = data

    def send(self) -> None:
        for transport, data in self._waiting.items():
            if not transport.is_closing():
                transport.write(data)
        self._waiting.clear()
