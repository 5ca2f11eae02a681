"""Stop-word pruning: drop English function words, oldest first, and nothing else.

It needs no attention weights and no question. It stops short of the budget when the stop words run out.
Negations, punctuation, parts of longer words and lines that look like code are left alone.
"""

import re
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rehit.kv.compression.base import Budget, Layer, Prompt, Scorer

_STOP_WORD = re.compile(
    r"(?<![\w'’./-])(?:an?|the|this|that|these|those|of|to|in|on|at|by|for|with|from|into|as|and|so|then"
    r"|is|are|was|were|be|been|being|am|has|have|had|do|does|did|it|its|there|which|also|very|just|such)"
    r"(?![\w'’/-]|\.\w)"
)
_CODE = re.compile(
    r"^```[\s\S]*?(?:^```|\Z)"  # a fenced block
    r"|^(?:\t| {4}|(?:from \S+ )?import |(?:if|elif|for|while|with|assert|return|raise) .*:$).*"
    r"|^.*(?:[={}]|\w[(\[]).*",  # an assignment, a call or a subscript
    re.MULTILINE,
)


def find_stop_words(pieces: list[str]) -> list[bool]:
    """For the text of each token, whether it is a whole stop word in prose."""
    prose = _CODE.sub(lambda code: "\0" * len(code[0]), "".join(pieces))
    spans = {word.span() for word in _STOP_WORD.finditer(prose)}
    ends = accumulate(map(len, pieces))
    return [(end - len(piece.lstrip(" ")), end) in spans for piece, end in zip(pieces, ends, strict=True)]


class _SpareOtherWords(Budget):
    layerwise = True

    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        return (priorities >= 1).sum(-1).clamp(min=mean)


@dataclass(frozen=True)
class StopWords(Scorer):
    window: int = 32

    budget = _SpareOtherWords()
    needs_text = True

    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        is_stop = prompt.once(self, lambda: torch.tensor(find_stop_words(prompt.spell(prompt.token_ids))))
        scores = ~is_stop + torch.linspace(0, 0.5, len(is_stop))
        return scores.to(layer.keys.device).expand(layer.keys.shape[:2])

    def num_recent(self, count: Tensor) -> Tensor:
        return count.clamp(max=self.window)
