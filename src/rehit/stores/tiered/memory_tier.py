"""The memory tier: the entries that this process used last."""

from collections import OrderedDict

from rehit.core.entry import Entry, Layer


class MemoryTier:
    """An LRU cache of entries, limited in bytes.

    The caller holds a lock around changes. Reading `entries` and moving a key to its end need no lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self.entries: OrderedDict[str, Entry] = OrderedDict()
        self._max_bytes = max_bytes
        self._bytes = 0

    def add(self, entry: Entry) -> None:
        entries, size = self.entries, entry.size
        self.drop(entry.key)
        # The engine's pool is the memory tier of KV pages.
        if size * 4 <= self._max_bytes and entry.layer != Layer.KV:
            entries[entry.key] = entry
            self._bytes += size
            while self._bytes > self._max_bytes:
                self._bytes -= entries.popitem(last=False)[1].size

    def drop(self, key: str) -> None:
        if old := self.entries.pop(key, None):
            self._bytes -= old.size

    def clear(self) -> None:
        self.entries.clear()
        self._bytes = 0
