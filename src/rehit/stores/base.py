"""The interface that every store implements. The contract suite in tests/stores checks each of them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError


class StoreBusyError(StoreError):
    """Another process holds the store's lock. Trying again may work."""


class StoreFullError(StoreError):
    """The disk has no room for a write."""


class Written(NamedTuple):
    """An entry was put, replaced, retagged, pinned or unpinned."""

    key: str
    layer: str


class Removed(NamedTuple):
    """An entry was deleted or evicted, or has expired."""

    key: str
    layer: str


class Purged(NamedTuple):
    """A purge ran at the time `at`. A Removed for each entry follows, or Lost if there were very many."""

    selector: Selector
    at: float = 0.0


class Lost(NamedTuple):
    """Changes were missed, or the store was emptied: every copy of it in memory must be reloaded."""


Change = Written | Removed | Purged | Lost


class Holding(NamedTuple):
    entries: int
    bytes: int


class Store(ABC):
    """Maps keys to entries. Safe across threads and forks. A failure is a StoreError."""

    is_remote = True  # a read or a lease may wait on a network, so an event loop hands it to a thread
    is_shared = True  # other processes may be using it

    @abstractmethod
    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        """Each key's entry, fresh or stale, or None if it has none. This counts as a use for eviction."""

    @abstractmethod
    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        """Store each entry, and say which were accepted.

        `created_at` is when the work for an entry began. An entry is refused if a purge that matches it
        (or its parent) came after that, or if it is too large for the store.
        """

    @abstractmethod
    def add_tags(self, keys: Sequence[str], tags: Sequence[str], at: float | None = None) -> None:
        """Tag entries as of `at` (by default, now). An entry that a later purge now matches is erased."""

    @abstractmethod
    def set_pinned(self, key: str, pinned: bool) -> bool:
        """Pin or unpin an entry. False if there is no such entry."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Drop entries. Unlike a purge, this leaves no tombstone, so later puts are accepted."""

    @abstractmethod
    def purge(self, selector: Selector) -> dict[str, int]:
        """Erase the matching entries, pinned or not, and their children. Returns the counts by layer."""

    @abstractmethod
    def scan(self, selector: Selector) -> Iterator[Entry]:
        """Yield the matching entries, newest first except on Redis. This does not count as a use."""

    @abstractmethod
    def lease(self, name: str, holder: str, seconds: float) -> bool:
        """Take or renew a lease. False while another holder has it."""

    @abstractmethod
    def release(self, name: str, holder: str) -> None: ...

    @abstractmethod
    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        """The next cursor and what has happened since this one. None starts from now."""

    @abstractmethod
    def add_counts(self, amounts: Mapping[str, float]) -> None: ...

    @abstractmethod
    def counts(self) -> dict[str, float]:
        """The sums of all that any process has passed to `add_counts`."""

    @abstractmethod
    def holdings(self) -> dict[str, Holding]:
        """What each layer holds."""

    @abstractmethod
    def close(self) -> None: ...

    def release_many(self, leases: Sequence[tuple[str, str]]) -> None:
        for name, holder in leases:
            self.release(name, holder)

    def touch(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Record a use of each entry, when the memory tier served it without reading this store."""

    def maintain(self) -> None:  # noqa: B027
        """Do what is due: reclaim expired entries, save uses, reconnect. Called several times a second."""

    def get(self, key: str) -> Entry | None:
        return self.get_many((key,))[0]

    def put(self, entry: Entry) -> bool:
        return self.put_many((entry,))[0]

    async def aget_many(self, keys: Sequence[str]) -> list[Entry | None]:
        return await asyncio.to_thread(self.get_many, keys)

    async def aput_many(self, entries: Sequence[Entry]) -> list[bool]:
        return await asyncio.to_thread(self.put_many, entries)
