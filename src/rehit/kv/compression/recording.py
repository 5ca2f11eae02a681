"""One uncompressed prefill, kept so that it can be studied or compressed many ways."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.attention import attend, visibility
from rehit.kv.compression.base import Layer, Prompt
from rehit.kv.compression.compressor import Compressor
from rehit.kv.compression.decoder import Decoder
from rehit.kv.compression.history import History, SequenceState
from rehit.kv.compression.prefill import Prefill


@dataclass(frozen=True)
class Recording:
    """The queries, keys and values of every layer for one prompt."""

    prompt: Prompt  # remembers each scorer's scores
    layers: list[Layer]
    cosines: Tensor  # [L, T]

    @classmethod
    @torch.no_grad()
    def of(cls, decoder: Decoder, token_ids: list[int], after: Recording | None = None) -> Recording:
        """Prefill the tokens, following those of the recording `after` if there is one."""
        earlier = [] if after is None else after.prompt.token_ids
        layers = []

        def record(index: int, queries: Tensor, keys: Tensor, values: Tensor, scaling: float) -> Tensor:
            tensors = [queries[0], keys[0], values[0]]
            if after is not None:
                past = after.layers[index]
                pairs = zip((past.queries, past.keys, past.values), tensors, strict=True)
                tensors = [torch.cat(pair, dim=1) for pair in pairs]
            layers.append(Layer(index, tensors[0], tensors[1], tensors[2], scaling))
            keys, values = tensors[1][None], tensors[2][None]
            return attend(queries, keys, values, visibility(queries, keys, None), scaling)

        length = len(earlier) + len(token_ids)
        positions = torch.arange(len(earlier), length, device=decoder.device)[None]
        with decoder.watch_similarity() as watched:
            decoder.run(record, positions, input_ids=torch.tensor([token_ids], device=decoder.device))
        cosines = (
            torch.cat(watched) if after is None else torch.cat([after.cosines, torch.cat(watched)], dim=1)
        )
        prompt = Prompt(earlier + token_ids, decoder.spell, decoder, length)
        prompt.attention_similarity = cosines.mean(1).tolist()
        return cls(prompt, layers, cosines)

    @torch.no_grad()
    def compressed(self, compressor: Compressor) -> History:
        """The history that `compressor` would build if it ran this prefill itself."""
        length = len(self.prompt.token_ids)
        positions = torch.arange(length, device=self.cosines.device)[None]
        history = History("", [SequenceState(length)])
        prefill = Prefill(
            history, compressor.selection, compressor.quantiser, [self.prompt], positions >= 0, positions
        )
        for layer in self.layers:
            prefill.add(layer.index, layer.queries[None], layer.keys[None], layer.values[None], layer.scaling)
        prefill.finish()
        return history
