"""A memoised call in flight, which callers in other threads and event loops can wait for."""

import asyncio
import threading
from concurrent.futures import Future
from contextvars import ContextVar

from rehit.core.entry import Entry
from rehit.pipeline.single_flight import SingleFlight

LEASE_SECONDS = 5.0  # longer than the gateway's, since a function may hold the interpreter lock

_POLL_SECONDS = 0.25

_computing: ContextVar[tuple[str, ...]] = ContextVar("computing", default=())


class Computation:
    """The leader computes and calls `finish`. `outcome` gets the entry, or None if there is none to share."""

    def __init__(
        self, flights: "SingleFlight[Computation]", key: str, loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        self.thread = threading.get_ident()
        self.outcome: Future[Entry | None] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that no waiter can cancel it
        # An async leader's event loop may stop for good while the leader is still on it.
        self.lease = flights.lease(key, is_alive=lambda: loop is None or loop.is_running())
        self._flights, self._key, self._outer_keys = flights, key, _computing.get()

    def join(self) -> "Computation":
        """The computation in flight for the key. If that is this one, the caller is its leader."""
        leader = self._flights.join(self._key, self)
        if leader is self:
            _computing.set((*self._outer_keys, self._key))
        return leader

    def finish(self, entry: Entry | None) -> None:
        """The leader then releases the lease."""
        _computing.set(self._outer_keys)
        self._flights.remove(self._key, self)
        self.outcome.set_result(entry)

    async def wait(self) -> Entry | None:
        """If the leader's loop stops, the computation is dropped, so that the caller can lead the next."""
        waiting = asyncio.wrap_future(self.outcome)
        try:
            while not waiting.done() and self.lease.is_alive():
                await asyncio.wait([waiting], timeout=_POLL_SECONDS)
        finally:
            waiting.cancel()
        if self.outcome.done():
            return self.outcome.result()
        self._flights.remove(self._key, self)
        await self.lease.arelease()
        return None


def is_computing(key: str) -> bool:
    """Whether the caller is itself computing this key, so that waiting for it would never end."""
    return key in _computing.get()
