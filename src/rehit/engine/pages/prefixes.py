"""The prefix cache: which pages can be reused, when they expire, and which ones a purge removes."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from rehit.core.entry import Entry, Layer, Scope, Selector
from rehit.core.errors import StoreError
from rehit.core.eviction.prefix import PrefixPolicy
from rehit.engine.pages.index import PrefixIndex
from rehit.engine.pages.layout import PAGE_TOKENS
from rehit.engine.pages.memory import PageMemory
from rehit.engine.pages.offload import Offload
from rehit.engine.pages.pool import Page, PagePool
from rehit.engine.pages.table import PageTable, page_key

_MAX_TAGS = 256  # a page with more tags is dropped, since forgetting a tag would break purges
_REMEMBERED_PURGES = 256


class PrefixCache:
    """Finds, publishes, evicts and purges reusable pages. Only the engine's thread may call it."""

    def __init__(
        self, memory: PageMemory, offload: Offload | None, *, model: str, eviction: str, ttl_seconds: float
    ) -> None:
        self.pool = PagePool(memory, self._evict)
        self.offload = offload
        self.clock = time.time if offload is None else offload.store.clock
        self.pinned: set[str] = set()  # keys whose pages are exempt from expiry and purges
        self._model, self._ttl_seconds = model, ttl_seconds
        self._index = index = PrefixIndex()
        self._policy = PrefixPolicy[str](eviction, self.pool.num_slots, lambda key: index.pages[key].refs > 0)
        self.purges: deque[tuple[float, Selector]] = deque()

    def peek(self, key: str) -> Page | None:
        page = self._index.pages.get(key)
        if page and page.label and not page.label.is_fresh(self.clock()) and key not in self.pinned:
            self.drop(key)
            return None
        return page

    def match_full_pages(self, table: PageTable, count: int) -> None:
        """Give an empty table as many of its first `count` pages as the pool and the store have."""
        while len(table.pages) < count:
            if page := self.peek(table.key(len(table.pages))):
                table.pages.append(self.pool.share(page))
            elif not self._load(table, count):
                break

    def match_partial_page(self, table: PageTable, stop: int) -> int:
        """Append the cached page that best matches the next tokens. Returns the length matched."""
        index = len(table.pages)
        count, key = self._index.closest(table.node_at(index), table.page_tokens(index, stop))
        page = self.peek(key) if count else None
        if page is None or page.is_packed:  # to extend a packed page would quantise its tokens twice
            return 0
        table.pages.append(self.pool.share(page))
        return count

    def offer(self, table: PageTable, index: int) -> None:
        """Publish one of the table's pages, full or partial, for other sequences to reuse."""
        page, scope = table.pages[index], table.origin.scope_of(index)
        if page.label or not scope.may_store or table.num_pruned:
            return
        node, token_ids = table.node_at(index), table.page_tokens(index, table.length)
        key = page_key(node, token_ids)
        if twin := self.peek(key):
            if len(token_ids) == PAGE_TOKENS:
                table.pages[index] = self.pool.share(twin)
                self.pool.release(page)
            self._tag([twin], scope.tags)
            return
        label = self.label(key, scope, table.origin.began_at)
        is_purged = any(when > label.created_at and purge.matches(label) for when, purge in self.purges)
        if is_purged and key not in self.pinned:
            return
        count, closest = self._index.closest(node, token_ids)
        if count and count == self._index.num_tokens(closest):
            self.drop(closest)  # a partial page that the new page extends
        elif count == len(token_ids):
            return
        page.label = label
        self._index.add(key, page, node, token_ids)

    def tag(self, table: PageTable) -> None:
        """Add the request's tags to the pages that it reuses."""
        if table.origin.scope.may_store:
            self._tag(table.pages[table.origin.num_public :], table.origin.scope.tags)

    def record_use(self, table: PageTable) -> None:
        """Make a table's pages evictable and queue them for saving. Call before releasing them."""
        labelled = {page.label.key: page for page in table.pages if page.label}
        self._policy.use(list(labelled))
        self.save_later(table)

    def save_later(self, table: PageTable) -> None:
        if self.offload and table.origin.scope.may_store:
            self.offload.schedule(table.pages[: table.length // PAGE_TOKENS])

    def purge(self, selector: Selector, when: float) -> None:
        """Drop the matching pages. Running requests keep their pages, but cannot publish them."""
        self.purges.append((when, selector))
        if len(self.purges) > _REMEMBERED_PURGES:
            self.purges.popleft()
            self.purges[0] = (self.purges[0][0], Selector())  # match all, to cover the dropped purge
        for key, page in list(self._index.pages.items()):
            if page.label and selector.matches(page.label) and key not in self.pinned:
                self.drop(key)
                if not page.refs:
                    self.pool.memory.write(page.slot, np.zeros_like(self.pool.memory.read(page.slot)))

    def drop(self, key: str) -> None:
        self._policy.remove(key)
        self.pool.unlabel(self._index.remove(key))
        if self.offload:
            self.offload.forget(key)

    def _evict(self) -> bool:
        if (key := self._policy.evict()) is None:
            return False
        if self.offload:
            self.offload.save_evicted(key, self._index.pages[key])
        self.drop(key)
        return True

    def _load(self, table: PageTable, count: int) -> bool:
        if self.offload is None:
            return False
        start = stop = len(table.pages)
        while stop < count and table.key(stop) not in self._index.pages:
            stop += 1
        for label, content in self.offload.load([table.key(index) for index in range(start, stop)], start):
            if (page := self.pool.allocate(packed=content.dtype == np.uint8)) is None:
                break
            self.pool.memory.write(page.slot, content)
            page.label, index = label, len(table.pages)
            self._index.add(label.key, page, table.node_at(index), table.page_tokens(index))
            self.offload.saved.add(label.key)
            table.pages.append(page)
        return len(table.pages) == stop

    def label(self, key: str, scope: Scope, began_at: float) -> Entry:
        """The owner, tags and life of something that a request leaves."""
        asked_seconds = self._ttl_seconds if scope.ttl_seconds is None else scope.ttl_seconds
        end = self.clock() + min(asked_seconds, self._ttl_seconds)
        return Entry(
            key=key,
            layer=Layer.KV,
            value=b"",
            created_at=began_at,
            fresh_until=end,
            keep_until=end,
            tenant=scope.tenant,
            namespace=scope.namespace,
            model=self._model,
            tags=scope.tags,
        )

    def _tag(self, pages: Iterable[Page], tags: tuple[str, ...]) -> None:
        tagged, overfull = [], []
        for page in pages:
            if page.label and (new := tuple(tag for tag in tags if tag not in page.label.tags)):
                page.label = replace(page.label, tags=page.label.tags + new)
                tagged.append(page.label.key)
                if len(page.label.tags) > _MAX_TAGS:
                    overfull.append(page.label.key)
        if self.offload:
            self.offload.add_tags(tagged, tags)
        for key in overfull:
            self.drop(key)
        if self.offload and overfull:
            with suppress(StoreError):  # the stored page then stays, with every tag
                self.offload.store.delete(overfull)
