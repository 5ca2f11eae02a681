"""SnapKV (arXiv 2404.14469): keep what the prompt's last tokens attend to.

Scores are pooled along the prompt, so that a fact survives with its neighbours. The paper averages over
5 tokens; the maximum over 15 keeps more facts in small models. The result fits one question only, which
must lie inside the window.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.base import Layer, Prompt, Scorer
from rehit.kv.compression.names import NUM_SINKS


@dataclass(frozen=True)
class SnapKV(Scorer):
    window: int = 32
    pooling: int = 15

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        (weights,) = layer.attention(self.window)
        scores = weights.float().mean(1)
        # Sinks and the window are kept anyway, and their large weights must not spread to their neighbours.
        scores[:, :NUM_SINKS] = 0
        scores[:, -self.window :] = 0
        return torch.nn.functional.max_pool1d(scores, self.pooling, stride=1, padding=self.pooling // 2)

    def num_recent(self, count: Tensor) -> Tensor:
        return count.clamp(max=self.window)
