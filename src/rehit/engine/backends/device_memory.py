"""The pool's pages as tensors on a torch device, laid out as in engine/pages/layout.py."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from rehit.engine.backends.base import Segment
from rehit.engine.pages.layout import PAGE_TOKENS, Array, PageLayout

_LARGEST_HALF = torch.finfo(torch.float16).max


class DeviceTable(NamedTuple):
    """A segment's indices, moved to the device once for all layers."""

    slots: Any  # [page]
    places: Any  # [new token]: its index among the sequence's stored tokens
    packed_pages: Any  # indices of the quantised pages
    length: int  # stored tokens, up to the last new one


class DeviceMemory:
    def __init__(self, layout: PageLayout, num_exact: int, num_packed: int, device: Any) -> None:
        self.layout, self.num_exact, self.num_packed = layout, num_exact, num_packed
        self._device = device
        # Unwritten tokens are cut off before attention, so the pages need no clearing.
        self._exact = torch.empty((num_exact, *layout.exact_shape), dtype=torch.float16, device=device)
        self._packed = torch.empty((num_packed, *layout.packed_shape), dtype=torch.uint8, device=device)

    @property
    def nbytes(self) -> int:
        return int(self._exact.nbytes + self._packed.nbytes)

    def read(self, slot: int) -> Array:
        page: Array = self._page(slot).cpu().numpy()
        return page

    def write(self, slot: int, page: Array) -> None:
        self._page(slot).copy_(torch.from_numpy(np.require(page, requirements="W")))

    def table(self, segment: Segment) -> DeviceTable:
        own = segment.counted_from(segment.num_stored)
        packed = [index for index, slot in enumerate(segment.slots) if slot < 0]
        indices = partial(torch.tensor, dtype=torch.int64, device=self._device)
        return DeviceTable(indices(segment.slots), indices(own), indices(packed), own[-1] + 1)

    def append(self, table: DeviceTable, layer: int, keys: Any, values: Any) -> None:
        """`keys` and `values` are [new token, KV head, channel]."""
        padding = (0, -self.layout.head_size % PAGE_TOKENS)
        both = functional.pad(torch.stack([keys, values]), padding).clamp(-_LARGEST_HALF, _LARGEST_HALF)
        keys, values = both.half().unflatten(-1, (-1, PAGE_TOKENS))
        slots, lines = table.slots[table.places // PAGE_TOKENS], table.places % PAGE_TOKENS
        self._exact[:, layer, :, 0][slots, :, :, :, lines] = keys
        self._exact[:, layer, :, 1][slots, :, :, lines] = values

    def gather(self, table: DeviceTable, layer: int) -> tuple[Any, Any]:
        """A sequence's keys and values, each [KV head, token, channel]."""
        tiles = self._exact[:, layer][table.slots.clamp(min=0)].float()  # [page, head, side, tile, line, 32]
        if len(table.packed_pages):
            tiles[table.packed_pages] = self._unpack(self._packed[:, layer][~table.slots[table.packed_pages]])
        shape = (self.layout.num_heads, len(tiles) * PAGE_TOKENS, -1)
        keys = tiles[:, :, 0].permute(1, 0, 4, 2, 3).reshape(shape)
        values = tiles[:, :, 1].permute(1, 0, 3, 2, 4).reshape(shape)
        written = (slice(None), slice(table.length), slice(self.layout.head_size))
        return keys[written], values[written]

    def _page(self, slot: int) -> Any:
        return self._exact[slot] if slot >= 0 else self._packed[~slot]

    def _unpack(self, tiles: Any) -> Any:
        codes = tiles[..., : self.layout.code_bytes].unflatten(-1, (PAGE_TOKENS, -1))
        if self.layout.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        scale, minimum = tiles[..., self.layout.code_bytes :].view(torch.float16).float().chunk(2, dim=-1)
        return codes * scale[..., None] + minimum[..., None]
