"""All that one tenant's records teach: groups, a metric for questions, and the risk of a hit."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from rehit.semantic.evidence import NEIGHBOURS, Evidence, Neighbours, passing_member, weigh
from rehit.semantic.groups import Group, Pool
from rehit.semantic.histories import Histories
from rehit.semantic.judge import facts_conflict
from rehit.semantic.records import Record
from rehit.semantic.risk import Label, RiskModel
from rehit.semantic.vectors import Vectors, Whitening, group_means, unpacked
from rehit.semantic.wording import ESTABLISHED, Wording

STUDIED = 3000  # the latest records, from which the wording, the metric and the risk model are learned
RELATED_COSINE = 0.5  # below it, a stored question is no candidate at all

_FIRST_METRIC = 100
_METRIC_GROWTH = 0.2


class Candidate(NamedTuple):
    evidence: Evidence
    row: int | None  # of the neighbour whose answer would be served; None if the guards object

    @property
    def is_servable(self) -> bool:
        """An answer that only one question got may belong to that question alone."""
        return self.row is not None and len(self.evidence.groups[0]) > 1


class Learner:
    """Not safe across threads: its owner holds a lock."""

    def __init__(self, scaled: Callable[[float], float], wording: Wording | None = None) -> None:
        self.wording = wording
        self.risk = RiskModel()
        self.records: dict[str, Record] = {}  # by key, oldest first
        self.related = scaled(RELATED_COSINE)
        self.histories = Histories()
        self._pools: dict[str, Pool] = {}
        self._metric: Whitening | None = None
        self._until_metric = _FIRST_METRIC

    def neighbours(self, context: str, vector: Vectors) -> Neighbours | None:
        pool = self._pools.get(context)
        if pool is None:
            return None
        records, cosines, vectors = pool.index.nearest(vector, NEIGHBOURS)
        return Neighbours(records, [pool.group_of[record] for record in records], cosines.tolist(), vectors)

    def candidate(
        self, question: str, vector: Vectors, near: Neighbours, earlier: str, now: float
    ) -> Candidate | None:
        if near.cosines[0] < self.related:
            return None
        if self._until_metric <= 0:
            self._fit_metric()
        evidence = weigh(question, vector, near, self._metric)
        is_disputed = near.records[0].role == "complaint"
        row = None if is_disputed else passing_member(question, near, evidence.groups[0], earlier, now)
        return Candidate(evidence, row) if evidence.cosine >= self.related else None

    def knows(self, context: str) -> bool:
        return context in self._pools

    def group_of(self, record: Record) -> Group | None:
        pool = self._pools.get(record.context)
        return pool and pool.group_of.get(record)

    def group_saying(self, context: str, digest: str) -> Group | None:
        pool = self._pools.get(context)
        return pool and pool.group_saying(digest)

    def add(self, record: Record, group: str = "", *, is_replay: bool = False) -> str:
        """Learns from the record and files it. Returns its group, which it finds unless told."""
        self.remove(record.key, is_purge=False)
        (vector,) = unpacked([record.vector])
        near = self.neighbours(record.context, vector)
        group = group or self._place(record, near)
        candidate = near and self.candidate(record.question, vector, near, record.earlier, record.time)
        if candidate and candidate.row is not None and record.is_judged:
            features, is_wrong = candidate.evidence.features, candidate.evidence.groups[0].name != group
            label = Label(features, is_wrong, candidate.is_servable)
            self.risk.add(record.key, label, is_surprise=is_wrong and record.role != "miss")
            if is_replay and candidate.is_servable:
                self.risk.note_look_up(features, record.weight)
        self._file(record, vector, group)
        return group

    def add_unstudied(self, records: Sequence[Record]) -> None:
        """Files records in the groups that they name, and takes no labels from them."""
        for record, vector in zip(records, unpacked([record.vector for record in records]), strict=True):
            self._file(record, vector, self._place(record, None))

    def remove(self, key: str, is_purge: bool) -> None:
        record = self.records.pop(key, None)
        if record is None:
            return
        pool = self._pools[record.context]
        pool.remove(record)
        if not pool.index:
            del self._pools[record.context]
        self.risk.remove(key, is_purge)
        self.histories.remove(record)
        if is_purge and self._metric is not None:
            self._metric, self._until_metric = None, 0

    def _file(self, record: Record, vector: Vectors, group: str) -> None:
        if record.context not in self._pools:
            self._pools[record.context] = Pool(len(vector))
        self._pools[record.context].add(record, vector, group)
        self.records[record.key] = record
        self.histories.add(record)
        self._until_metric -= 1

    def _place(self, record: Record, near: Neighbours | None) -> str:
        if (known := self.group_saying(record.context, record.digest)) is not None:
            return known.name
        if near is None or not record.gist:
            return record.group or record.digest or record.key
        if self.wording is None or self.wording.whiten is None:
            return record.digest if self.wording else record.group or record.digest
        (answer,) = self.wording.whiten(unpacked([record.gist]))
        joinable = []
        for group in dict.fromkeys(near.groups):
            mean, is_established = group.mean_answer(self.wording.whiten), len(group) >= ESTABLISHED
            if mean is not None and not facts_conflict(record.facts, group.facts):
                score = float(answer @ mean)
                if score >= (self.wording.loose if is_established else self.wording.tight):
                    joinable.append((is_established, score, group.name))
        return max(joinable)[2] if joinable else record.digest

    def _fit_metric(self) -> None:
        latest = list(islice(reversed(self.records.values()), STUDIED))
        self._until_metric = max(_FIRST_METRIC // 2, int(_METRIC_GROWTH * len(latest)))
        groups = [self._pools[record.context].group_of[record] for record in latest]
        numbers = {group: number for number, group in enumerate(Counter(groups))}
        freedom = len(latest) - len(numbers)
        if freedom >= _FIRST_METRIC // 4:
            vectors = unpacked([record.vector for record in latest])
            rows = np.array([numbers[group] for group in groups])
            residuals = vectors - group_means(vectors, rows)[rows]
            self._metric = Whitening(vectors.mean(axis=0), residuals, shrinkage=1.5 + 1200 / freedom)
