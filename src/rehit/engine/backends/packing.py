"""Rearranges a checkpoint's weights into the tiles that the kernels read. Odd sizes are padded with zeros."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from rehit.engine.kernels.dense import Matrix
from rehit.engine.kernels.step import Model
from rehit.engine.kernels.vector import LANES
from rehit.engine.models.weights import Affine, Layer, Weights, quantise
from rehit.kv.layout import Array
from rehit.kv.memory import aligned_zeros


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def pack_model(weights: Weights, as_int8: bool) -> Model:
    config = weights.config
    dtype = np.int8 if as_int8 else weights.dtype
    qkv, out, gate_up, down = (_Stack(config.num_layers, dtype) for _ in range(4))
    norms, head_norms = [], []
    for index in range(config.num_layers):
        layer = weights.layer(index)
        qkv.append(
            _joined([layer.query, layer.key, layer.value], lambda parts: _heads(parts, config.head_size))
        )
        out.append(Affine(_heads([layer.out.weight.T], config.head_size).T, layer.out.bias))
        gate_up.append(_gate_and_up(layer))
        down.append(layer.down)
        norms.append([_pad(layer.attention_norm.weight, 0), _pad(layer.mlp_norm.weight, 0)])
        if layer.query_norm and layer.key_norm:
            head_norms.append([layer.query_norm.weight, layer.key_norm.weight])
    head = _Stack(1, dtype)
    head.append(weights.head())
    return Model(
        norms=np.array(norms, np.float32),
        head_norms=np.array(head_norms, np.float32).reshape(-1, 2, config.head_size),
        qkv=qkv.matrix(),
        out=out.matrix(),
        gate_up=gate_up.matrix(),
        down=down.matrix(),
        final_norm=_pad(weights.final_norm().weight, 0).astype(np.float32),
        head=head.matrix(),
        windows=np.array(config.windows, np.int64),
        hidden_size=config.hidden_size,
        epsilon=config.epsilon,
    )


class _Stack:
    """Collects one projection from every layer."""

    def __init__(self, num_layers: int, dtype: Any) -> None:
        self._num_layers, self._dtype = num_layers, dtype
        self._scales: list[Array] = []
        self._biases: list[Array] = []

    def append(self, projection: Affine) -> None:
        weight = _pad(_pad(projection.weight, 0), 1)
        num_outputs, num_inputs = weight.shape
        if not self._scales:
            self._tiles = aligned_zeros(
                (self._num_layers, num_outputs // LANES, num_inputs, LANES), self._dtype
            )
        weight, scale = quantise(weight) if self._dtype == np.int8 else (weight, np.ones(num_outputs))
        lines = weight.reshape(-1, LANES, num_inputs)
        if self._dtype == ml_dtypes.bfloat16:
            lines = lines[:, np.arange(LANES).reshape(2, -1).T.ravel()]  # outputs i and i + 16 share a word
        self._tiles[len(self._scales)] = lines.swapaxes(1, 2)
        self._scales.append(scale)
        self._biases.append(np.zeros(num_outputs) if projection.bias is None else _pad(projection.bias, 0))

    def matrix(self) -> Matrix:
        as_loaded = {ml_dtypes.bfloat16: np.int32, np.float16: np.uint16}.get(self._dtype, self._dtype)
        tiles = self._tiles.reshape(-1, *self._tiles.shape[2:]).view(as_loaded)
        return Matrix(tiles, np.array(self._scales, np.float32), np.array(self._biases, np.float32))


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


def _gate_and_up(layer: Layer) -> Affine:
    def alternate(parts: list[Array]) -> Array:
        rest = parts[0].shape[1:]
        return np.stack([_pad(part, 0).reshape(-1, LANES, *rest) for part in parts], 1).reshape(-1, *rest)

    assert layer.gate is not None
    return _joined([layer.gate, layer.up], alternate)
