"""The torch back end: plain tensor code in 32-bit floats, for any device. It is the reference.

A process holds either the whole model or one rank's shard.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from rehit.core.errors import ConfigError, first_line
from rehit.engine.backends.base import Batch, Segment
from rehit.engine.backends.device_memory import DeviceMemory, DeviceTable
from rehit.engine.backends.links import Links
from rehit.engine.backends.sizing import page_plan
from rehit.engine.backends.split import ModelShard
from rehit.engine.models.weights import Affine, Weights, quantise
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import Array

# Tensor parallelism splits widening projections by output and narrowing ones by input, then sums.
_WIDENING, _NARROWING = ("query", "key", "value", "gate", "up"), ("out", "down")


class _Affine:
    """One rank's share of a projection or a norm, on the device."""

    def __init__(self, name: str, parameters: Affine, device: str, as_int8: bool, part: ModelShard) -> None:
        weight, bias = parameters
        weight, scale = quantise(weight) if as_int8 and weight.ndim == 2 else (weight, None)
        outputs = part.of_heads(len(weight)) if name in _WIDENING else slice(None)
        if name in _NARROWING:
            weight, bias = weight[:, part.of_heads(weight.shape[1])], None if part.member else bias
        self.weight = (
            _floats(weight[outputs], device)
            if scale is None
            else torch.tensor(weight[outputs], device=device)
        )
        self.scale, self.bias = (
            None if each is None else _floats(each[outputs], device) for each in (scale, bias)
        )

    def __call__(self, x: Any) -> Any:
        weight = self.weight if self.scale is None else self.weight * self.scale[:, None]
        return functional.linear(x, weight, self.bias)


_Layer = dict[str, _Affine]


class TorchBackend:
    """Runs the model over paged keys and values with plain torch operations."""

    def __init__(self, weights: Weights, options: EngineOptions, device: str, part: ModelShard) -> None:
        layout, slots = page_plan(weights.config, options)
        try:
            self.memory = DeviceMemory(part.of_layout(layout), *slots, torch.device(device))
        except (RuntimeError, AssertionError, ImportError) as error:  # the device is missing
            raise ConfigError(f"cannot put the pool on the device {device!r}: {first_line(error)}") from error
        self.part, self._config, self._device = part, weights.config, device
        self._links: Links | None = None

        def place(name: str, parameters: Affine) -> _Affine:
            return _Affine(name, parameters, device, options.weights == "int8", part)

        self._indices = range(layout.num_layers)[part.of_layers(layout.num_layers)]
        self._layers = [
            {name: place(name, parameters) for name, parameters in layer._asdict().items() if parameters}
            for layer in map(weights.layer, self._indices)
        ]
        if part.stage == 0:
            self._embeddings, self._positions = weights.embeddings(), weights.positions()
        if part.rank == 0:
            self._final_norm, self._head = place("norm", weights.final_norm()), place("head", weights.head())

    def connect(self, store: Any, is_local: bool) -> Links:
        """Every rank calls this at the same time."""
        self._links = Links(store, self.part, self._device, is_local)
        return self._links

    def forward(self, segments: Sequence[Segment], num_layers: int | None = None) -> Array:
        batch = Batch(segments)
        x, rotation = self._enter(batch), self._rotation(batch.positions)
        tables = [self.memory.table(segment) for segment in segments]
        kept_queries, kept_inputs = [], []
        for place, (index, layer) in enumerate(zip(self._indices, self._layers, strict=True)):
            if num_layers is not None and index >= num_layers:
                break
            inputs = self._norm(layer["attention_norm"], x)
            queries = self._heads(layer, "query", inputs, rotation)
            if batch.wants_queries:
                kept_queries.append(queries.cpu().numpy())
            if batch.wants_inputs:  # rounded first, so that a rebuild gives the same keys and values
                kept_inputs.append(inputs.half().cpu().numpy())
                inputs = inputs.half().float()
            keys, values = self._keys_and_values(layer, inputs, rotation)
            attended = []
            for table, (_, span) in zip(tables, batch.spans, strict=True):
                self.memory.append(table, place, keys[span], values[span])
                attended.append(self._attend(queries[span], table, place, self._config.windows[index]))
            x = x + self._add_up(layer["out"](torch.cat(attended)))
            x = x + self._add_up(self._mlp(layer, self._norm(layer["mlp_norm"], x)))
        batch.capture(np.array(kept_queries), np.array(kept_inputs))
        return self._leave(x, batch.scored.tolist())

    def rebuild(self, inputs: Array, position: int) -> Array:
        """Recompute the page that starts at `position` from each layer's attention inputs."""
        rotation = self._rotation(position + np.arange(inputs.shape[1]))
        rows = torch.tensor(inputs, device=self._device).float()
        both = [
            torch.stack(self._keys_and_values(layer, x, rotation))
            for layer, x in zip(self._layers, rows, strict=True)
        ]
        return self.memory.layout.from_tokens(*torch.stack(both, 1).transpose(2, 3).half().cpu().numpy())

    def close(self) -> None:
        """This back end has no threads to stop."""

    def _enter(self, batch: Batch) -> Any:
        if self._links and self.part.stage:
            shape = (len(batch.token_ids), self._config.hidden_size)
            return self._links.receive(shape, self.part.rank - self.part.tensor_parallel)
        x = _floats(self._embeddings[batch.token_ids], self._device)
        return x if self._positions is None else x + _floats(self._positions[batch.positions], self._device)

    def _leave(self, x: Any, scored: list[int]) -> Array:
        """Pass the hidden states to the next stage, and from the last back to the first rank, for logits."""
        part, links = self.part, self._links
        last_stage = part.num_ranks - part.tensor_parallel
        if links and part.rank < last_stage:
            links.send(x, part.rank + part.tensor_parallel)
        x = x[scored]
        if links and scored and last_stage:
            if part.rank == last_stage:
                links.send(x, 0)
            elif part.rank == 0:
                x = links.receive(x.shape, last_stage)
        return np.empty(0) if part.rank else self._head(self._norm(self._final_norm, x)).cpu().numpy()

    def _add_up(self, x: Any) -> Any:
        return self._links.add_up(x) if self._links else x

    def _rotation(self, positions: Array) -> Any:
        halves = self._config.rotation(positions) if self._config.frequencies else ()
        return [_floats(half, self._device)[:, None] for half in halves]

    def _norm(self, norm: _Affine, x: Any) -> Any:
        if self._config.architecture == "gpt2":
            return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, self._config.epsilon)
        return functional.rms_norm(x, x.shape[-1:], norm.weight, self._config.epsilon)

    def _heads(self, layer: _Layer, name: str, x: Any, rotation: Any) -> Any:
        """Queries, keys or values, as [token, head, channel]."""
        heads = layer[name](x).view(len(x), -1, self._config.head_size)
        if norm := layer.get(f"{name}_norm"):
            heads = self._norm(norm, heads)
        if not rotation:
            return heads
        (first, second), (cos, sin) = heads.chunk(2, dim=-1), rotation
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def _keys_and_values(self, layer: _Layer, inputs: Any, rotation: Any) -> tuple[Any, Any]:
        return self._heads(layer, "key", inputs, rotation), self._heads(layer, "value", inputs, None)

    def _attend(self, queries: Any, table: DeviceTable, layer: int, window: int) -> Any:
        keys, values = self.memory.gather(table, layer)
        age = table.places[:, None] - torch.arange(keys.shape[1], device=self._device)
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys[None],
            values[None],
            (age >= 0) & (age < window),
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _mlp(self, layer: _Layer, x: Any) -> Any:
        if "gate" in layer:
            return layer["down"](functional.silu(layer["gate"](x)) * layer["up"](x))
        return layer["down"](functional.gelu(layer["up"](x), approximate="tanh"))


def _floats(array: Array, device: Any) -> Any:
    return torch.from_numpy(array.astype(np.float32, order="C")).to(device)
