"""Turns a prompt's keys and values into a compressed history, layer by layer as the model makes them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rehit.kv.compression.base import Layer, Prompt, Quantiser, Selection
from rehit.kv.compression.history import History
from rehit.kv.compression.layer import LayerCache

_MASK_BYTES = 1  # for each slot, where heads hold different numbers of tokens
_TALLY_BYTES = 4  # for each entry


@dataclass(eq=False)
class Prefill:
    """Compresses each layer of a prompt as soon as its budget is known, which keeps peak memory low."""

    _history: History
    _selection: Selection | None
    _quantiser: Quantiser | None
    _prompts: list[Prompt]
    _real: Tensor
    _positions: Tensor

    def __post_init__(self) -> None:
        self._is_padded = not self._real.all()
        self._same_tokens = self._quantiser is not None and self._quantiser.chains_layers
        self._waiting: list[tuple[Tensor, Tensor, list[Layer]]] = []
        self._shares: list[list[float]] = [[] for _ in self._prompts]

    def add(self, index: int, queries: Tensor, keys: Tensor, values: Tensor, scaling: float) -> None:
        selection = self._selection
        if selection is None:
            kept = self._real[:, None].expand(keys.shape[:3]) if self._is_padded else None
            self._store(LayerCache.of(index, keys, values, kept), kept)
            return
        layers = []
        for row, prompt in enumerate(self._prompts):
            own = self._real[row] if self._is_padded else slice(None)
            layer = Layer(index, queries[row][:, own], keys[row][:, own], values[row][:, own], scaling)
            if not selection.scorer.rereads:
                self._score(prompt, layer)
            layers.append(replace(layer, queries=queries.new_empty(0)))
        self._waiting.append((keys, values, layers))
        if selection.budget.layerwise and not (selection.scorer.rereads or self._same_tokens):
            self._compress_waiting(selection)

    def finish(self) -> None:
        if self._selection is None:
            return
        if self._waiting:
            self._compress_waiting(self._selection)
        rows = zip(self._history.sequences, self._shares, strict=True)
        self._history.sequences = [replace(sequence, shares=tuple(shares)) for sequence, shares in rows]

    def _score(self, prompt: Prompt, layer: Layer) -> Tensor:
        assert self._selection is not None
        scorer = self._selection.scorer
        return prompt.once((scorer, layer.index), lambda: scorer.score(prompt, layer))

    def _compress_waiting(self, selection: Selection) -> None:
        waiting, self._waiting = self._waiting, []
        shape = (len(waiting), *waiting[0][0].shape[:3])
        kept = torch.zeros(shape, dtype=torch.bool, device=self._real.device)
        scores = torch.zeros(shape, device=self._real.device)
        for row, prompt in enumerate(self._prompts):
            prompt.layers = [layers[row] for _, _, layers in waiting]
            own = self._real[row] if self._is_padded else slice(None)
            ranked = torch.stack([self._score(prompt, layer) for layer in prompt.layers]).to(scores.device)
            scores[:, row, :, own] = ranked
            kept[:, row, :, own] = self._choose(selection, row, ranked)
            prompt.layers = []
        for mask, tally in zip(kept, scores, strict=True):
            keys, values, layers = waiting.pop(0)
            if selection.merger is not None:
                values = values.clone()
                for row, (layer, own) in enumerate(zip(layers, self._real, strict=True)):
                    values[row][:, own] = selection.merger.merge(layer, mask[row][:, own])
            cache = LayerCache.of(layers[0].index, keys, values, mask.to(keys.device))
            if selection.scorer.tallies and not self._same_tokens:
                cache.notes = tally[mask]
            self._store(cache, mask)

    def _choose(self, selection: Selection, row: int, scores: Tensor) -> Tensor:
        prompt = self._prompts[row]
        assert prompt.decoder is not None
        # `keep` limits bytes, so masks and scores count against the budget.
        size = prompt.decoder.entry_bytes
        share = selection.keep - selection.budget.ragged * _MASK_BYTES / size
        share *= size / (size + selection.scorer.tallies * _TALLY_BYTES)
        if self._same_tokens:
            return selection.choose(prompt, scores.mean((0, 1), keepdim=True), share)
        kept = selection.choose(prompt, scores, share)
        counts = kept[:, 0].sum(-1)
        self._shares[row] += (share * counts / counts.float().mean()).tolist()
        return kept

    def _store(self, cache: LayerCache, kept: Tensor | None) -> None:
        if self._same_tokens and cache.index == 0:
            positions = self._positions[:, None].expand(-1, cache.mask().shape[1], -1).int()
            cache.notes = positions.flatten().clone() if kept is None else positions[kept]
        if self._quantiser is not None:
            cache.quantise(self._quantiser)
        self._history.layers.append(cache)
