"""SqueezeAttention (arXiv 2404.04793): give less budget to layers where attention changes little.

Layers are split into three groups by the cosine between the hidden state before and after attention. The
most similar group keeps `share` of the mean budget, and the others divide what that frees. A few outlying
layers can put all the rest in that group, so unlike the paper, a group of more than half is split again.
"""

from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import torch
from torch import Tensor

from rehit.kv.compression.base import Budget, Prompt
from rehit.kv.compression.names import NUM_SINKS

_FLOOR = NUM_SINKS + 32


def most_similar_group(similarity: list[float]) -> list[int]:
    """The layers in the top cluster, at most half of all."""
    group = sorted(range(len(similarity)), key=similarity.__getitem__)
    while len(group) > len(similarity) / 2:
        if len(group) < 3:
            return []
        group = group[_last_cut([similarity[layer] for layer in group]) :]
    return group


def _last_cut(values: list[float]) -> int:
    """Where the top cluster of sorted values begins, by an exact, and so repeatable, k-means with k = 3."""

    def fit(cuts: tuple[int, int]) -> float:
        clusters = values[: cuts[0]], values[cuts[0] : cuts[1]], values[cuts[1] :]
        return sum(len(cluster) * fmean(cluster) ** 2 for cluster in clusters)

    return max(combinations(range(1, len(values)), 2), key=fit)[1]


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
        if idle:  # These layers also get any budget that the others cannot use.
            counts[idle] = (mean * num_layers - fed * num_busy) // len(idle)
        return counts
