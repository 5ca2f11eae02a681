"""Manages a sequence's pages: prefix reuse, allocation, copy on write, forks and release."""

from dataclasses import replace

import numpy as np

from rehit.engine.pages.layout import PAGE_TOKENS, Array
from rehit.engine.pages.pool import RECENT_PAGES
from rehit.engine.pages.prefixes import PrefixCache
from rehit.engine.pages.table import PageTable, pages_for


class Pager:
    """The block manager: gives page tables their pages from the pool and the prefix cache."""

    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache
        self.pool = cache.pool

    def can_admit(self, table: PageTable, running: list[PageTable]) -> bool:
        """Whether a new table fits beside the running ones, and has no reason to wait for them."""
        found = shared = 0
        while found < len(table.token_ids) // PAGE_TOKENS and (page := self.cache.peek(table.key(found))):
            found += 1
            shared += page.refs > 0
        promised = sum(pages_for(len(each.token_ids) - each.num_pruned) - len(each.pages) for each in running)
        if pages_for(len(table.token_ids)) - shared + promised > self.pool.num_available:
            return False
        # Wait for a page that another sequence is about to compute, rather than compute it twice.
        end = (found + 1) * PAGE_TOKENS
        return len(table.token_ids) < end or not any(
            other.position < end <= len(other.token_ids)
            and other.origin.scope.may_store
            and other.key(found) == table.key(found)
            for other in running
        )

    def reuse(self, table: PageTable, stop: int) -> None:
        """Fill an empty table with the longest cached prefix of its first `stop` tokens."""
        self.cache.match_full_pages(table, min(pages_for(stop), len(table.token_ids) // PAGE_TOKENS))
        table.length = len(table.pages) * PAGE_TOKENS
        if table.length < stop:
            table.length += self.cache.match_partial_page(table, stop)
        self.cache.tag(table)
        if table.length > stop:  # the last page runs past the tokens that must be computed again
            table.length = stop
            self.cache.record_use(table)  # the table may release that page, which must be evictable
            if table.pages[-1].is_packed:
                self.pool.release(table.pages.pop())
                table.length = len(table.pages) * PAGE_TOKENS
        table.num_offered = table.length // PAGE_TOKENS

    def reserve(self, table: PageTable, count: int) -> int:
        """Allocate writable pages for up to `count` more tokens. Returns how many tokens fit."""
        if table.length % PAGE_TOKENS and not self._own(table, table.length // PAGE_TOKENS):
            return 0
        while len(table.pages) < pages_for(table.length + count) and (page := self.pool.allocate()):
            table.pages.append(page)
        return min(count, len(table.pages) * PAGE_TOKENS - table.length)

    def advance(self, table: PageTable, count: int, inputs: Array | None = None) -> None:
        """Record `count` newly written tokens. `inputs` [layer, token, channel] is for hybrid offload."""
        if inputs is not None:
            self._keep_inputs(table, inputs)
        elif table.length % PAGE_TOKENS:  # the inputs of only some of its tokens would rebuild a wrong page
            table.pages[table.length // PAGE_TOKENS].inputs = None
        table.length += count
        num_full = table.length // PAGE_TOKENS
        for index in range(table.num_offered, num_full):
            self.cache.offer(table, index)
        if table.num_offered < num_full:
            self._pack(table, num_full - RECENT_PAGES)
        table.num_offered = num_full

    def trim(self, table: PageTable) -> None:
        """Give back the pages that were reserved for a rejected draft."""
        while len(table.pages) > pages_for(table.length):
            self.pool.release(table.pages.pop())

    def fork(self, table: PageTable) -> PageTable:
        pages = [self.pool.share(page) for page in table.pages]
        return replace(table, token_ids=list(table.token_ids), pages=pages, _keys=[])

    def release(self, table: PageTable) -> None:
        """Release the table's pages. Reusable pages stay cached, including the partly filled last one."""
        if table.length % PAGE_TOKENS and table.pages[table.length // PAGE_TOKENS].refs == 1:
            self.cache.offer(table, table.length // PAGE_TOKENS)
        if table.origin.scope.may_store and not table.num_pruned:
            self._pack(table, table.length // PAGE_TOKENS)
        self.cache.record_use(table)
        for page in table.pages:
            self.pool.release(page)
        table.pages, table.length, table.num_pruned, table.num_offered = [], 0, 0, 0

    def protect(self, table: PageTable) -> None:
        """Pin the table's full pages against expiry and purges, and unpin all other pages."""
        self.cache.pinned = {table.key(index) for index in range(len(table.token_ids) // PAGE_TOKENS)}

    def settle(self, table: PageTable) -> None:
        """Quantise and save the pages of a pinned table, which will not grow."""
        self._pack(table, table.length // PAGE_TOKENS)
        self.cache.save_later(table)

    def read(self, table: PageTable, layers: slice = slice(None)) -> tuple[Array, Array]:
        """The stored keys and values, each [layer, KV head, token, channel]."""
        memory = self.pool.memory
        pages = [memory.layout.to_tokens(memory.read(page.slot)[layers]) for page in table.pages]
        keys, values = (
            np.concatenate(side, axis=2)[:, :, : table.length] for side in zip(*pages, strict=True)
        )
        return keys, values

    def rewrite(self, table: PageTable, keys: Array, values: Array) -> bool:
        """Exchange the table's pages for private ones with fewer tokens. False if there is no room."""
        memory, num_seen, num_kept = self.pool.memory, table.position, keys.shape[2]
        assert num_kept < num_seen
        self.release(table)
        table.num_pruned = num_seen - num_kept
        for start in range(0, num_kept, PAGE_TOKENS):
            count = self.reserve(table, min(PAGE_TOKENS, num_kept - start))
            if not count:
                return False
            part = (slice(None), slice(None), slice(start, start + count))
            memory.write(table.pages[-1].slot, memory.layout.from_tokens(keys[part], values[part]))
            self.advance(table, count)
        return True

    def _keep_inputs(self, table: PageTable, inputs: Array) -> None:
        for token in range(inputs.shape[1]):
            index, place = divmod(table.length + token, PAGE_TOKENS)
            page = table.pages[index]
            if not place:
                page.inputs = np.zeros((len(inputs), PAGE_TOKENS, inputs.shape[2]), inputs.dtype)
            if page.inputs is not None:  # a copy of a saved page has none, and is saved as keys and values
                page.inputs[:, place] = inputs[:, token]

    def _own(self, table: PageTable, index: int) -> bool:
        """Make one page writable, by copying it if it is shared. False if the pool is full."""
        page = table.pages[index]
        if page.refs == 1 and page.label is None:
            return True
        if copy := self.pool.copy(page):
            table.pages[index] = copy
            self.pool.release(page)
        elif page.refs == 1 and page.label:  # no room for a copy, and nobody else is reading it
            self.cache.drop(page.label.key)
        else:
            return False
        return True

    def _pack(self, table: PageTable, stop: int) -> None:
        if self.pool.packs:
            for page in table.pages[1 : max(stop, 0)]:
                self.pool.pack(page)
