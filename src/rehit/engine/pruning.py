"""Chooses what a request keeps of its prompt's KV, by the methods of `rehit.kv.compress`.

A page holds its tokens for every layer and head, so each head keeps its own tokens but the same number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.engine.pages.layout import Array

with needs_extra("torch", "Pruning in the engine"):
    import torch

from rehit.kv.compression.base import Layer, Prompt, Selection, Uniform
from rehit.kv.compression.names import parse_names, tokens_within
from rehit.kv.methods.registry import make_selection

# Other methods need every query of the prompt, a second pass, or layers of different lengths.
METHODS = ("snapkv", "streaming", "merge", "anchor", "stopwords")
MIN_KEPT = 64  # Cutting a short prompt would ruin it to free a page or two.


@dataclass(frozen=True)
class Pruner:
    selection: Selection
    decode: Callable[[list[int]], str]

    def kept(self, num_prompt_tokens: int) -> int:
        """The budget for a prompt. Stop-word pruning may keep more."""
        return max(tokens_within(self.selection.keep, num_prompt_tokens), min(num_prompt_tokens, MIN_KEPT))

    def prune(self, token_ids: list[int], keys: Array, values: Array, queries: Array) -> tuple[Array, Array]:
        """Shorter keys and values [L, G, tokens, h], given the last tokens' queries [L, H, some, h]."""
        prompt, selection = Prompt(token_ids, self._spell), self.selection
        share = self.kept(len(token_ids)) / len(token_ids)
        kept_keys, kept_values = [], []
        for index, arrays in enumerate(zip(queries, keys, values, strict=True)):
            layer_queries, layer_keys, layer_values = map(torch.as_tensor, arrays)
            layer = Layer(index, layer_queries, layer_keys, layer_values, keys.shape[-1] ** -0.5)
            kept = selection.choose(prompt, selection.scorer.score(prompt, layer)[None], share)[0]
            merged = layer_values if selection.merger is None else selection.merger.merge(layer, kept)
            kept_keys.append(keys[index][kept.numpy()])
            kept_values.append(merged.numpy()[kept.numpy()])
        shape = (*keys.shape[:2], -1, keys.shape[-1])
        return np.stack(kept_keys).reshape(shape), np.stack(kept_values).reshape(shape)

    def _spell(self, token_ids: Sequence[int]) -> list[str]:
        return [self.decode([token]) for token in token_ids]


def make_pruner(method: str, keep: float, decode: Callable[[list[int]], str]) -> Pruner:
    if method not in METHODS:
        raise ConfigError(f"prune must be one of {', '.join(METHODS)}, not {method!r}")
    selection = make_selection(parse_names(method), keep)
    assert selection is not None
    return Pruner(selection if selection.budget.layerwise else replace(selection, budget=Uniform()), decode)
