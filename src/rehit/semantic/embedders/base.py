"""What the semantic cache asks of an embedder, and the adapter for plain functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rehit.core.errors import RehitError
from rehit.semantic.records import Space, name_of
from rehit.semantic.vectors import Vectors, packed, unpacked

# For an embedder that does not say how much it reads: no common model reads fewer than 128 tokens.
CAUTIOUS_MAX_BYTES = 400

_PROBE_BYTES = 24
_UNRELATED = (
    "How do I repot an orchid?",
    "Who won the cup final?",
    "Why is my invoice overdue?",
    "What is a prime number?",
    "Book a table for dinner.",
    "Can you explain how glaciers form?",
)


class EmbedderError(RehitError):
    """An embedder could not be loaded, or gave something other than one vector for each text."""


class Embedder(ABC):
    """Turns texts into unit vectors, so that the cosine of two vectors measures likeness in meaning."""

    identity: str

    @abstractmethod
    def embed(self, texts: Sequence[str]) -> Vectors:
        """One unit vector for each text, shaped (texts, dimensions). May be called from several threads."""

    @abstractmethod
    def reads_whole(self, text: str) -> bool:
        """False if some of the text would have no effect on its vector."""

    def knows_script(self, text: str) -> bool:
        """False if the model's vocabulary lacks many of the text's characters."""
        return True

    @cached_property
    def space(self) -> Space:
        total = self._probes.sum(axis=0)
        sketch = np.random.default_rng(0).standard_normal((_PROBE_BYTES, len(total))) @ total
        return Space(name_of(self.identity, str(len(total))), packed(sketch))

    def made(self, space: Space) -> bool:
        """Whether this embedder made the vectors of `space`. A remote model's vectors vary slightly."""
        if space == self.space:
            return True
        if space.name != self.space.name or len(space.probe) != _PROBE_BYTES:
            return False
        ours, theirs = unpacked([self.space.probe, space.probe])
        return bool(ours @ theirs > 0.995)

    @cached_property
    def _probes(self) -> Vectors:
        return self.embed(_UNRELATED)

    @cached_property
    def baseline(self) -> float:
        """The cosine of unrelated texts, which is near 0 for some models and over 0.7 for others."""
        mean = float((self._probes @ self._probes.T)[np.triu_indices(len(_UNRELATED), 1)].mean())
        return 0.0 if mean < 0.15 else min(mean, 0.95)

    def scaled(self, cosine: float) -> float:
        """Converts a cosine from a scale where unrelated texts score 0 to this model's scale."""
        return self.baseline + cosine * (1 - self.baseline)


class FunctionEmbedder(Embedder):
    """Adapts a function that embeds a list of texts. It may have `reads_whole`, `max_bytes` or `identity`."""

    def __init__(self, function: Callable[[list[str]], Any], name: str) -> None:
        self._function = function
        self.identity = f"{name} {getattr(function, 'identity', '')}"

    def embed(self, texts: Sequence[str]) -> Vectors:
        return unit_vectors(self._function(list(texts)), len(texts))

    def reads_whole(self, text: str) -> bool:
        if hasattr(self._function, "reads_whole"):
            return bool(self._function.reads_whole(text))
        return len(text.encode()) <= getattr(self._function, "max_bytes", CAUTIOUS_MAX_BYTES)


def unit_vectors(rows: Any, count: int) -> Vectors:
    vectors = np.asarray(rows, dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != count or not vectors.size:
        raise EmbedderError(f"The embedder gave an array of shape {vectors.shape} for {count} texts")
    lengths = np.sqrt((vectors * vectors).sum(axis=1, keepdims=True))
    if not 0 < lengths.min() <= lengths.max() < np.inf:
        raise EmbedderError("The embedder gave a vector that is zero or not finite")
    return vectors / lengths  # type: ignore[no-any-return]
