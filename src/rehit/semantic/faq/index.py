"""Finds the pinned row that a question paraphrases, unless feedback has ruled that row out."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from rehit.core.entry import Entry
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.faq.rows import (
    FAQ_PREFIX,
    FAQ_ROWS,
    MISMATCH_PREFIX,
    MISMATCHES,
    Audience,
    Mismatch,
    faq_row,
)
from rehit.semantic.guards.vetoes import veto
from rehit.semantic.index import Index
from rehit.semantic.records import name_of, value_of
from rehit.semantic.vectors import Vectors, unpacked
from rehit.stores.changes.follower import Follower, Later
from rehit.stores.tiered.store import TieredStore

_TRIED = 6
_MARGIN = 0.04  # the best row must lead any row with another answer by this much, or it is ambiguous
_ROUNDING = 0.005  # a row's vector is stored in bytes, and a tie goes to the mismatch


class Row(NamedTuple):
    key: str
    audience: Audience
    question: str
    answer: str  # a digest


class FaqIndex:
    """Holds the vectors of the pinned rows' questions, with one index for each audience."""

    def __init__(self, store: TieredStore, embedder: Embedder, soon: Later | None) -> None:
        self._embedder = embedder
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._indexes: dict[Audience, Index[Row]] = {}
        self.follower = Follower(store, self, FAQ_ROWS, FAQ_PREFIX, soon)

    def serves(self, audiences: list[Audience]) -> bool:
        return any(audience in self._indexes for audience in audiences)

    def find(
        self,
        audiences: list[Audience],
        question: str,
        vector: Vectors,
        min_cosine: float,
        rejected: list[str] | None,
    ) -> tuple[Row, float] | None:
        """`rejected` is None unless a judge will check the row. Without one, two close rows are a miss."""
        near: dict[str, tuple[Row, float]] = {}
        with self._lock:
            for index in filter(None, map(self._indexes.get, audiences)):
                rows, cosines, _ = index.nearest(vector, _TRIED)
                for row, cosine in zip(rows, cosines.tolist(), strict=True):
                    # Where two audiences pin the same question, the narrower audience's row wins.
                    near.setdefault(row.question, (row, cosine))
        margin = _MARGIN * (1 - self._embedder.baseline)
        best, vetoed = None, set()
        for row, cosine in sorted(near.values(), key=lambda pair: -pair[1]):
            if cosine < (best[1] - margin if best else min_cosine):
                break
            if best and row.answer == best[0].answer:
                continue
            if row.answer in vetoed or row.key in (rejected or ()) or veto(question, row.question):
                vetoed.add(row.answer)
            elif best:
                return None if rejected is None else best
            else:
                best = row, cosine
        return best

    def reset(self, entries: Iterable[Entry]) -> None:
        kept = {entry.key: entry for entry in entries}
        self.take(list(kept.values()))
        self.drop(list(self._rows.keys() - kept.keys()))

    def take(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.drop([entry.key])
            stored = faq_row(entry)
            if stored is None:
                continue
            if stored.space and self._embedder.made(stored.space):
                (vector,) = unpacked([stored.vector])
            elif self._embedder.reads_whole(stored.question):
                (vector,) = self._embedder.embed([stored.question])
            else:
                continue
            audience = (entry.tenant, entry.model, stored.system)
            row = Row(entry.key, audience, stored.question, name_of(entry.value))
            with self._lock:
                self._rows[row.key] = row
                if row.audience not in self._indexes:
                    self._indexes[row.audience] = Index(len(vector))
                self._indexes[row.audience].add(row, vector)

    def drop(self, keys: list[str], is_purge: bool = False) -> None:
        with self._lock:
            for row in filter(None, [self._rows.pop(key, None) for key in keys]):
                self._indexes[row.audience].remove(row)
                if not self._indexes[row.audience]:
                    del self._indexes[row.audience]


class MismatchIndex:
    """Holds the vectors of the questions that were wrongly given a pinned answer."""

    def __init__(self, store: TieredStore, embedder: Embedder, soon: Later | None) -> None:
        self._embedder = embedder
        self._mismatches: dict[str, tuple[str, Mismatch, Vectors]] = {}  # by key, each with its tenant
        self.follower = Follower(store, self, MISMATCHES, MISMATCH_PREFIX, soon)

    def rules_out(self, tenant: str, row: Row, vector: Vectors, similarity: float) -> bool:
        """Whether a reported mismatch, other than the row's own question, is as near as the row is."""
        return any(
            mismatch.question != row.question and float(mismatched @ vector) >= similarity - _ROUNDING
            for owner, mismatch, mismatched in list(self._mismatches.values())
            if owner == tenant and mismatch.answer == row.answer
        )

    def reset(self, entries: Iterable[Entry]) -> None:
        kept = {entry.key: entry for entry in entries}
        self.take(list(kept.values()))
        self.drop(list(self._mismatches.keys() - kept.keys()))

    def take(self, entries: list[Entry]) -> None:
        for entry in entries:
            if mismatch := value_of(entry, Mismatch):
                (vector,) = self._embedder.embed([mismatch.question])
                self._mismatches[entry.key] = entry.tenant, mismatch, vector

    def drop(self, keys: list[str], is_purge: bool = False) -> None:
        for key in keys:
            self._mismatches.pop(key, None)
