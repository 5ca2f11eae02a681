"""What is learned from one tenant's records: groups, a metric for questions, and the risk of a hit."""

from collections.abc import Callable
from itertools import islice

import numpy as np

from rehit.semantic.judging.local import facts_conflict
from rehit.semantic.learning.clustering import ESTABLISHED
from rehit.semantic.learning.evidence import NEIGHBOURS, Candidate, Neighbours, weigh
from rehit.semantic.learning.groups import ContextPool, Group
from rehit.semantic.learning.histories import HistoryIndex
from rehit.semantic.learning.risk import Label, RiskModel
from rehit.semantic.learning.wording import WordingModel
from rehit.semantic.records import Record
from rehit.semantic.vectors import Vectors, Whitening, group_means, unpacked

TRAINING_RECORDS = 3000  # the wording, metric and risk model learn from this many recent records

_RELATED_COSINE = 0.5  # a stored question with a lower cosine is not a candidate
_FIRST_METRIC = 100
_METRIC_GROWTH = 0.3
_METRIC_DIMENSIONS = 128
_JUDGE_ALLOWANCE = 0.8  # the budget's share to use if answers vary, since the judge then misses some errors

Assessment = tuple[Neighbours | None, Candidate | None]


class Learner:
    """Groups one tenant's questions by answer, and estimates the risk of serving a group's answer.

    Not thread-safe: the owner holds a lock.
    """

    def __init__(
        self, scaled: Callable[[float], float], wording: WordingModel | None, ignoring_facts: set[str]
    ) -> None:
        self._ignoring_facts = ignoring_facts
        self.wording = wording
        self.risk = RiskModel()
        self.histories = HistoryIndex()
        self.records: dict[str, Record] = {}  # by key, oldest first
        self._related = scaled(_RELATED_COSINE)
        self._pools: dict[str, ContextPool] = {}
        self._metric: Whitening | None = None
        self._until_metric = _FIRST_METRIC
        self._assessed: tuple[str, Assessment] | None = None  # valid until the records change

    def cut_off(self, budget: float) -> float:
        varies = self.wording is not None and self.wording.whiten is not None
        return self.risk.cut_off(budget * _JUDGE_ALLOWANCE if varies else budget)

    def neighbours(self, context: str, vector: Vectors) -> Neighbours | None:
        pool = self._pools.get(context)
        if pool is None:
            return None
        records, cosines, vectors = pool.index.nearest(vector, NEIGHBOURS)
        return Neighbours(records, [pool.group_of[record] for record in records], cosines.tolist(), vectors)

    def assess(self, asked: Record, vector: Vectors) -> Assessment:
        near, candidate = self.neighbours(asked.context, vector), None
        if near is not None and near.cosines[0] >= self._related:
            if self._until_metric <= 0:
                self._fit_metric()
            weighed = weigh(asked, vector, near, self._metric)
            candidate = weighed if weighed.cosine >= self._related else None
        self._assessed = asked.key, (near, candidate)
        return near, candidate

    def knows(self, context: str) -> bool:
        return context in self._pools

    def group_of(self, record: Record) -> Group | None:
        pool = self._pools.get(record.context)
        return pool.group_of.get(record) if pool else None

    def group_saying(self, context: str, digest: str) -> Group | None:
        pool = self._pools.get(context)
        return pool.group_saying(digest) if pool else None

    def add(self, record: Record, group: str = "", *, is_replay: bool = False) -> str:
        """Adds the record and takes a label from it. Returns `group`, or else the group that it joins."""
        self.remove(record.key, is_purge=False)
        (vector,) = unpacked([record.vector])
        key, assessment = self._assessed or ("", (None, None))
        near, candidate = assessment if key == record.key else self.assess(record, vector)
        group = group or self._find_group(record, near)
        if candidate and record.is_judged:
            best, features = candidate.groups[0], candidate.features
            is_wrong = best.name != group
            if candidate.veto_kind:
                best.note_veto(candidate.veto_kind, was_right=is_wrong)
            if candidate.row is not None:
                label = Label(features, is_wrong, candidate.is_servable)
                self.risk.add(record.key, label, is_surprise=is_wrong and record.role != "miss")
            if is_replay and candidate.is_servable:
                self.risk.note_look_up(features, record.weight)
        self._insert(record, vector, group)
        return group

    def add_without_label(self, record: Record) -> None:
        self._insert(record, unpacked([record.vector])[0], self._find_group(record, None))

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
        self._assessed = None
        if is_purge and self._metric is not None:
            self._metric, self._until_metric = None, 0

    def _insert(self, record: Record, vector: Vectors, group: str) -> None:
        if record.context not in self._pools:
            self._pools[record.context] = ContextPool(len(vector))
        self._pools[record.context].add(record, vector, group)
        self.records[record.key] = record
        self.histories.add(record)
        self._assessed = None
        self._until_metric -= 1

    def _find_group(self, record: Record, near: Neighbours | None) -> str:
        if (known := self.group_saying(record.context, record.digest)) is not None:
            return known.name
        if near is None or not record.gist or self.wording is None:
            return record.group or record.digest or record.key
        if self.wording.whiten is None:
            return record.digest
        (answer,) = self.wording.whiten(unpacked([record.gist]))
        joinable = []
        for group in dict.fromkeys(near.groups):
            mean, is_established = group.mean_answer(self.wording.whiten), len(group) >= ESTABLISHED
            agrees = group.name in self._ignoring_facts or not facts_conflict(record.facts, group.facts)
            if mean is not None and agrees:
                score = float(answer @ mean)
                if score >= (self.wording.loose if is_established else self.wording.tight):
                    joinable.append((is_established, score, group.name))
        return max(joinable)[2] if joinable else record.digest

    def _fit_metric(self) -> None:
        latest = list(islice(reversed(self.records.values()), TRAINING_RECORDS))
        self._until_metric = max(_FIRST_METRIC // 2, int(_METRIC_GROWTH * len(latest)))
        groups = [self._pools[record.context].group_of[record] for record in latest]
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        freedom = len(latest) - len(numbers)
        if freedom >= _FIRST_METRIC // 4:
            vectors = unpacked([record.vector for record in latest])
            rows = np.array([numbers[group] for group in groups])
            residuals = vectors - group_means(vectors, rows)[rows]
            self._metric = Whitening(vectors.mean(axis=0), residuals, shrinkage=1.5 + 1200 / freedom)
            self._metric.keep_principal(vectors, _METRIC_DIMENSIONS)
