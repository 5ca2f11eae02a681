"""The methods' names, and which may be combined. This module imports nothing heavy."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

from rehit.core.errors import ConfigError

SCORERS = ("streaming", "h2o", "snapkv", "kvzip", "stopwords", "anchor")
BUDGETS = ("xkv", "squeeze")
MERGERS = ("merge",)
QUANTISERS = ("int8", "int4", "aqua")
METHODS = (*SCORERS, *BUDGETS, *MERGERS, *QUANTISERS)
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gpt2")
FULL = "full"  # what tables call the uncompressed cache

DEFAULT_KEEP = 0.3
NUM_SINKS = 4  # The first tokens are attention sinks, and quality collapses without them.
QUERY_BLOCK = 128  # Attention weights are made this many queries at a time, to bound memory.
EXACT_TAIL = 16  # The latest tokens are never quantised.


class Names(NamedTuple):
    scorer: str | None = None  # None if every token is kept
    budget: str | None = None
    merger: str | None = None
    quantiser: str | None = None


def parse_names(method: str | Sequence[str]) -> Names:
    """`method` is a name, names joined by "+", or a list of names."""
    names: Any = method.split("+") if isinstance(method, str) else method
    if not isinstance(names, list | tuple) or not names:
        names = [names]
    for name in names:
        if name not in METHODS:
            raise ConfigError(f"Unknown compression method {name!r}. The methods are: {', '.join(METHODS)}")
    scorer, budget, merger, quantiser = (
        _one_of(names, kind) for kind in (SCORERS, BUDGETS, MERGERS, QUANTISERS)
    )
    if budget and quantiser == "aqua":
        raise ConfigError(f"aqua needs the same tokens in every layer: combine {budget} with int8 or int4")
    return Names(scorer or ("snapkv" if budget or merger else None), budget, merger, quantiser)


def parse_keep(keep: Any) -> float:
    if keep is None:
        return DEFAULT_KEEP
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < float(keep) <= 1:
        raise ConfigError(f"keep is the share of the cache to keep, in (0, 1], such as 0.3; not {keep!r}")
    return float(keep)


def tokens_within(share: float, num_tokens: int) -> int:
    """`share` of the tokens, rounded down but at least one. The epsilon absorbs float error."""
    return max(int(share * num_tokens + 1e-9), 1)


def _one_of(names: Sequence[str], kind: Sequence[str]) -> str | None:
    chosen = [name for name in names if name in kind]
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} cannot be combined: choose one of {', '.join(kind)}")
    return chosen[0] if chosen else None
