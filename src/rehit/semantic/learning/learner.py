"""What is learned from one tenant's records: groups, a metric for questions, and the risk of a hit."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from rehit.semantic.learning.evidence import NEIGHBOURS, Candidate, Neighbours, weigh
from rehit.semantic.learning.groups import ContextPool, Group
from rehit.semantic.learning.histories import HistoryIndex
from rehit.semantic.learning.risk import Label, RiskModel
from rehit.semantic.learning.verdicts import NUM_FEATURES, VerdictModel
from rehit.semantic.records import Evidence, Record
from rehit.semantic.vectors import Vectors, Whitening, group_means, unpacked

_TRAINING_RECORDS = 3000  # the metric and the risk models learn from this many recent records
_RELATED_COSINE = 0.5  # a stored question with a lower cosine is not a candidate
_SIMILAR_COSINE = 0.75
_TWIN_COSINE = 0.85
_UNRELATED_COSINE = 0.25
_MIN_REPEATS = 6
_MIN_TWINS = 15
_CANNED_SHARE = 0.6
_ENOUGH_LABELS = 1000
_FIRST_METRIC = 100
_METRIC_GROWTH = 0.3
_METRIC_DIMENSIONS = 128

Assessment = tuple[Neighbours | None, Candidate | None]


class Learner:
    """Groups one tenant's questions by answer, and estimates the risk of serving a group's answer.

    `risk` learns from misses whose answers equal a stored one, or do not. `verdicts` learns from a judge
    model. Not thread-safe: the owner holds a lock.
    """

    def __init__(self, scaled: Callable[[float], float], records: Sequence[Record] = ()) -> None:
        """Replays the records in order, so that each label uses only earlier ones, as in live traffic."""
        self.risk = RiskModel()
        self.verdicts = VerdictModel()
        self.histories = HistoryIndex()
        self.records: dict[str, Record] = {}  # by key, oldest first
        self._scaled = scaled
        self._pools: dict[str, ContextPool] = {}
        self._repeats: deque[bool] = deque(maxlen=100)  # whether each recent answer was a stored text
        self._twins: deque[bool] = deque(maxlen=300)  # whether it was the text that a near copy had got
        self._metric: Whitening | None = None
        self._until_metric = _FIRST_METRIC
        self._assessed: tuple[str, Assessment] | None = None  # valid until the records change
        for record in records[:-_TRAINING_RECORDS]:
            self._insert(record, unpacked([record.vector])[0], self._find_group(record))
        for record in records[-_TRAINING_RECORDS:]:
            self.add(record, is_replay=True)

    def is_canned(self, budget: float) -> bool:
        """Whether similar questions get the very same text, so that comparing texts is enough.

        Texts also recur where a model picks among a few wordings. That shows when near copies of one question
        get different ones, or at the latest when many labels still support no hit.
        """
        if sum(self._repeats) < max(_MIN_REPEATS, _CANNED_SHARE * len(self._repeats)):
            return False
        if len(self._twins) >= _MIN_TWINS and sum(self._twins) < _CANNED_SHARE * len(self._twins):
            return False
        return len(self.risk.labels) < _ENOUGH_LABELS or self.risk.cut_off(budget) > 0

    def is_related(self, cosine: float) -> bool:
        return cosine >= self._scaled(_RELATED_COSINE)

    def neighbours(self, context: str, vector: Vectors) -> Neighbours | None:
        pool = self._pools.get(context)
        if pool is None:
            return None
        records, cosines, vectors = pool.index.nearest(vector, NEIGHBOURS)
        return Neighbours(records, [pool.group_of[record] for record in records], cosines.tolist(), vectors)

    def candidate(self, asked: Record, vector: Vectors, near: Neighbours | None) -> Candidate | None:
        if near is None or not self.is_related(near.cosines[0]):
            return None
        if self._until_metric <= 0:
            self._fit_metric()
        weighed = weigh(asked, vector, near, self._metric)
        return weighed if self.is_related(weighed.cosine) else None

    def assess(self, asked: Record, vector: Vectors) -> Assessment:
        near = self.neighbours(asked.context, vector)
        self._assessed = asked.key, (near, self.candidate(asked, vector, near))
        return self._assessed[1]

    def unrelated(self, asked: Record) -> Record | None:
        """Returns a recent question of the same context that has nothing to do with this one."""
        latest = islice(reversed(self.records.values()), 50)
        others = [
            other for other in latest if other.context == asked.context and other.fresh_until > asked.time
        ]
        vector, *vectors = unpacked([record.vector for record in (asked, *others)])
        limit = self._scaled(_UNRELATED_COSINE)
        return next((other for other, its in zip(others, vectors, strict=True) if its @ vector < limit), None)

    def knows(self, context: str) -> bool:
        return context in self._pools

    def group_of(self, record: Record) -> Group | None:
        pool = self._pools.get(record.context)
        return pool.group_of.get(record) if pool else None

    def group_saying(self, context: str, digest: str) -> Group | None:
        pool = self._pools.get(context)
        return pool.group_saying(digest) if pool else None

    def add(self, record: Record, *, is_replay: bool = False) -> str:
        """Adds the record and takes a label from it. Returns the group that it joins."""
        is_new = record.key not in self.records
        self.remove(record.key, is_purge=False)
        (vector,) = unpacked([record.vector])
        group, near = self._find_group(record), None
        if len(record.features) == NUM_FEATURES and record.was_wrong is not None:
            evidence = Evidence(record.features, record.needed_check)
            self.verdicts.add(record.key, evidence, record.was_wrong)
            if is_replay:
                self.verdicts.note_look_up(evidence, record.weight)
        elif not record.source:
            near = self._label_by_answer(record, vector, group, is_replay)
        if is_new and record.digest and not record.source:
            self._note_wording(record, near or self.neighbours(record.context, vector))
        self._insert(record, vector, group)
        return group

    def remove(self, key: str, is_purge: bool) -> None:
        record = self.records.pop(key, None)
        if record is None:
            return
        pool = self._pools[record.context]
        pool.remove(record)
        if not pool.index:
            del self._pools[record.context]
        self.risk.remove(key, is_purge)
        self.verdicts.remove(key, is_purge)
        self.histories.remove(record)
        self._assessed = None
        if is_purge and self._metric is not None:
            self._metric, self._until_metric = None, 0

    def _label_by_answer(
        self, record: Record, vector: Vectors, group: str, is_replay: bool
    ) -> Neighbours | None:
        key, assessment = self._assessed or ("", (None, None))
        near, candidate = assessment if key == record.key else self.assess(record, vector)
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
        return near

    def _note_wording(self, record: Record, near: Neighbours | None) -> None:
        cosine = near.cosines[0] if near else 0.0
        is_repeat = self.group_saying(record.context, record.digest) is not None
        if is_repeat or cosine >= self._scaled(_SIMILAR_COSINE):
            self._repeats.append(is_repeat)
        if near and cosine >= self._scaled(_TWIN_COSINE):
            self._twins.extend([near.records[0].digest == record.digest] * min(record.weight, _MIN_TWINS))

    def _insert(self, record: Record, vector: Vectors, group: str) -> None:
        if record.context not in self._pools:
            self._pools[record.context] = ContextPool(len(vector))
        self._pools[record.context].add(record, vector, group)
        self.records[record.key] = record
        self.histories.add(record)
        self._assessed = None
        self._until_metric -= 1

    def _find_group(self, record: Record) -> str:
        known = self.group_saying(record.context, record.digest)
        return known.name if known is not None else record.group or record.digest or record.key

    def _fit_metric(self) -> None:
        latest = list(islice(reversed(self.records.values()), _TRAINING_RECORDS))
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
