"""How a page of keys and values lies in memory and in a store. Changing it needs a new LAYOUT_VERSION.

A page is [layer, KV head, keys or values, tile, …]. A tile is 32 lines of 32 numbers and covers 32
channels. In keys a line is one channel of every token; in values it is one token's channels. So both
`queries @ keys` and `weights @ values` read whole lines.

An exact tile holds 16-bit floats. A packed tile holds codes, then each line's scale, then each line's
minimum. That quantises keys per channel and values per token, as KIVI does (arXiv 2402.02750).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

LAYOUT_VERSION = 1
PAGE_TOKENS = 32
BITS = {"auto": 16, "int8": 8, "int4": 4}

Array = NDArray[Any]


@dataclass(frozen=True)
class PageLayout:
    """The shape and size of a page, and conversions between its exact and quantised forms."""

    num_layers: int
    num_heads: int
    head_size: int
    bits: int = 16  # of a packed page's codes; with 16, no page is packed

    @property
    def tiles_per_head(self) -> int:
        return -(-self.head_size // PAGE_TOKENS)

    @property
    def exact_shape(self) -> tuple[int, ...]:
        return (self.num_layers, self.num_heads, 2, self.tiles_per_head, PAGE_TOKENS, PAGE_TOKENS)

    @property
    def code_bytes(self) -> int:
        """The bytes that the codes of one packed tile take."""
        return PAGE_TOKENS * PAGE_TOKENS * self.bits // 8

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return (*self.exact_shape[:4], self.code_bytes + 2 * PAGE_TOKENS * 2)

    @property
    def exact_bytes(self) -> int:
        return 2 * math.prod(self.exact_shape)

    @property
    def packed_bytes(self) -> int:
        return math.prod(self.packed_shape)

    def view(self, data: Array) -> Array:
        """View raw bytes as an exact or a packed page, according to their length."""
        if len(data) == self.exact_bytes:
            return data.view(np.float16).reshape(self.exact_shape)
        return data.reshape(self.packed_shape)

    def pack(self, page: Array) -> Array:
        """Quantise a full exact page."""
        levels = 2**self.bits - 1
        lines = page.astype(np.float32)
        across = np.ascontiguousarray(lines.swapaxes(-1, -2))  # NumPy is slow to reduce a short last axis
        minimum = across.min(-2)
        scale = ((across.max(-2) - minimum) / levels).astype(np.float16)
        lines -= minimum[..., None]
        lines /= np.where(scale > 0, scale, 1).astype(np.float32)[..., None]
        codes = np.minimum(lines + 0.5, levels).astype(np.uint8)
        if self.bits == 4:
            codes = codes[..., : PAGE_TOKENS // 2] | codes[..., PAGE_TOKENS // 2 :] << 4
        ranges = (scale.view(np.uint8), minimum.astype(np.float16).view(np.uint8))
        return np.concatenate([codes.reshape(*page.shape[:4], -1), *ranges], axis=-1)

    def unpack(self, page: Array) -> Array:
        """The tiles of a page, as floats."""
        if page.dtype == np.float16:
            return page
        codes = page[..., : self.code_bytes].reshape(*page.shape[:4], PAGE_TOKENS, -1)
        if self.bits == 4:
            codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
        scale, minimum = np.split(page[..., self.code_bytes :].view(np.float16).astype(np.float32), 2, -1)
        tiles: Array = codes * scale[..., None] + minimum[..., None]
        return tiles

    def to_tokens(self, page: Array) -> tuple[Array, Array]:
        """The keys and values of a page or of some of its layers, each [layer, KV head, token, channel]."""
        tiles, shape = self.unpack(page), (*page.shape[:2], PAGE_TOKENS, -1)
        keys = tiles[:, :, 0].transpose(0, 1, 4, 2, 3).reshape(shape)
        values = tiles[:, :, 1].transpose(0, 1, 3, 2, 4).reshape(shape)
        return keys[..., : self.head_size], values[..., : self.head_size]

    def from_tokens(self, keys: Array, values: Array) -> Array:
        """The exact page that holds up to 32 tokens' keys and values."""
        tokens = np.zeros(
            (2, *self.exact_shape[:2], PAGE_TOKENS, self.tiles_per_head * PAGE_TOKENS), np.float16
        )
        tokens[..., : keys.shape[2], : self.head_size] = keys, values
        keys, values = tokens.reshape(*tokens.shape[:4], self.tiles_per_head, PAGE_TOKENS)
        return np.stack([keys.transpose(0, 1, 3, 4, 2), values.transpose(0, 1, 3, 2, 4)], axis=2)
