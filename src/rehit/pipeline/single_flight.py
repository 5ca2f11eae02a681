"""Single flight: one computation of a key at a time, which other callers wait for.

Within a process, callers find the computation by its name. Between processes, a lease elects the one that
computes, and the others poll the store for its entry.
"""

import asyncio
import os
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Generic, TypeVar

from rehit.core.bounded import BoundedMap
from rehit.stores.changes.listeners import on_purge
from rehit.stores.lifecycle import on_fork
from rehit.stores.tiered.store import TieredStore

Work = TypeVar("Work")
Found = TypeVar("Found")

LEASE_SECONDS = 3.0  # another process takes over this long after the holder dies
_NOTICE_SECONDS = 3.0  # long enough for each waiter in turn to see the notice
_PATIENCE_SECONDS = 600.0
_MAX_DOUBTED = 4096


class SingleFlight(Generic[Work]):
    """Lists the computations that this process has in flight, and renews their leases.

    A purge empties the list, since work that began before a purge must not answer a caller who came after it.
    """

    _is_renewing: bool

    def __init__(self, store: TieredStore, lease_seconds: float = LEASE_SECONDS) -> None:
        self.store = store
        self.lease_seconds = lease_seconds
        self._doubted: BoundedMap[str, bool] = BoundedMap(_MAX_DOUBTED)
        self._reset()
        on_fork(child=self._reset)
        on_purge(store, self._forget_all)

    def get(self, name: Hashable) -> Work | None:
        return self._work.get(name)

    def join(self, name: Hashable, work: Work) -> Work:
        """The work already in flight under this name, or else the given work, which is then listed."""
        return self._work.setdefault(name, work)

    def add(self, name: Hashable, work: Work) -> None:
        self._work[name] = work

    def remove(self, name: Hashable, work: Work) -> None:
        listed = self._work
        if listed.get(name) is work:
            listed.pop(name, None)

    def lease(self, name: str, is_alive: Callable[[], bool] = lambda: True) -> "Lease":
        """A lease that is not yet taken. Once taken, it is renewed for as long as `is_alive` says so."""
        lease = Lease(self, name, is_alive)
        if self._doubted.pop(name, False):
            lease.patience_seconds = 0
        return lease

    def doubt(self, name: str) -> None:
        """A caller gave up on this computation. It may have hung, so the retry waits for no other process."""
        self._doubted[name] = True

    def start_renewing(self, lease: "Lease") -> None:
        with self._lock:
            self.leases.add(lease)
            if not self._is_renewing:
                self._is_renewing = True
                with suppress(RuntimeError):  # the interpreter is shutting down
                    threading.Thread(target=self._renew, name="rehit-leases", daemon=True).start()

    def _reset(self) -> None:
        self._work: dict[Hashable, Work] = {}
        self.leases: set[Lease] = set()
        self._lock = threading.Lock()
        self._is_renewing = False

    def _forget_all(self, _: object) -> None:
        self._work = {}

    def _renew(self) -> None:
        while True:
            time.sleep(self.lease_seconds / 4)
            with self._lock:
                leases = self.leases.copy()
                if not leases:
                    self._is_renewing = False
                    return
            for lease in leases:
                if lease.is_alive():
                    self.store.lease(lease.name, lease.holder, self.lease_seconds)
                    if lease not in self.leases:  # it was released while being renewed
                        self.store.release(lease.name, lease.holder)


class Lease:
    """One caller's claim to compute a key, among all the processes that share a store."""

    def __init__(self, flights: SingleFlight[Work], name: str, is_alive: Callable[[], bool]) -> None:
        self.name, self.is_alive = name, is_alive
        self.patience_seconds = _PATIENCE_SECONDS  # how long `held` waits for another process
        self.holder = os.urandom(8).hex()
        self._flights, self._store = flights, flights.store

    def take(self) -> bool:
        """False while another process holds the lease."""
        return self._taken(self._store.lease(self.name, self.holder, self._flights.lease_seconds))

    async def atake(self) -> bool:
        return self._taken(await self._store.alease(self.name, self.holder, self._flights.lease_seconds))

    def doubt(self) -> None:
        """Lets the lease run out, since its holder's work may have hung."""
        self.is_alive = lambda: False
        self._flights.doubt(self.name)

    def release(self) -> None:
        if self._stop_renewing():
            self._store.release(self.name, self.holder)

    async def arelease(self) -> None:
        if self._stop_renewing():
            await self._store.arelease(self.name, self.holder)

    @asynccontextmanager
    async def held(
        self, look: Callable[[], Awaitable[Found | None]], was_stored: Callable[[], bool]
    ) -> AsyncIterator[Found | None]:
        """Yields what `look` finds once another process has stored it, or None if the caller should compute.

        A holder whose answer could not be stored leaves a notice, so that the others do not queue in turn.
        """
        notice = f"{self.name}:unstored"
        deadline, pause, has_waited = time.monotonic() + self.patience_seconds, 0.01, False
        try:
            while not await self.atake():
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause, has_waited = min(pause * 1.5, 0.2), True
                found = await look()
                if found is not None or time.monotonic() > deadline:
                    yield found
                    return
            if has_waited and not await self._store.alease(notice, self.holder, 0.001):
                await self.arelease()
                yield await look()
                return
            found = await look()  # the last holder may have finished since the caller's miss
            yield found
            if found is None and not was_stored():
                await self._store.alease(notice, self.holder, _NOTICE_SECONDS)
        finally:
            await self.arelease()

    def _taken(self, is_granted: bool) -> bool:
        if is_granted:
            self._flights.start_renewing(self)
        return is_granted

    def _stop_renewing(self) -> bool:
        was_held = self in self._flights.leases
        self._flights.leases.discard(self)
        return was_held
