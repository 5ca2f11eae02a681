"""Saves full pages in the store, so that they survive eviction and restarts.

A page is no use without those before it. So a chain is written, or marked as used, from its last page to its
first, and a full store then evicts it from the end.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.engine.costs import StepCosts
from rehit.engine.pages.layout import LAYOUT_VERSION, PAGE_TOKENS, Array
from rehit.engine.pages.memory import PageMemory
from rehit.engine.pages.pool import Page
from rehit.stores.tiered.store import TieredStore

_READ_BYTES = 2_000_000  # at a time
_CHAIN_SHARE = 0.9  # of the store; the rest of a longer chain would only evict its own start
_TIMED_READS = 3  # the store counts as slow only if it was in each of this many reads
_SLOW_PAGE_SECONDS = 0.005  # a page that loads in less is never worth computing again
_RETRY_SECONDS = 30.0  # how long a slow store is passed over


@dataclass
class Rebuilder:
    """Makes a page from its tokens' inputs to each layer, which may be stored in its place."""

    shape: tuple[int, int, int]  # of a page's inputs, in 16-bit floats
    rebuild: Callable[[Array, int], Array]  # given the inputs and the first token's position
    share: float = 0.0  # the share of pages to store as inputs


class Offload:
    """Saves and loads pages. A page is saved between steps, or just before it is evicted."""

    def __init__(
        self, store: TieredStore, memory: PageMemory, costs: StepCosts, rebuilder: Rebuilder | None
    ) -> None:
        self.store, self.rebuilder = store, rebuilder
        self._memory, self._costs = memory, costs
        self._read_seconds: deque[float] = deque(maxlen=_TIMED_READS)  # for one page
        self._read_at = 0.0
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

    def schedule(self, chain: Sequence[Page]) -> None:
        """Queue a sequence's pages to be saved, or to be marked as used if the store has them."""
        for index in reversed(range(len(chain))):
            if (label := chain[index].label) and index < self._longest_chain(label.tenant):
                self._due.pop(label.key, None)
                self._due[label.key] = chain[index]

    def save_due(self, limit: float = math.inf) -> None:
        """Work through the queue, until `limit` pages have been written."""
        while self._due and limit > 0:
            key, page = next(iter(self._due.items()))
            del self._due[key]
            if key not in self.saved:
                self._save(key, page)
                limit -= 1
            elif page.label:
                self.store.touch([page.label])

    def save_evicted(self, key: str, page: Page) -> None:
        """A page is leaving the pool. It is saved now if it was waiting to be."""
        if key in self._due and key not in self.saved:
            self._save(key, page)

    def _save(self, key: str, page: Page) -> None:
        assert page.label is not None
        self.saved.add(key)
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

    def _longest_chain(self, tenant: str) -> float:
        options, layout = self.store.options, self._memory.layout
        page_bytes = layout.exact_bytes if layout.bits == 16 else layout.packed_bytes
        room = min(options.max_bytes, options.quota_of(tenant) or math.inf)
        return max(_CHAIN_SHARE * room // page_bytes, 1)

    def _fetch(self, keys: Sequence[str]) -> Iterator[Entry | None]:
        """Read entries in batches, while that beats computing them. A thread reads one batch ahead."""
        count = max(_READ_BYTES // self._memory.layout.exact_bytes, 1)
        entries = [] if self._is_slow() else self._read(keys[:count])
        with ThreadPoolExecutor(1, "rehit-fetch") as thread:
            for start in range(count, len(keys), count):
                if not entries or not all(entries) or self._is_slow():
                    break
                coming = thread.submit(self._read, keys[start : start + count])
                yield from entries
                entries = coming.result()
        yield from entries

    def _read(self, keys: Sequence[str]) -> list[Entry | None]:
        started = time.perf_counter()
        entries = self.store.get_many(keys)
        if num_found := sum(entry is not None for entry in entries):
            self._read_seconds.append((time.perf_counter() - started) / num_found)
            self._read_at = self.store.clock()
        return entries

    def _is_slow(self) -> bool:
        """Whether computing a page is quicker than loading it, as far as both have been measured lately."""
        compute_seconds = self._costs.seconds_per_token * PAGE_TOKENS
        if not compute_seconds or len(self._read_seconds) < _TIMED_READS:
            return False
        is_recent = self.store.clock() < self._read_at + _RETRY_SECONDS
        return is_recent and min(self._read_seconds) > max(compute_seconds, _SLOW_PAGE_SECONDS)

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
