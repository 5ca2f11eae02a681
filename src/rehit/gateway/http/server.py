"""Accepts connections, times them out, and lets them finish at the end."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from rehit.gateway.http.connection import Connection
from rehit.gateway.http.half_sent import HalfSent
from rehit.gateway.http.outbox import Outbox
from rehit.gateway.http.routes import App

_BACKLOG = 4096


class Limits(NamedTuple):
    idle_seconds: float = 75  # longer than clients and load balancers keep a connection, so they close first
    request_seconds: float = 60  # for a whole head, and for each silence within a body
    unread_reply_seconds: float = 600
    linger_seconds: float = 10  # how long a refused client may go on sending
    grace_seconds: float = 600  # at the end; as long as the SDKs wait for an answer
    half_sent_bytes: int = 256_000_000
    check_seconds: float = 1


_DEFAULT_LIMITS = Limits()


class Server:
    """What the connections of one listening socket share."""

    def __init__(self, app: App, limits: Limits) -> None:
        self.app, self.limits = app, limits
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time()  # as of the last check, which spares each request a timer of its own
        self.half_sent = HalfSent(limits.half_sent_bytes)
        self.outbox = Outbox(self.loop)
        self.is_stopping = False
        self._connections: set[Connection] = set()
        self._all_closed = asyncio.Event()

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if self.is_stopping and not self._connections:
            self._all_closed.set()

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(self.limits.check_seconds)
            self.now = self.loop.time()
            self.half_sent.refuse_stalled()
            for connection in list(self._connections):
                connection.check_timeouts()
                if self.is_stopping:
                    connection.close_if_idle()

    async def drain(self) -> None:
        """Waits for the requests under way. Cancelling it drops them."""
        self.is_stopping = True
        try:
            for connection in list(self._connections):
                connection.close_if_idle()
            if self._connections:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._all_closed.wait(), self.limits.grace_seconds)
        finally:
            for connection in list(self._connections):
                connection.abort()


@asynccontextmanager
async def serving(app: App, listener: socket.socket, limits: Limits = _DEFAULT_LIMITS) -> AsyncIterator[None]:
    """Serves on a bound socket for as long as the block runs. Then it closes the socket and drains.

    It needs neither the main thread nor signals, so a gateway can run inside another program.
    """
    server = Server(app, limits)
    accepting = await server.loop.create_server(lambda: Connection(server), sock=listener, backlog=_BACKLOG)
    checking = asyncio.create_task(server.keep_checking())
    try:
        yield
    finally:
        accepting.close()
        try:
            await server.drain()
        finally:
            checking.cancel()
