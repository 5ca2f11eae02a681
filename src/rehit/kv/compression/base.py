"""The interfaces of the four kinds of compression method, and the prompt data that they receive.

A scorer ranks tokens, a budget says how many each head keeps, a merger folds dropped tokens in, and a
quantiser shrinks what is left. The first three see one sequence at a time, with no padding.

Shapes: L layers, B sequences, H query heads, G KV heads, T tokens, h the head size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from rehit.kv.compression.names import NUM_SINKS, QUERY_BLOCK, tokens_within

if TYPE_CHECKING:
    from rehit.kv.compression.decoder import Decoder

PINNED = 1e9  # A priority above every score.
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Layer:
    """One layer's view of a prompt. Queries and keys are already rotated."""

    index: int
    queries: Tensor  # [H, at most T, h], those of the last tokens
    keys: Tensor  # [G, T, h]
    values: Tensor  # [G, T, h]
    scaling: float

    def attention(self, num_queries: int) -> Iterator[Tensor]:
        """The causal weights of the last queries, in blocks of [G, queries of the group, keys so far]."""
        num_heads, length, head_size = self.keys.shape
        queries = self.queries[:, -num_queries:]
        stop = length - queries.shape[1]
        for block in queries.split(QUERY_BLOCK, dim=1):
            size = block.shape[1]
            stop += size
            logits = (block * self.scaling).reshape(num_heads, -1, head_size) @ self.keys[:, :stop].mT
            future = torch.ones(size, size, dtype=torch.bool, device=logits.device).triu(1)
            logits.view(num_heads, -1, size, stop)[..., -size:].masked_fill_(future, -torch.inf)
            yield logits.softmax(-1)


@dataclass
class Prompt:
    """One sequence's prompt. `decoder` is None in the engine, where no method may run the model."""

    token_ids: list[int]
    spell: Callable[[Sequence[int]], list[str]]  # the text of each token
    decoder: Decoder | None = None
    next_position: int = 0
    layers: list[Layer] = field(default_factory=list)  # filled only for a scorer that runs the model again
    attention_similarity: list[float] = field(default_factory=list)  # only for a budget that asks
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """Compute a value once per prompt, and share it among layers and budgets."""
        if key not in self._results:
            self._results[key] = compute()
        result: _Result = self._results[key]
        return result


class Budget(ABC):
    """Divides the tokens to keep among layers and heads."""

    layerwise: ClassVar[bool] = False  # can decide one layer without seeing the others
    ragged: ClassVar[bool] = False  # heads of one layer may get different counts
    needs_similarity: ClassVar[bool] = False

    @abstractmethod
    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        """Tokens to keep [L, G], `mean` on average, given `priorities` [L, G, T]."""


class Uniform(Budget):
    layerwise = True

    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        return torch.full(priorities.shape[:2], mean, device=priorities.device)


class Scorer(ABC):
    """Ranks a prompt's tokens. Subclasses are frozen dataclasses, whose fields are the parameters."""

    budget: ClassVar[Budget] = Uniform()
    needs_text: ClassVar[bool] = False
    rereads: ClassVar[bool] = False  # runs the model again, so no layer is compressed before then
    rolls: ClassVar[bool] = False  # goes on evicting while tokens are generated
    tallies: ClassVar[bool] = False  # later attention changes the scores, through `tally_weights`

    @abstractmethod
    def score(self, prompt: Prompt, layer: Layer) -> Tensor:
        """How much each head needs each token: float32 [G, T], from 0 up."""

    @abstractmethod
    def num_recent(self, count: Tensor) -> Tensor:
        """How many of a head's `count` slots go to the latest tokens, whatever their scores."""

    def tally_weights(self, num_queries: Tensor) -> tuple[Tensor, Tensor]:
        """After `num_queries` [B, 1, 1] new tokens, the weights of an old score and of their attention."""
        raise NotImplementedError

    def prioritise(self, scores: Tensor, counts: Tensor, valid: Tensor | None = None) -> Tensor:
        """Priorities [..., T]: sinks first, then recent tokens, then by score, and empty slots last."""
        held = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
        ordinal = held.cumsum(-1)
        total = ordinal[..., -1:]
        recent = total - ordinal < self.num_recent(counts)[..., None]
        priorities = torch.where(recent, PINNED * (1 + ordinal / total), scores)
        priorities = torch.where(ordinal <= NUM_SINKS, PINNED * (3 + NUM_SINKS - ordinal), priorities)
        return priorities.masked_fill(~held, -1)

    def choose(self, scores: Tensor, counts: Tensor, valid: Tensor | None = None) -> Tensor:
        """The mask [..., T] of each head's best `counts` [...] tokens."""
        order = self.prioritise(scores, counts, valid).argsort(dim=-1, descending=True, stable=True)
        wins = torch.arange(scores.shape[-1], device=scores.device) < counts[..., None]
        kept = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, wins.expand_as(order))
        return kept if valid is None else kept & valid


class Merger(ABC):
    """Folds the values of dropped tokens into the tokens that are kept."""

    @abstractmethod
    def merge(self, layer: Layer, kept: Tensor) -> Tensor:
        """New values [G, T, h], of which only those under the mask `kept` [G, T] are used."""


@dataclass(frozen=True)
class Selection:
    """A scorer, a budget and an optional merger, which together choose the tokens to keep."""

    scorer: Scorer
    budget: Budget
    merger: Merger | None
    keep: float

    def choose(self, prompt: Prompt, scores: Tensor, share: float) -> Tensor:
        """The mask of the tokens to keep, `share` of all, given `scores` [L, G, T]."""
        mean = tokens_within(share, scores.shape[-1])
        priorities = self.scorer.prioritise(scores, torch.tensor(mean, device=scores.device))
        return self.scorer.choose(scores, self.budget.counts(prompt, priorities, mean))


class Codes(NamedTuple):
    entries: Tensor  # uint8 [T, B, G, bytes]
    groups: Tensor | None = None  # [T / group_size, B, G, any]: what a run of entries shares


class Quantiser(ABC):
    """Stores entries in fewer bits.

    An entry is a key followed by its value. Layers are encoded in order and decoded in order.
    """

    group_size: ClassVar[int] = 1
    chains_layers: ClassVar[bool] = False  # all layers and heads must hold the same tokens

    @property
    def nbytes(self) -> int:
        """Memory that the quantiser itself holds."""
        return 0

    @abstractmethod
    def encode(self, layer: int, entries: Tensor, valid: Tensor, positions: Tensor | None) -> Codes:
        """`entries` is float32 [T, B, G, 2h]. Only layer 0 of a chain is given `positions` [T, B, G]."""

    @abstractmethod
    def decode(self, layer: int, codes: Codes, positions: Tensor | None) -> Tensor:
        """The entries again, as nearly as the codes allow."""
