"""The anchor-style rule for code: AnchorCoder's shape (arXiv 2411.06680) with no training.

Keep the latest tokens and the line ends, fill the rest by attention, and leave whole the layers that look
far back most sharply. An untrained line end does not sum up its line, so the paper's figures do not apply;
`anchorcoder` is the trained method.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.base import Budget, Layer, Prompt, Scorer
from rehit.kv.methods.snapkv import SnapKV

_LINE_END = 1.0  # Above any attention score.
_WHOLE_SHARE = 0.5


class _SomeLayersWhole(Budget):
    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        num_layers, _, length = priorities.shape
        num_whole = int(_WHOLE_SHARE * mean * num_layers / length)
        rest = (mean * num_layers - num_whole * length) // (num_layers - num_whole)
        far_attention = priorities.masked_fill(priorities >= _LINE_END, 0).square().sum((1, 2))
        counts = torch.full(priorities.shape[:2], rest, device=priorities.device)
        half = num_layers // 2  # The layers that copy from afar are among the deeper ones.
        counts[half + far_attention[half:].topk(num_whole).indices] = length
        return counts


@dataclass(frozen=True)
class Anchor(Scorer):
    budget = _SomeLayersWhole()
    needs_text = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        ends = prompt.once(
            self, lambda: torch.tensor(["\n" in text for text in prompt.spell(prompt.token_ids)])
        )
        return SnapKV().score(prompt, layer) + _LINE_END * ends.to(layer.keys.device)

    def num_recent(self, count: Tensor) -> Tensor:
        return count // 2
