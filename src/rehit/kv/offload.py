"""Keeps full pages in the ordinary store, where they outlive eviction and the process."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.kv.layout import LAYOUT_VERSION, Array
from rehit.kv.memory import PageMemory
from rehit.kv.pool import Page
from rehit.stores.tiered import TieredStore

_READ_BYTES = 4_000_000  # at a time: little enough to be checked and copied while still in the CPU's cache


class Offload:
    """Saving is put off until the engine has a moment, or until the page is about to be evicted."""

    def __init__(self, store: TieredStore, memory: PageMemory) -> None:
        self.store = store
        self._memory = memory
        self._saved: set[str] = set()  # of the pages in the pool
        self._due: dict[str, Page] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    def load(self, keys: Sequence[str]) -> Iterator[tuple[Entry, Array]]:
        """The labels and contents of the pages, up to the first that is missing or damaged."""
        count = max(_READ_BYTES // self._memory.layout.exact_bytes, 1)
        for start in range(0, len(keys), count):
            for entry in self.store.get_many(keys[start : start + count]):
                if entry is None:
                    return
                if (content := self._content(entry)) is None:
                    self.store.counters.add("damaged_pages")
                    return
                yield replace(entry, value=b"", meta={}), content

    def mark_saved(self, key: str) -> None:
        self._saved.add(key)

    def schedule(self, key: str, page: Page) -> None:
        if key not in self._saved:
            self._due[key] = page

    def save_due(self, limit: int | None = None) -> None:
        for key, page in list(islice(self._due.items(), limit)):
            self.save(key, page)

    def save(self, key: str, page: Page) -> None:
        if key not in self._saved:
            assert page.label is not None
            value = self._memory.read(page.slot).tobytes()
            meta = {"format": LAYOUT_VERSION, "digest": _digest(key, value)}
            self.store.put(replace(page.label, value=value, meta=meta))
            self._saved.add(key)
            self._due.pop(key, None)

    def add_tags(self, keys: Sequence[str], tags: Sequence[str]) -> None:
        if saved := [key for key in keys if key in self._saved]:
            self.store.add_tags(saved, tags)

    def mark_unsaved(self, key: str) -> None:
        self._saved.discard(key)

    def forget(self, key: str) -> None:
        self._saved.discard(key)
        self._due.pop(key, None)

    def _content(self, entry: Entry) -> Array | None:
        layout, value = self._memory.layout, entry.value
        if entry.meta.get("format") != LAYOUT_VERSION or entry.meta.get("digest") != _digest(
            entry.key, value
        ):
            return None
        if len(value) == layout.exact_bytes:
            return np.frombuffer(value, np.float16).reshape(layout.exact_shape)
        if len(value) == layout.packed_bytes and self._memory.num_packed:
            return np.frombuffer(value, np.uint8).reshape(layout.packed_shape)
        return None


def _digest(key: str, value: bytes) -> str:
    """It covers the key, so that a sound page in the wrong place is damaged too."""
    return blake3(value).update(key.encode()).hexdigest(16)
