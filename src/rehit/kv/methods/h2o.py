"""H2O (arXiv 2306.14048): half the budget for the latest tokens, half for the most attended.

A token's score is all the attention that it has received from the query heads of its group. Making those
weights costs about as much as the prompt's attention again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.methods.base import Layer, Prompt, Scorer


@dataclass(frozen=True)
class H2O(Scorer):
    rolls = True
    tallies = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        received = torch.zeros(layer.keys.shape[:2], device=layer.keys.device)
        for weights in layer.attention(layer.queries.shape[1]):
            received[:, : weights.shape[-1]] += weights.sum(1)
        return received

    def num_recent(self, count: Tensor) -> Tensor:
        return count // 2
