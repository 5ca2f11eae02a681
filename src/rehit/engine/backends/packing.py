"""Rounds a checkpoint's weights and lays them out as the kernels read them. Odd sizes are padded with zeros.

Decoding one token reads every weight once, so the size of the weights sets the speed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rehit.engine.kernels.dense import LARGEST_WEIGHT, Matrix
from rehit.engine.kernels.integers import BLOCK, LINE_INPUTS
from rehit.engine.kernels.step import Model
from rehit.engine.kernels.vector import LANES
from rehit.engine.models.config import ModelConfig
from rehit.engine.models.weights import Affine, LayerWeights, Weights, quantise
from rehit.engine.pages.layout import Array

PACKED_VERSION = 1  # raise it when the same weights would be packed into other bytes

_TILES_AT_ONCE = 2  # their floats stay in the cache


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def lay_out(config: ModelConfig, bits: int, buffer: Array | None) -> tuple[Model, int]:
    """A model whose arrays are views of the buffer, and their size. With no buffer, it only measures."""
    size = 0

    def take(dtype: Any, *shape: int) -> Any:
        nonlocal size
        start, num_bytes = size, math.prod(shape) * np.dtype(dtype).itemsize
        size += -(-num_bytes // 64) * 64
        return None if buffer is None else buffer[start : start + num_bytes].view(dtype).reshape(shape)

    def matrix(num_layers: int, num_outputs: int, num_inputs: int) -> Matrix:
        count, (dtype, num_runs) = (
            num_layers * num_outputs // LANES,
            (np.int8, 4) if bits == 8 else (np.int16, 3),
        )
        tiles = take(dtype, count, num_inputs // LINE_INPUTS, num_runs * LANES)
        scales = take(np.float32, count, -(-num_inputs // BLOCK), LANES)
        return Matrix(tiles, scales, take(np.float32, count, LANES), num_outputs // LANES)

    layers = config.num_layers
    hidden, inner, head = padded(config.hidden_size), padded(config.inner_size), padded(config.head_size)
    model = Model(
        norms=take(np.float32, layers, 2, hidden),
        head_norms=take(np.float32, layers * (config.architecture == "qwen3"), 2, config.head_size),
        qkv=matrix(layers, (config.num_heads + 2 * config.num_kv_heads) * head, hidden),
        out=matrix(layers, hidden, config.num_heads * head),
        gate_up=matrix(layers, 2 * inner, hidden),
        down=matrix(layers, hidden, inner),
        final_norm=take(np.float32, hidden),
        head=matrix(1, padded(config.vocab_size), hidden),
        windows=np.array(config.windows, np.int64),
        hidden_size=config.hidden_size,
        inner_size=config.inner_size,
        epsilon=config.epsilon,
    )
    return model, size


def pack(weights: Weights, model: Model) -> None:
    """Fill a model of zeros, a layer at a time."""
    config = weights.config
    for index in range(config.num_layers):
        layer = weights.layer(index)
        qkv = _joined([layer.query, layer.key, layer.value], lambda parts: _heads(parts, config.head_size))
        _fill(model.qkv, index, qkv)
        _fill(model.out, index, Affine(_heads([layer.out.weight.T], config.head_size).T, layer.out.bias))
        _fill(model.gate_up, index, _gate_and_up(layer))
        _fill(model.down, index, layer.down)
        model.norms[index, :, : config.hidden_size] = layer.attention_norm.weight, layer.mlp_norm.weight
        if layer.query_norm and layer.key_norm:
            model.head_norms[index] = layer.query_norm.weight, layer.key_norm.weight
    model.final_norm[: config.hidden_size] = weights.final_norm().weight
    _fill(model.head, 0, weights.head())


def _fill(matrix: Matrix, layer: int, projection: Affine) -> None:
    weight, own = (
        _pad(_pad(projection.weight, 0), 1),
        slice(layer * matrix.num_tiles, (layer + 1) * matrix.num_tiles),
    )
    if projection.bias is not None:
        matrix.bias[own] = _pad(projection.bias, 0).reshape(-1, LANES)
    encode = _eight_bits if matrix.tiles.dtype == np.int8 else _twelve_bits
    for start in range(0, matrix.num_tiles, _TILES_AT_ONCE):
        tiles = slice(start, start + _TILES_AT_ONCE)
        matrix.tiles[own][tiles], scales = encode(weight[tiles.start * LANES : tiles.stop * LANES])
        matrix.scales[own][tiles] = scales.reshape(-1, LANES, scales.shape[1]).swapaxes(1, 2)


def _eight_bits(weight: Array) -> tuple[Array, Array]:
    codes, scale = quantise(weight)
    return _in_lines(codes, np.int16), scale[:, None]


def _twelve_bits(weight: Array) -> tuple[Array, Array]:
    """Lines of codes, and a scale for each block of each output."""
    values, starts = weight.astype(np.float32, order="C"), range(0, weight.shape[1], BLOCK)
    scales = np.maximum.reduceat(np.abs(values), starts, axis=1) / LARGEST_WEIGHT
    values /= np.maximum(scales, np.finfo(np.float32).tiny).repeat(BLOCK, axis=1)[:, : weight.shape[1]]
    runs = np.split(_in_lines(np.rint(values).astype(np.int16), np.int32), 4, axis=2)
    words = [run << 4 | runs[3] >> shift & 15 for run, shift in zip(runs, (8, 4, 0), strict=False)]
    return np.concatenate(words, axis=2), scales


def _in_lines(codes: Array, pair: type) -> Array:
    """[output, input] as [tile, line, code]. `pair` is an integer type as wide as two codes."""
    pairs: Array = (
        np.ascontiguousarray(codes).view(pair).reshape(-1, LANES, codes.shape[1] // 2).swapaxes(1, 2)
    )
    return np.ascontiguousarray(pairs).view(codes.dtype).reshape(len(pairs), -1, LINE_INPUTS * LANES)


def _pad(array: Array, axis: int) -> Array:
    extra = list(array.shape)
    extra[axis] = -array.shape[axis] % LANES
    return np.concatenate([array, np.zeros(extra, array.dtype)], axis) if extra[axis] else array


def _joined(projections: list[Affine], join: Callable[[list[Array]], Array]) -> Affine:
    biases = [np.zeros(len(weight)) if bias is None else bias.astype(float) for weight, bias in projections]
    return Affine(join([weight for weight, _ in projections]), join(biases))


def _heads(parts: list[Array], head_size: int) -> Array:
    """The parts' rows one after another, with each head padded."""
    rows = np.concatenate(parts)
    return _pad(rows.reshape(-1, head_size, *rows.shape[1:]), 1).reshape(-1, *rows.shape[1:])


def _gate_and_up(layer: LayerWeights) -> Affine:
    def alternate(parts: list[Array]) -> Array:
        rest = parts[0].shape[1:]
        return np.stack([_pad(part, 0).reshape(-1, LANES, *rest) for part in parts], 1).reshape(-1, *rest)

    assert layer.gate is not None
    return _joined([layer.gate, layer.up], alternate)
