"""StreamingLLM (arXiv 2309.17453): keep the first four tokens and the latest ones.

Unlike the paper, tokens keep their true positions, so a sequence cannot outgrow the model's context.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.base import Layer, Prompt, Scorer


@dataclass(frozen=True)
class Streaming(Scorer):
    rolls = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        return torch.zeros(layer.keys.shape[:2], device=layer.keys.device)

    def num_recent(self, count: Tensor) -> Tensor:
        return count
