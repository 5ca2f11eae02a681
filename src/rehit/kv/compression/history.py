"""A batch's compressed KV cache, and an adapter that lets transformers carry it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from rehit.core.errors import ConfigError
from rehit.kv.compression.layer import LayerCache


@dataclass(frozen=True)
class SequenceState:
    """One sequence's counters, which survive eviction."""

    num_tokens: int = 0  # tokens seen, without padding; also the next position
    line_start: int = 0  # for trained anchors: where the open line began
    shares: tuple[float, ...] = ()  # for rolling eviction: the share of its tokens that each layer keeps


@dataclass
class History:
    """The compressed keys and values of a batch, for every layer."""

    label: str  # the model and settings; only the same ones may use this history
    sequences: list[SequenceState]
    layers: list[LayerCache] = field(default_factory=list)
    num_columns: int = 0  # tokens that the caller has passed, padding included
    num_uncompacted: int = 0  # columns since the last eviction and quantisation
    follows_context: bool = False  # then the caller's positions may not count the context

    def fork(self) -> History:
        return replace(self, layers=[replace(layer) for layer in self.layers])

    def select_sequences(self, indices: Tensor) -> None:
        self.sequences = [self.sequences[index] for index in indices.tolist()]
        for layer in self.layers:
            layer.select_sequences(indices.to(layer.head.rows.device))

    def next_positions(self, real: Tensor) -> Tensor:
        """Positions [B, Q] for new tokens, of which those not `real` are padding."""
        seen = torch.tensor([sequence.num_tokens for sequence in self.sequences], device=real.device)
        return (seen[:, None] + real.cumsum(1) - 1).clamp(min=0)

    def count(self, real: Tensor) -> None:
        counts = zip(self.sequences, real.sum(1).tolist(), strict=True)
        self.sequences = [replace(sequence, num_tokens=sequence.num_tokens + new) for sequence, new in counts]


def held_bytes(histories: Iterable[History]) -> int:
    """The size of the memory behind their tensors, with shared memory counted once."""
    tensors = (tensor for history in histories for layer in history.layers for tensor in layer.tensors())
    storages = ((tensor.device, tensor.untyped_storage()) for tensor in tensors)
    return sum({(device, storage.data_ptr()): storage.nbytes() for device, storage in storages}.values())


class HistoryLayer(CacheLayerMixin):
    """The one layer of a transformers cache that carries a whole History between forward passes."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, history: History) -> None:
        super().__init__()
        self.history = history
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self.history.num_columns

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("A compressed cache works only inside a rehit.kv.compress block with its settings")

    update = lazy_initialization = get_mask_sizes

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.history = History(self.history.label, [])

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ConfigError(
                "A compressed cache cannot be cropped, so assisted generation does not work with it. "
                "To ask several questions of one context, use kv.prefill"
            )

    def batch_select_indices(self, indices: Tensor) -> None:
        self.history.select_sequences(
            torch.arange(len(self.history.sequences))[torch.as_tensor(indices).cpu()]
        )

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.history.sequences)).repeat_interleave(repeats))
