"""AQUA-KV (arXiv 2501.19392): predict a layer's KV from the layer before, and store only the error.

Keys are predicted, before rotation, from the previous layer's keys; values from this layer's keys and the
previous layer's values. Predictors always read restored values, so errors do not pile up. The error is
turned by a fixed random rotation and rounded to the best 2-bit grid for a Gaussian: 2.25 bits a value at a
head size of 64. Layer 0 is predicted by its mean, and takes 4 bits. The paper rounds to a grid of
vectors, which is slower to search, and keeps its predictors in 16 bits where these have 8. It also fits on
millions of tokens; here fewer tokens get stronger regularisation.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rehit.kv.compression.base import Codes, Quantiser
from rehit.kv.methods.integer import pack_bits, to_half, unpack_bits

_RIDGE = 1e-3
# The positive levels with the least squared error for a unit Gaussian (Max, 1960).
_LEVELS = {2: [0.4528, 1.5104], 4: [0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6180, 2.0690, 2.7326]}

Rotate = Callable[[Tensor, Tensor], Tensor]  # (keys [..., h], positions [...]) to rotated keys


class Predictor(NamedTuple):
    weight: Tensor  # int8 [inputs, outputs]
    input_scale: Tensor
    output_scale: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, targets: Tensor) -> Self:
        """Ridge regression of `targets` [N, outputs] on `inputs` [N, inputs]."""
        mean = inputs.mean(0)
        input_scale = (inputs - mean).square().mean(0).clamp(min=1e-12).rsqrt()
        standard = (inputs - mean) * input_scale
        num_tokens, width = inputs.shape
        # With few tokens, a wide predictor overfits, and its errors grow from layer to layer.
        ridge = _RIDGE * num_tokens + width**2 / num_tokens
        gram = standard.T @ standard + ridge * torch.eye(width, device=inputs.device)
        weight = torch.linalg.solve(gram, standard.T @ (targets - targets.mean(0)))
        output_scale = torch.cat([weight.abs(), torch.full_like(targets[:1], 1e-12)]).amax(0) / 127
        weight = (weight / output_scale).round()
        bias = targets.mean(0) - (mean * input_scale) @ weight * output_scale
        return cls(weight.to(torch.int8), input_scale, output_scale, bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs @ (self.weight * self.input_scale[:, None] * self.output_scale) + self.bias


class _Grid:
    """Rounds vectors of one head: a rotation, one 16-bit scale, and a level for each value."""

    def __init__(self, bits: int, head_size: int, device: torch.device) -> None:
        self.bits = bits
        self.levels = torch.tensor(sorted(_LEVELS[bits] + [-level for level in _LEVELS[bits]]), device=device)
        noise = torch.randn(head_size, head_size, generator=torch.Generator().manual_seed(0))
        self.rotation = torch.linalg.qr(noise).Q.to(device)

    def encode(self, errors: Tensor) -> Tensor:
        turned = errors @ self.rotation
        spread = turned.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-12)
        codes = torch.bucketize(turned / spread, (self.levels[1:] + self.levels[:-1]) / 2)
        # The scale of least squared error would shrink every key, and with it the logit of a sharp match.
        overlap = (turned * self.levels[codes]).sum(-1, keepdim=True).clamp(min=1e-12)
        scale = turned.square().sum(-1, keepdim=True) / overlap
        return torch.cat([pack_bits(codes, self.bits), to_half(scale).view(torch.uint8)], dim=-1)

    def decode(self, packed: Tensor) -> Tensor:
        codes = unpack_bits(packed[..., :-2], self.bits)
        levels = self.levels.index_select(0, codes.flatten().int()).view(codes.shape)
        return (levels * packed[..., -2:].contiguous().view(torch.float16)) @ self.rotation.T


class Aqua(Quantiser):
    chains_layers = True

    def __init__(self, predictors: list[Predictor], head_size: int, rotate: Rotate) -> None:
        """`predictors` holds each layer's key predictor and then its value predictor."""
        self.predictors = predictors
        self._grids = _grids(head_size, predictors[0].bias.device)
        self._rotate = rotate
        self._chain: list[Tensor] = []  # the restored keys and values of the layer before
        self._positions = torch.empty(0)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for predictor in self.predictors for tensor in predictor)

    def encode(self, layer: int, entries: Tensor, valid: Tensor, positions: Tensor | None) -> Codes:
        self._begin(positions)
        keys, values = entries.chunk(2, dim=-1)
        grid, packed = self._grids[layer > 0], []
        for half, target in enumerate([self._rotate(keys, -self._positions), values]):
            guess = self._predict(layer, half)
            packed.append(grid.encode(target - guess))
            self._chain.append(guess + grid.decode(packed[-1]))
        self._end(layer)
        return Codes(torch.cat(packed, dim=-1))

    def decode(self, layer: int, codes: Codes, positions: Tensor | None) -> Tensor:
        self._begin(positions)
        for half, packed in enumerate(codes.entries.chunk(2, dim=-1)):
            self._chain.append(self._predict(layer, half) + self._grids[layer > 0].decode(packed))
        keys, values = self._chain[-2:]
        entries = torch.cat([self._rotate(keys, self._positions), values], dim=-1)
        self._end(layer)
        return entries

    def _begin(self, positions: Tensor | None) -> None:
        if positions is not None:
            self._chain, self._positions = [], positions[..., :1]

    def _end(self, layer: int) -> None:
        self._chain = self._chain[-2:] if 2 * layer + 2 < len(self.predictors) else []

    def _predict(self, layer: int, half: int) -> Tensor:
        inputs = _inputs(self._chain, layer, half, like=self._positions)
        return self.predictors[2 * layer + half](inputs).unflatten(-1, (-1, len(self._grids[0].rotation)))


def fit_predictors(layers: Iterable[tuple[Tensor, Tensor]], *, across_layers: bool = True) -> list[Predictor]:
    """Fit on each layer's unrotated keys and values [N, G, h].

    Without `across_layers` only means are learned, which shows what the prediction itself is worth.
    """
    predictors: list[Predictor] = []
    chain: list[Tensor] = []
    for layer, targets in enumerate(layers):
        grid = _grids(targets[0].shape[-1], targets[0].device)[layer > 0]
        for half, target in enumerate(targets):
            inputs = _inputs(chain, layer, half, like=target[..., 0])
            predictors.append(Predictor.fit(inputs * across_layers, target.flatten(1)))
            guess = predictors[-1](inputs).view(target.shape)
            chain = [*chain[-2:], guess + grid.decode(grid.encode(target - guess))]
    return predictors


def _grids(head_size: int, device: torch.device) -> tuple[_Grid, _Grid]:
    """The grid of layer 0, and that of the rest."""
    return _Grid(4, head_size, device), _Grid(2, head_size, device)


def _inputs(chain: list[Tensor], layer: int, half: int, like: Tensor) -> Tensor:
    """What keys (half 0) or values (half 1) are predicted from. `chain` ends with the latest restored."""
    if layer == 0:
        return torch.zeros(*like.shape[:-1], 0, device=like.device)
    return (torch.cat(chain[-2:], dim=-2) if half else chain[-2]).flatten(-2)
