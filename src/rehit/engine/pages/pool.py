"""A bounded pool of reference-counted pages. Every slot is free, cached or in use."""

from collections.abc import Callable
from dataclasses import dataclass

from rehit.core.entry import Entry
from rehit.core.errors import ConfigError
from rehit.core.units import format_size
from rehit.engine.pages.layout import PAGE_TOKENS, Array, PageLayout
from rehit.engine.pages.memory import PageMemory

# A sequence's first page and this many recent pages are never quantised: attention favours both ends.
RECENT_PAGES = 2

_FEWEST_EXACT = RECENT_PAGES + 3  # plus the first page, the partly filled page and its copy
_EXACT_SHARE = 0.2  # of a quantised pool's bytes


@dataclass(eq=False, slots=True)
class Page:
    slot: int
    refs: int = 1
    label: Entry | None = None  # set while the page is in the prefix cache, where it is read-only
    inputs: Array | None = None  # its tokens' inputs to each layer, until a hybrid offload has saved it

    @property
    def is_packed(self) -> bool:
        return self.slot < 0


class PagePool:
    """Allocates page slots and counts references to them."""

    def __init__(self, memory: PageMemory, evict: Callable[[], bool]) -> None:
        """`evict` drops one page from the prefix cache, or returns False if it cannot."""
        self.memory = memory
        self.packs = memory.num_packed > 0
        self.num_slots = memory.num_packed or memory.num_exact  # of the kind that most of a sequence takes
        self._evict = evict
        # Each of these is [exact, packed].
        self._free = [list(reversed(range(memory.num_exact))), list(range(-memory.num_packed, 0))]
        self._num_cached = [0, 0]
        self._num_used = [0, 0]

    @property
    def max_tokens(self) -> int:
        return self.num_slots * PAGE_TOKENS

    @property
    def num_available(self) -> int:
        return self.num_slots - self._num_used[self.packs]

    def allocate(self, packed: bool = False) -> Page | None:
        """None if every slot of that kind is in use."""
        while not self._free[packed]:
            if not (self._num_cached[packed] and self._evict()):
                return None
        self._num_used[packed] += 1
        return Page(self._free[packed].pop())

    def share(self, page: Page) -> Page:
        if not page.refs:
            self._num_cached[page.is_packed] -= 1
            self._num_used[page.is_packed] += 1
        page.refs += 1
        return page

    def release(self, page: Page) -> None:
        assert page.refs > 0
        page.refs -= 1
        if not page.refs:
            self._num_used[page.is_packed] -= 1
            self._num_cached[page.is_packed] += 1
            if page.label is None:
                self.unlabel(page)

    def unlabel(self, page: Page) -> None:
        """Take a page out of the cache. Its slot is freed once no sequence uses the page."""
        page.label = None
        if not page.refs:
            self._num_cached[page.is_packed] -= 1
            self._free[page.is_packed].append(page.slot)

    def copy(self, page: Page) -> Page | None:
        copy = self.allocate()
        if copy is not None:
            self.memory.write(copy.slot, self.memory.read(page.slot))
            copy.inputs = None if page.inputs is None else page.inputs.copy()
        return copy

    def pack(self, page: Page) -> None:
        """Quantise a full page for every sequence that shares it, if a packed slot is available."""
        if self.packs and not page.is_packed and (packed := self.allocate(packed=True)):
            self.memory.write(packed.slot, self.memory.layout.pack(self.memory.read(page.slot)))
            page.slot, packed.slot = packed.slot, page.slot
            self.release(packed)


def count_slots(layout: PageLayout, max_bytes: int) -> tuple[int, int]:
    """How many exact and packed pages a pool of this size has."""
    if layout.bits == 16:
        num_exact, num_packed, least = max_bytes // layout.exact_bytes, 0, layout.exact_bytes
    else:
        num_exact = max(int(max_bytes * _EXACT_SHARE) // layout.exact_bytes, _FEWEST_EXACT)
        num_packed = (max_bytes - num_exact * layout.exact_bytes) // layout.packed_bytes
        least = _FEWEST_EXACT * layout.exact_bytes + layout.packed_bytes
    if max_bytes < least:
        raise ConfigError(f"pool_size must be at least {format_size(least * 1.01)} for this model")
    return num_exact, num_packed
