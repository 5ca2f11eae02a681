"""MeanCache's context chains: a follow-up may match a stored one whose history is worded differently.

The two histories must be equally long, each earlier question a paraphrase, and each earlier answer nearly
identical. (MeanCache compares only the questions, but "double it" depends on what was answered.)
"""

from rehit.semantic.embedders.base import Embedder
from rehit.semantic.guards.vetoes import veto
from rehit.semantic.index import Index
from rehit.semantic.records import History, Record
from rehit.semantic.vectors import Vectors, unpacked

_TRIED = 4
_SHORT_CHARACTERS = 200
_NEAR_COPY_COSINE = 0.85


class HistoryIndex:
    """Finds the stored follow-ups whose conversation history resembles a given history."""

    def __init__(self) -> None:
        self._indexes: dict[str, Index[Record]] = {}

    def add(self, record: Record) -> None:
        if record.history and record.history.vector:
            (vector,) = unpacked([record.history.vector])
            self._indexes.setdefault(record.history.settings, Index(len(vector))).add(record, vector)

    def remove(self, record: Record) -> None:
        if record.history and record.history.vector:
            self._indexes[record.history.settings].remove(record)
            if not self._indexes[record.history.settings]:
                del self._indexes[record.history.settings]

    def near(self, settings: str, vector: Vectors, min_cosine: float) -> list[Record]:
        if settings not in self._indexes:
            return []
        records, cosines, _ = self._indexes[settings].nearest(vector, 4 * _TRIED)
        close = [record for record, cosine in zip(records, cosines, strict=True) if cosine >= min_cosine]
        return list({record.context: record for record in close}.values())[:_TRIED]


def is_same_chain(
    ours: History,
    theirs: History,
    embedder: Embedder,
    min_cosine: float,
    local_embedder: Embedder,
) -> bool:
    reworded = [pair for pair in zip(ours.asked, theirs.asked, strict=True) if pair[0] != pair[1]]
    if any(veto(*pair) for pair in reworded):
        return False
    # With one earlier question, the history's vector is that question's, and was already compared.
    if len(ours.asked) > 1 and any(float(a @ b) < min_cosine for a, b in map(embedder.embed, reworded)):
        return False
    return all(
        _is_near_copy(local_embedder, *pair) for pair in zip(ours.replied, theirs.replied, strict=True)
    )


def _is_near_copy(embedder: Embedder, one: str, other: str) -> bool:
    """A long reply must be equal, since a follow-up such as "translate it" depends on its very text."""
    if one.split() == other.split():
        return True
    if max(len(one), len(other)) > _SHORT_CHARACTERS or veto(one, other):
        return False
    ours, theirs = embedder.embed([one, other])
    return float(ours @ theirs) >= embedder.scaled(_NEAR_COPY_COSINE)
