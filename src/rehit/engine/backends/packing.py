"""Rearranges a checkpoint's weights into the tiles that the kernels read. Odd sizes are padded with zeros."""

from collections.abc import Callable

import numpy as np

from rehit.engine.backends.encodings import Encoding, choose_encoding
from rehit.engine.kernels.dense import Matrix
from rehit.engine.kernels.step import Model
from rehit.engine.kernels.vector import LANES
from rehit.engine.models.weights import Affine, LayerWeights, Weights
from rehit.engine.pages.layout import Array
from rehit.engine.pages.memory import aligned_zeros


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


def pack_model(weights: Weights, as_int8: bool) -> Model:
    config = weights.config
    encode = choose_encoding(weights, as_int8)
    qkv, out, gate_up, down = (_Stack(config.num_layers, encode) for _ in range(4))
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
    head = _Stack(1, encode)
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

    def __init__(self, num_layers: int, encode: Encoding) -> None:
        self._num_layers, self._encode = num_layers, encode
        self._scales: list[Array] = []
        self._biases: list[Array] = []
        self._outliers: list[Array] = []
        self._outlier_counts: list[Array] = []

    def append(self, projection: Affine) -> None:
        weight = _pad(_pad(projection.weight, 0), 1)
        tiles, scale, outliers = self._encode(weight)
        if not self._scales:
            self._tiles = aligned_zeros((self._num_layers, *tiles.shape), tiles.dtype.type)
        self._tiles[len(self._scales)] = tiles
        self._scales.append(np.broadcast_to(scale, len(weight)))
        self._biases.append(np.zeros(len(weight)) if projection.bias is None else _pad(projection.bias, 0))
        self._outliers.append(outliers)
        self._outlier_counts.append(np.bincount(outliers[:, 0].astype(int) // LANES, minlength=len(tiles)))

    def matrix(self) -> Matrix:
        scale, bias = aligned_zeros((2, self._num_layers, len(self._scales[0])), np.float32)
        scale[:], bias[:] = self._scales, self._biases
        return Matrix(
            tiles=self._tiles.reshape(-1, *self._tiles.shape[2:]),
            scale=scale,
            bias=bias,
            outliers=np.concatenate(self._outliers).astype(np.float32, order="C"),
            first_outliers=np.concatenate([[0], *self._outlier_counts]).cumsum(),
        )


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
