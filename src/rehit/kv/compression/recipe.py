"""From the names that a user gives to the methods that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from rehit.core.errors import ConfigError
from rehit.kv.methods.anchor import Anchor
from rehit.kv.methods.base import Budget, Merger, Prompt, Scorer
from rehit.kv.methods.h2o import H2O
from rehit.kv.methods.kvzip import KVzip
from rehit.kv.methods.merge import Merge
from rehit.kv.methods.snapkv import SnapKV
from rehit.kv.methods.squeeze import Squeeze
from rehit.kv.methods.stopwords import StopWords
from rehit.kv.methods.streaming import Streaming
from rehit.kv.methods.xkv import XKV

DEFAULT_KEEP = 0.3
SCORERS: dict[str, Scorer] = {
    "streaming": Streaming(),
    "h2o": H2O(),
    "snapkv": SnapKV(),
    "kvzip": KVzip(),
    "stopwords": StopWords(),
    "anchor": Anchor(),
}
BUDGETS: dict[str, Budget] = {"xkv": XKV(), "squeeze": Squeeze()}
MERGERS: dict[str, Merger] = {"merge": Merge()}
QUANTISERS = ("int8", "int4", "aqua")
METHODS = (*SCORERS, *BUDGETS, *MERGERS, *QUANTISERS)


@dataclass(frozen=True)
class Selection:
    """Which tokens to keep."""

    scorer: Scorer
    budget: Budget
    merger: Merger | None
    keep: float

    def choose(self, prompt: Prompt, scores: Tensor, share: float) -> Tensor:
        """The mask of the tokens to keep, `share` of all, given `scores` [L, G, T]."""
        mean = tokens_within(share, scores.shape[-1])
        priorities = self.scorer.prioritise(scores, torch.tensor(mean, device=scores.device))
        return self.scorer.choose(scores, self.budget.counts(prompt, priorities, mean))


@dataclass(frozen=True)
class Recipe:
    names: tuple[str, ...]
    selection: Selection | None
    quantiser: str | None


def tokens_within(share: float, num_tokens: int) -> int:
    """Rounded down, though 0.29 × 100 is 29; at least one."""
    return max(int(share * num_tokens + 1e-9), 1)


def parse_recipe(method: str | Sequence[str], keep: float | None) -> Recipe:
    """`method` is a name, names joined by "+", or a list of names."""
    names = method.split("+") if isinstance(method, str) else method
    if not isinstance(names, list | tuple) or not names:
        names = [names]  # type: ignore[list-item]
    for name in names:
        if name not in METHODS:
            raise ConfigError(f"Unknown compression method {name!r}. The methods are: {', '.join(METHODS)}")
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < keep <= 1):
        raise ConfigError(f"keep is the share of the cache to keep, in (0, 1], such as 0.3; not {keep!r}")
    scorer, budget, merger, quantiser = (
        _one_of(names, kind) for kind in (SCORERS, BUDGETS, MERGERS, QUANTISERS)
    )
    if not (scorer or budget or merger):
        if keep is not None and keep < 1:
            raise ConfigError(
                f"{quantiser} keeps every token, so it takes no keep. To drop tokens too, combine it with "
                f"one of: {', '.join(METHODS[: -len(QUANTISERS)])}"
            )
        return Recipe(tuple(names), None, quantiser)
    if budget and quantiser == "aqua":
        raise ConfigError(f"aqua needs the same tokens in every layer: combine {budget} with int8 or int4")
    ranking = SCORERS[scorer or "snapkv"]
    selection = Selection(
        ranking,
        BUDGETS[budget] if budget else ranking.budget,
        MERGERS[merger] if merger else None,
        DEFAULT_KEEP if keep is None else float(keep),
    )
    return Recipe(tuple(names), selection, quantiser)


def _one_of(names: Sequence[str], kind: Any) -> str | None:
    chosen = [name for name in names if name in kind]
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} cannot be combined: choose one of {', '.join(kind)}")
    return chosen[0] if chosen else None
