"""Keeps a pinned answer from questions that resemble one for which feedback called that answer wrong."""

import threading
from collections.abc import Iterable

from rehit.core.entry import Entry
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.faq.index import Row
from rehit.semantic.faq.mismatches import MISMATCH_PREFIX, MISMATCHES, Mismatch
from rehit.semantic.records import value_of
from rehit.semantic.vectors import Vectors
from rehit.stores.changes.follower import Follower, Later
from rehit.stores.tiered.store import TieredStore

_ROUNDING = 0.005  # a row's vector is stored in bytes, and a tie goes to the mismatch


class MismatchIndex:
    """Holds the vectors of the questions that were wrongly given a pinned answer, by tenant and answer."""

    def __init__(self, store: TieredStore, embedder: Embedder, soon: Later | None) -> None:
        self._embedder = embedder
        self._lock = threading.Lock()
        self._places: dict[str, tuple[str, str]] = {}  # entry key -> (tenant, answer digest)
        # Indexed by place, then key.
        self._questions: dict[tuple[str, str], dict[str, tuple[str, Vectors]]] = {}
        self.follower = Follower(store, self, MISMATCHES, MISMATCH_PREFIX, soon)

    def rules_out(self, tenant: str, row: Row, vector: Vectors, similarity: float) -> bool:
        """Whether a reported mismatch, other than the row's own question, is as near as the row is."""
        with self._lock:
            return any(
                question != row.question and float(mismatched @ vector) >= similarity - _ROUNDING
                for question, mismatched in self._questions.get((tenant, row.answer), {}).values()
            )

    def reset(self, entries: Iterable[Entry]) -> None:
        kept = {entry.key: entry for entry in entries}
        self.take(list(kept.values()))
        self.drop(list(self._places.keys() - kept.keys()))

    def take(self, entries: list[Entry]) -> None:
        for entry in entries:
            if mismatch := value_of(entry, Mismatch):
                (vector,) = self._embedder.embed([mismatch.question])
                with self._lock:
                    place = self._places[entry.key] = (entry.tenant, mismatch.answer)
                    self._questions.setdefault(place, {})[entry.key] = (mismatch.question, vector)

    def drop(self, keys: list[str], is_purge: bool = False) -> None:
        with self._lock:
            for key in keys:
                if place := self._places.pop(key, None):
                    del self._questions[place][key]
                    if not self._questions[place]:
                        del self._questions[place]
