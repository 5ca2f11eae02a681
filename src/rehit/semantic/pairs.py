"""Pairs of questions that are labelled as paraphrases or not."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehit.core.errors import InputError
from rehit.files.reading import TableOptions, parse_rows
from rehit.files.rows import OnBad, Row, stop
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.vectors import Vectors

COLUMNS = {
    "a": ("question1", "question a", "q1", "text1", "text a", "sentence1", "first"),
    "b": ("question2", "question b", "q2", "text2", "text b", "sentence2", "second"),
    "same": (
        "label",
        "is_duplicate",
        "duplicate",
        "paraphrase",
        "is_paraphrase",
        "match",
        "similar",
        "is_similar",
    ),
}


class Pair(NamedTuple):
    a: str
    b: str
    same: bool


class EmbeddedPairs(NamedTuple):
    a: Vectors  # (pairs, dimensions)
    b: Vectors
    same: NDArray[np.bool_]

    def cosines(self, project: Callable[[Vectors], Vectors] = lambda vectors: vectors) -> NDArray[Any]:
        return np.einsum("ij,ij->i", project(self.a), project(self.b))  # type: ignore[no-any-return]

    def select(self, rows: Any) -> "EmbeddedPairs":
        return EmbeddedPairs(self.a[rows], self.b[rows], self.same[rows])


def pair_in(row: Row) -> Pair:
    return Pair(row.text("a"), row.text("b"), row.flag("same"))


def read_pairs(
    path: str | Path, encoding: str | None = None, chosen: Mapping[str, str] = {}, on_bad: OnBad = stop
) -> list[Pair]:
    """Read labelled pairs. `chosen` gives the headings of `a`, `b` or `same`, where they are unusual."""
    pairs = list(parse_rows(path, pair_in, TableOptions(encoding, chosen, on_bad), COLUMNS))
    if len({pair.same for pair in pairs}) < 2:
        raise InputError(
            f"{path} needs both pairs that are the same and pairs that are not; it has {len(pairs)} rows"
        )
    return pairs


def embed_pairs(
    pairs: Sequence[Pair], embedder: Embedder, advance: Callable[[], None] = lambda: None
) -> EmbeddedPairs:
    known: dict[str, Vectors] = {}
    for pair in pairs:
        new = [text for text in {pair.a, pair.b} if text not in known]
        known.update(zip(new, embedder.embed(new) if new else (), strict=True))
        advance()
    a, b = (np.array([known[pair[side]] for pair in pairs]) for side in (0, 1))  # type: ignore[index]
    return EmbeddedPairs(a, b, np.array([pair.same for pair in pairs]))
