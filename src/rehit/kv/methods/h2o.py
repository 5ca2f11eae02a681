"""H2O (arXiv 2306.14048): half the budget for the latest tokens, half for the most attended.

The paper adds up the attention that a token has received, which favours early tokens, since more queries
have seen them. Here a token scores its mean over those queries, and a running mean after the prompt. Making
the weights costs about as much as the prompt's attention again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.base import Layer, Prompt, Scorer


@dataclass(frozen=True)
class H2O(Scorer):
    memory_tokens: int = 256  # of the running mean

    rolls = True
    tallies = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        received = torch.zeros(layer.keys.shape[:2], device=layer.keys.device)
        for weights in layer.attention(layer.queries.shape[1]):
            received[:, : weights.shape[-1]] += weights.sum(1)
        return received / torch.arange(received.shape[1], 0, -1, device=received.device)

    def tally_weights(self, num_queries: Tensor) -> tuple[Tensor, Tensor]:
        kept = (1 - 1 / self.memory_tokens) ** num_queries
        return kept, (1 - kept) / num_queries.clamp(min=1)

    def num_recent(self, count: Tensor) -> Tensor:
        return count // 2
