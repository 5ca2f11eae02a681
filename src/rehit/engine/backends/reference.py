"""The torch back end: plain tensor code in 32-bit floats, for any device. It is the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from rehit.core.errors import ConfigError
from rehit.engine.backends.base import Batch, Segment
from rehit.engine.backends.device_memory import DeviceMemory
from rehit.engine.models.weights import Affine, Weights, quantise
from rehit.kv.layout import Array, PageLayout


class _Affine:
    """A projection's or a norm's parameters, on the device."""

    def __init__(self, parameters: Affine, device: Any, as_int8: bool) -> None:
        weight, bias = parameters
        self.scale = None
        if as_int8 and weight.ndim == 2:
            codes, scale = quantise(weight)
            self.weight, self.scale = torch.tensor(codes, device=device), _floats(scale, device)
        else:
            self.weight = _floats(weight, device)
        self.bias = None if bias is None else _floats(bias, device)

    def __call__(self, x: Any) -> Any:
        weight = self.weight if self.scale is None else self.weight * self.scale[:, None]
        return functional.linear(x, weight, self.bias)


class TorchBackend:
    def __init__(
        self,
        weights: Weights,
        layout: PageLayout,
        slots: tuple[int, int],
        as_int8: bool,
        device: str,
        threads: int,
    ) -> None:
        try:
            self.memory = DeviceMemory(layout, *slots, torch.device(device))
        except (
            RuntimeError,
            AssertionError,
            ImportError,
        ) as error:  # torch's ways to say that it is not there
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"cannot put the pool on the device {device!r}: {reason}") from error
        if threads:
            torch.set_num_threads(threads)
        self._config, self._device = weights.config, device
        self._embeddings, self._positions = weights.embeddings(), weights.positions()
        self._layers = [
            {name: _Affine(part, device, as_int8) for name, part in layer._asdict().items() if part}
            for layer in map(weights.layer, range(self._config.num_layers))
        ]
        self._final_norm = _Affine(weights.final_norm(), device, as_int8)
        self._head = _Affine(weights.head(), device, as_int8)

    def forward(self, segments: Sequence[Segment]) -> Array:
        batch = Batch(segments)
        x = _floats(self._embeddings[batch.token_ids], self._device)
        rotation = None
        if self._positions is None:
            rotation = [
                _floats(part, self._device)[:, None] for part in self._config.rotation(batch.positions)
            ]
        else:
            x = x + _floats(self._positions[batch.positions], self._device)
        tables = [self.memory.table(segment) for segment in segments]

        kept_queries = []
        for index, layer in enumerate(self._layers):
            queries, keys, values = self._heads(layer, self._norm(layer["attention_norm"], x), rotation)
            if batch.wants_queries:
                kept_queries.append(queries.cpu().numpy())
            attended = []
            for table, (_, span) in zip(tables, batch.spans, strict=True):
                self.memory.append(table, index, keys[span], values[span])
                attended.append(self._attend(queries[span], table, index))
            x = x + layer["out"](torch.cat(attended))
            x = x + self._mlp(layer, self._norm(layer["mlp_norm"], x))
        batch.hand_out(np.array(kept_queries))
        logits: Array = self._head(self._norm(self._final_norm, x[batch.scored.tolist()])).cpu().numpy()
        return logits

    def close(self) -> None:
        """It has no threads of its own."""

    def _norm(self, norm: _Affine, x: Any) -> Any:
        if self._config.architecture == "gpt2":
            return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, self._config.epsilon)
        return functional.rms_norm(x, x.shape[-1:], norm.weight, self._config.epsilon)

    def _heads(self, layer: dict[str, _Affine], x: Any, rotation: Any) -> tuple[Any, Any, Any]:
        """Queries, keys and values, each [token, head, channel]."""
        shape = (len(x), -1, self._config.head_size)
        queries, keys, values = (layer[name](x).view(shape) for name in ("query", "key", "value"))
        if "query_norm" in layer:
            queries, keys = self._norm(layer["query_norm"], queries), self._norm(layer["key_norm"], keys)
        if rotation:
            queries, keys = _rotate(queries, *rotation), _rotate(keys, *rotation)
        return queries, keys, values

    def _attend(self, queries: Any, table: Any, layer: int) -> Any:
        keys, values = self.memory.gather(table, layer)
        age = table.places[:, None] - torch.arange(keys.shape[1], device=self._device)
        is_seen = (age >= 0) & (age < self._config.windows[layer])
        attended = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys[None], values[None], is_seen, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _mlp(self, layer: dict[str, _Affine], x: Any) -> Any:
        if "gate" in layer:
            return layer["down"](functional.silu(layer["gate"](x)) * layer["up"](x))
        return layer["down"](functional.gelu(layer["up"](x), approximate="tanh"))


def _rotate(heads: Any, cos: Any, sin: Any) -> Any:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _floats(array: Array, device: Any) -> Any:
    return torch.from_numpy(array.astype(np.float32, order="C")).to(device)
