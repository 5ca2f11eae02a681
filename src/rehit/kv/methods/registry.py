"""Maps method names to their implementations."""

from __future__ import annotations

from rehit.core.errors import ConfigError
from rehit.kv.compression.base import Budget, Merger, Scorer, Selection
from rehit.kv.compression.names import Names, parse_keep
from rehit.kv.methods.anchor import Anchor
from rehit.kv.methods.h2o import H2O
from rehit.kv.methods.kvzip import KVzip
from rehit.kv.methods.merge import Merge
from rehit.kv.methods.snapkv import SnapKV
from rehit.kv.methods.squeeze import Squeeze
from rehit.kv.methods.stopwords import StopWords
from rehit.kv.methods.streaming import Streaming
from rehit.kv.methods.xkv import XKV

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


def make_selection(names: Names, keep: float | None) -> Selection | None:
    """The token selection that the names describe, or None if they name only a quantiser."""
    share = parse_keep(keep)
    if names.scorer is None:
        if keep is not None and share < 1:
            raise ConfigError(
                f"{names.quantiser} keeps every token, so it takes no keep. To drop tokens too, combine it "
                f"with one of: {', '.join([*SCORERS, *BUDGETS, *MERGERS])}"
            )
        return None
    scorer = SCORERS[names.scorer]
    budget = BUDGETS[names.budget] if names.budget else scorer.budget
    return Selection(scorer, budget, MERGERS[names.merger] if names.merger else None, share)
