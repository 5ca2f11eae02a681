"""The memory behind pages. Slot n holds exact page n, and the negative slot ~n holds packed page n."""

from typing import Protocol

import numpy as np

from rehit.engine.pages.layout import Array, PageLayout


class PageMemory(Protocol):
    layout: PageLayout
    num_exact: int
    num_packed: int

    def read(self, slot: int) -> Array:
        """The page in a slot. The result may be a view, which the next write to the slot changes."""

    def write(self, slot: int, page: Array) -> None: ...


class HostMemory:
    """Pages in main memory. The system commits the memory only when a page is first written."""

    def __init__(self, layout: PageLayout, num_exact: int, num_packed: int) -> None:
        self.layout, self.num_exact, self.num_packed = layout, num_exact, num_packed
        self.exact = aligned_zeros((num_exact, *layout.exact_shape), np.float16)
        self.packed = aligned_zeros((num_packed, *layout.packed_shape), np.uint8)

    def read(self, slot: int) -> Array:
        page: Array = self.exact[slot] if slot >= 0 else self.packed[~slot]
        return page

    def write(self, slot: int, page: Array) -> None:
        self.read(slot)[...] = page


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> Array:
    """An array of zeros that starts on a cache line, so that vector loads are aligned."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    space = np.zeros(size + 64, np.uint8)
    start = -space.ctypes.data % 64
    return space[start : start + size].view(dtype).reshape(shape)
