"""Saves full pages in the store, so that they survive eviction and restarts."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.engine.pages.layout import LAYOUT_VERSION, PAGE_TOKENS, Array
from rehit.engine.pages.memory import PageMemory
from rehit.engine.pages.pool import Page
from rehit.stores.tiered.store import TieredStore

_READ_BYTES = 2_000_000  # at a time


@dataclass
class Rebuilder:
    """Makes a page from its tokens' inputs to each layer, which may be stored in its place."""

    shape: tuple[int, int, int]  # of a page's inputs, in 16-bit floats
    rebuild: Callable[[Array, int], Array]  # given the inputs and the first token's position
    share: float = 0.0  # the share of pages to store as inputs


class Offload:
    """Saves and loads pages. A page is saved between steps, or just before it is evicted."""

    def __init__(self, store: TieredStore, memory: PageMemory, rebuilder: Rebuilder | None = None) -> None:
        self.store, self.rebuilder = store, rebuilder
        self._memory = memory
        self.saved: set[str] = set()  # keys of the pool's pages that the store also has
        self._due: dict[str, Page] = {}
        self._inputs_owed = 0.0  # spreads the pages of inputs evenly among the others

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    @property
    def wants_inputs(self) -> bool:
        return bool(self.rebuilder and self.rebuilder.share)

    def load(self, keys: Sequence[str], first_index: int) -> Iterator[tuple[Entry, Array]]:
        """The labels and contents of a sequence's pages, up to the first that is missing or damaged."""
        for index, entry in enumerate(self._fetch(keys), start=first_index):
            if entry is None or (content := self._content(entry, index)) is None:
                return
            yield replace(entry, value=b"", meta={}), content

    def schedule(self, key: str, page: Page) -> None:
        if key not in self.saved:
            self._due[key] = page

    def save_due(self, limit: int | None = None) -> None:
        for key, page in list(islice(self._due.items(), limit)):
            self.save(key, page)

    def save(self, key: str, page: Page) -> None:
        if key in self.saved:
            return
        assert page.label is not None
        self.saved.add(key)
        self._due.pop(key, None)
        inputs, page.inputs = page.inputs, None
        if not page.label.is_kept(self.store.clock()):  # it has expired in the pool
            return
        if inputs is not None and self.rebuilder:
            self._inputs_owed += self.rebuilder.share
        if inputs is not None and self._inputs_owed >= 1:
            self._inputs_owed -= 1
            form, value = "inputs", inputs.tobytes()
        else:
            form, value = "kv", self._memory.read(page.slot).tobytes()
        meta = {"format": LAYOUT_VERSION, "form": form, "digest": _digest(key, form, value)}
        self.store.put(replace(page.label, value=value, meta=meta))

    def add_tags(self, keys: Sequence[str], tags: Sequence[str]) -> None:
        if saved := [key for key in keys if key in self.saved]:
            self.store.add_tags(saved, tags)

    def forget(self, key: str) -> None:
        self.saved.discard(key)
        self._due.pop(key, None)

    def _fetch(self, keys: Sequence[str]) -> Iterator[Entry | None]:
        """Read entries in batches. After the first batch, a thread reads one batch ahead."""
        count = max(_READ_BYTES // self._memory.layout.exact_bytes, 1)
        entries = self.store.get_many(keys[:count])
        with ThreadPoolExecutor(1, "rehit-fetch") as thread:
            for start in range(count, len(keys), count):
                if not all(entries):
                    break
                coming = thread.submit(self.store.get_many, keys[start : start + count])
                yield from entries
                entries = coming.result()
        yield from entries

    def _content(self, entry: Entry, index: int) -> Array | None:
        layout, value, form = self._memory.layout, entry.value, entry.meta.get("form")
        digest = _digest(entry.key, str(form), value)
        if entry.meta.get("format") != LAYOUT_VERSION or entry.meta.get("digest") != digest:
            self.store.counters.add("damaged_pages")
        elif form == "kv" and len(value) in (layout.exact_bytes, layout.packed_bytes):
            return layout.view(np.frombuffer(value, np.uint8))
        elif form == "inputs" and self.rebuilder and len(value) == 2 * math.prod(self.rebuilder.shape):
            inputs = np.frombuffer(value, np.float16).reshape(self.rebuilder.shape)
            return self.rebuilder.rebuild(inputs, index * PAGE_TOKENS)
        return None


def _digest(key: str, form: str, value: bytes) -> str:
    """A page's checksum. It includes the key, so a page stored under the wrong key is rejected."""
    return blake3(value).update(f"{key} {form}".encode()).hexdigest(16)
