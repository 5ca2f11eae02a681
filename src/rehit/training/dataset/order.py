"""A shuffle that needs no table: any position of any epoch is computed on its own."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

_ROUNDS = 8


def shuffled(positions: Sequence[int], size: int, seed: int, epoch: int) -> list[int]:
    """The items at these positions in a permutation of range(size) that is the same on every machine.

    A Feistel network permutes the next power of four; a result beyond `size` goes through it again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.frombuffer(blake3(b"rehit shuffle 1 %d %d" % (seed, epoch)).digest(8 * _ROUNDS), "<u8")
    values, pending = np.array(positions, np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) & mask)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return cast(list[int], values.tolist())


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ values >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return values ^ values >> np.uint64(32)
