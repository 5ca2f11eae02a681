"""Writes a projection's weights as tiles, in the formats of kernels/memory.py.

Decoding one token reads every weight once, so the size of the weights sets the speed.
"""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from rehit.engine.kernels.target import HAS_AVX512
from rehit.engine.kernels.vector import LANES
from rehit.engine.models.weights import Weights, quantise
from rehit.engine.pages.layout import Array

_HALF = LANES // 2
_MAX_OUTLIER_SHARE = 0.002


class Encoded(NamedTuple):
    """The weights are `tiles * scale`, plus the outliers."""

    tiles: Array  # [tile, input, 32 outputs]
    scale: Array | float = 1.0  # [output]
    outliers: Array = np.zeros((0, 3))  # (output, input, weight), in order


Encoding = Callable[[Array], Encoded]  # of [output, input], with whole tiles of outputs


def choose_encoding(weights: Weights, as_int8: bool) -> Encoding:
    if as_int8:
        return _int8
    if weights.dtype != ml_dtypes.bfloat16:
        return _halves if weights.dtype == np.float16 else _floats
    # Unpacking twelve bits pays only with AVX-512. Padded or pruned weights have too many outliers.
    config = weights.config
    sizes, sample = (config.hidden_size, config.inner_size, config.head_size), weights.layer(0).up.weight
    if not HAS_AVX512 or any(size % LANES for size in sizes):
        return _bfloat_pairs
    is_compact = len(twelve_bits(sample).outliers) <= _MAX_OUTLIER_SHARE * sample.size
    return twelve_bits if is_compact else _bfloat_pairs


def twelve_bits(weight: Array) -> Encoded:
    """bfloat16 in three quarters of the bytes, with every value kept.

    Counted down from an output's largest weight, 4 of the 8 exponent bits reach all but about one weight in
    10,000. Each such weight, and each zero, is corrected by an entry in `outliers`.
    """
    bits = weight.view(np.int16)
    lowered = bits & 0x7FFF
    largest = lowered.max(axis=1)
    top = np.maximum(largest >> 7, 16)
    lowered -= np.where(largest, (top - 15) << 7, 0)[:, None]
    scale = np.where(largest, 2.0 ** (top - 127.0), 0)
    outputs, inputs = np.divmod(np.flatnonzero(lowered < 0), weight.shape[1])
    lowered |= bits & -0x8000
    lowered[outputs, inputs] = 0
    differences = weight[outputs, inputs].astype(float) - scale[outputs] * 2.0**-15

    pairs = _paired(lowered).reshape(-1, 2, LANES).view(np.uint16)
    even, odd = pairs[:, 0], pairs[:, 1]
    tiles = np.empty((len(pairs), 3 * _HALF), np.uint16)
    tiles[:, :LANES] = even | (odd & 15) << 11
    tiles[:, LANES:].view(np.uint8)[:] = odd >> 8 & 0x80 | odd >> 4 & 0x7F
    lines = tiles.view(np.int16).reshape(-1, weight.shape[1], 3 * _HALF // 2)
    return Encoded(lines, scale, np.column_stack([outputs, inputs, differences]))


def _bfloat_pairs(weight: Array) -> Encoded:
    return Encoded(_paired(weight.view(np.int16)).view(np.int32))


def _paired(weight: Array) -> Array:
    """Tiles in which outputs i and i + 16 are neighbours."""
    by_pair = weight.reshape(-1, LANES, weight.shape[1])[:, np.arange(LANES).reshape(2, -1).T.ravel()]
    return np.ascontiguousarray(by_pair.swapaxes(1, 2))


def _int8(weight: Array) -> Encoded:
    codes, scale = quantise(weight)
    return Encoded(_tiles(codes), scale)


def _halves(weight: Array) -> Encoded:
    return Encoded(_tiles(weight).view(np.uint16))


def _floats(weight: Array) -> Encoded:
    return Encoded(_tiles(weight).astype(np.float32))


def _tiles(weight: Array) -> Array:
    return weight.reshape(-1, LANES, weight.shape[1]).swapaxes(1, 2)
