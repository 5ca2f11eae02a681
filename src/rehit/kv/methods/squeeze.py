"""SqueezeAttention (arXiv 2404.04793): starve the layers whose attention changes the least.

Layers are split into three groups by the cosine between the hidden state before and after attention. The
most similar group keeps `share` of the mean budget, and the others divide what that frees.
"""

from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor

from rehit.kv.methods.base import NUM_SINKS, Budget, Prompt

_FLOOR = NUM_SINKS + 32


def most_similar_group(similarity: list[float]) -> list[int]:
    """The layers in the top cluster of an exact, and so repeatable, 1-D k-means with k = 3."""
    order = sorted(range(len(similarity)), key=similarity.__getitem__)
    values = [similarity[layer] for layer in order]

    def fit(cuts: tuple[int, int]) -> float:
        clusters = values[: cuts[0]], values[cuts[0] : cuts[1]], values[cuts[1] :]
        return sum(len(cluster) * fmean(cluster) ** 2 for cluster in clusters)

    return order[max(combinations(range(1, len(values)), 2), key=fit)[1] :] if len(values) >= 3 else []


@dataclass(frozen=True)
class Squeeze(Budget):
    share: float = 0.4

    needs_similarity = True

    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        num_layers, _, length = priorities.shape
        idle = most_similar_group(prompt.attention_similarity)
        num_busy = num_layers - len(idle)
        starved = max(int(mean * self.share), min(mean, _FLOOR))
        fed = min((mean * num_layers - starved * len(idle)) // num_busy, length)
        counts = torch.full(priorities.shape[:2], fed, device=priorities.device)
        if idle:  # They get back what the others have no use for.
            counts[idle] = (mean * num_layers - fed * num_busy) // len(idle)
        return counts
