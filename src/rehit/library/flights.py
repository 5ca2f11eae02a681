"""One computation of a key at a time: by a future within a process, and by a lease among processes."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar

from rehit.core.entry import Entry
from rehit.library.watching import watch_changes, watch_forks
from rehit.stores.base import Change, Purged
from rehit.stores.tiered.store import TieredStore

LEASE_SECONDS = 5.0

_LOOK_SECONDS = 0.25

_leading: ContextVar[tuple[str, ...]] = ContextVar("leading", default=())


class Flight:
    """A computation under way. `outcome` gets the entry, or None if there is nothing to share."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.holder = os.urandom(8).hex()
        self.thread = threading.get_ident()
        self.outcome: Future[Entry | None] = Future()
        self.outcome.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.is_leased = False
        self.outer_keys = _leading.get()
        self.loop: asyncio.AbstractEventLoop | None = None  # the leader's, if it is async

    @property
    def is_stranded(self) -> bool:
        """Whether the leader's event loop has stopped, perhaps for good, with the leader still on it."""
        return self.loop is not None and not self.loop.is_running()

    async def wait(self) -> Entry | None:
        waiting = asyncio.wrap_future(self.outcome)
        try:
            while not waiting.done() and not self.is_stranded:
                await asyncio.wait([waiting], timeout=_LOOK_SECONDS)
        finally:
            waiting.cancel()
        return self.outcome.result() if self.outcome.done() else None


class Flights:
    def __init__(self, store: TieredStore) -> None:
        self._store = store
        self.after_fork()
        watch_forks(self)
        watch_changes(store, self)

    def after_fork(self) -> None:
        self._flights: dict[str, Flight] = {}
        self._leased: set[Flight] = set()
        self._lock = threading.Lock()
        self._is_renewing = False

    def notice(self, change: Change) -> None:
        if isinstance(change, Purged):  # nobody may now join a computation that began before it
            self._flights = {}

    def join(self, key: str) -> tuple[Flight, bool]:
        """The flight for a key, and whether the caller leads it and so must `land` it."""
        mine = Flight(key)
        flight = self._flights.setdefault(key, mine)
        if flight is mine:
            _leading.set((*mine.outer_keys, key))
        return flight, flight is mine

    @staticmethod
    def is_inside(key: str) -> bool:
        """Whether the caller is itself computing this key, so that waiting for it would never end."""
        return key in _leading.get()

    def lease(self, flight: Flight) -> bool:
        return self._note_lease(flight, self._store.lease(flight.key, flight.holder, LEASE_SECONDS))

    async def alease(self, flight: Flight) -> bool:
        return self._note_lease(flight, await self._store.alease(flight.key, flight.holder, LEASE_SECONDS))

    def land(self, flight: Flight, entry: Entry | None) -> None:
        self._announce(flight, entry)
        if flight.is_leased:
            self._store.release(flight.key, flight.holder)

    async def aland(self, flight: Flight, entry: Entry | None) -> None:
        self._announce(flight, entry)
        if flight.is_leased:
            await self._store.arelease(flight.key, flight.holder)

    async def follow(self, flight: Flight) -> Entry | None:
        """Wait for another's flight. A stranded one is set aside, so that the caller can lead the next."""
        entry = await flight.wait()
        if not flight.outcome.done():
            self._forget(flight)
            if flight.is_leased:
                await self._store.arelease(flight.key, flight.holder)
        return entry

    def _announce(self, flight: Flight, entry: Entry | None) -> None:
        _leading.set(flight.outer_keys)
        self._forget(flight)
        flight.outcome.set_result(entry)

    def _forget(self, flight: Flight) -> None:
        flights = self._flights
        if flights.get(flight.key) is flight:
            flights.pop(flight.key, None)
        self._leased.discard(flight)

    def _note_lease(self, flight: Flight, granted: bool) -> bool:
        if granted:
            flight.is_leased = True
            with self._lock:
                self._leased.add(flight)
                if not self._is_renewing:
                    self._is_renewing = True
                    with suppress(RuntimeError):  # the interpreter is shutting down
                        threading.Thread(target=self._renew, name="rehit-leases", daemon=True).start()
        return granted

    def _renew(self) -> None:
        while True:
            time.sleep(LEASE_SECONDS / 4)
            with self._lock:
                flights = self._leased.copy()
                if not flights:
                    self._is_renewing = False
                    return
            for flight in flights:
                if flight.is_stranded:
                    continue
                self._store.lease(flight.key, flight.holder, LEASE_SECONDS)
                if flight.outcome.done():
                    self._store.release(flight.key, flight.holder)
