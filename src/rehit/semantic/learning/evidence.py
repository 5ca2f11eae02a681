"""Picks the group that a question most likely belongs to, and measures how clear the choice is."""

import math
from typing import NamedTuple

import numpy as np

from rehit.semantic.guards.echoes import lacks
from rehit.semantic.guards.vetoes import vetoes
from rehit.semantic.learning.groups import Group, terms_of
from rehit.semantic.records import Record
from rehit.semantic.vectors import Vectors, Whitening

NEIGHBOURS = 24

_CONTENDERS = 3
_MEMBERS_TRIED = 8
_KERNEL_SHARPNESS = 3.0
_RIDGE = 0.3 * np.eye(NEIGHBOURS, dtype=np.float32)
_UNSEEN_TERM = 0.05  # the count that a group is given for a term that none of its questions holds


class Neighbours(NamedTuple):
    """Stored questions, nearest first."""

    records: list[Record]
    groups: list[Group]
    cosines: list[float]
    vectors: Vectors

    def select(self, rows: list[int]) -> "Neighbours":
        records, groups, cosines = self.records, self.groups, self.cosines
        return Neighbours(
            [records[row] for row in rows],
            [groups[row] for row in rows],
            [cosines[row] for row in rows],
            self.vectors[rows],
        )


class Candidate(NamedTuple):
    """The answer that a question would most likely get, with the evidence for it."""

    groups: list[Group]  # the likeliest first
    cosine: float  # with the nearest question in the likeliest group
    features: list[float]
    row: int | None  # the index of the neighbour whose answer may be served
    veto_kind: str  # the guards' veto, whether it was upheld or overruled

    @property
    def is_servable(self) -> bool:
        """An answer that only one question got may belong to that question alone."""
        return self.row is not None and len(self.groups[0]) > 1


def weigh(asked: Record, vector: Vectors, near: Neighbours, whiten: Whitening | None) -> Candidate:
    """Ranks the groups, and builds risk features from kernel ridge, group centres and naive Bayes."""
    rows: dict[Group, list[int]] = {}
    for row, group in enumerate(near.groups):
        rows.setdefault(group, []).append(row)
    groups = list(rows)[: 2 * _CONTENDERS]
    count = len(near.records)
    centres = [group.centre() if len(group) > 1 else near.vectors[rows[group][0]] for group in groups]
    points = np.concatenate([near.vectors, [vector, *centres]])
    points = whiten(points) if whiten else points
    cosines = points[: count + 1] @ points.T
    kernel = np.exp(_KERNEL_SHARPNESS * (cosines[:, :count] - 1))
    weights = np.linalg.solve(kernel[:count] + _RIDGE[:count, :count], kernel[count])
    familiarity = float(weights @ kernel[count])
    votes, whitened = weights.tolist(), cosines[count].tolist()

    scored = [
        (sum(votes[row] for row in rows[group]), whitened[count + 1 + place], group)
        for place, group in enumerate(groups)
    ]
    scored.sort(key=lambda score: -score[0] - score[1])
    (vote, centrality, best), rivals = scored[0], scored[1:_CONTENDERS]
    rival_rows = [row for row, group in enumerate(near.groups) if group is not best]
    terms = terms_of(asked.question)
    fit = _word_fit(terms, best)
    rival_fit = max((_word_fit(terms, group) for *_, group in rivals), default=fit)
    cosine = near.cosines[rows[best][0]]
    features = [
        cosine,
        near.cosines[rival_rows[0] if rival_rows else -1],
        max(whitened[row] for row in rows[best]),
        vote,
        max((score[0] for score in rivals), default=0.0),
        centrality,
        max((score[1] for score in rivals), default=centrality / 2),
        fit - rival_fit,
        familiarity,
        math.log(best.counted),
        float(not rivals),
        math.log(len(terms) + 1),
    ]
    return Candidate([group for *_, group in scored], cosine, features, *_screen(asked, near, best))


def _screen(asked: Record, near: Neighbours, group: Group) -> tuple[int | None, str]:
    """Runs the guards against the group's nearest questions.

    A veto that is not firm can be overruled in two ways. Either the labels have shown such vetoes
    to be needless for this group, or the group's other questions use the disputed words and one passes.
    """
    if near.records[0].role == "complaint":
        return None, ""
    pairs = enumerate(zip(near.groups, near.records, strict=True))
    rows = [row for row, (other, record) in pairs if other is group and record.fresh_until > asked.time]
    rows = [row for row in rows if not lacks(asked.with_earlier, near.records[row].echoes)]
    for row in rows[:_MEMBERS_TRIED]:
        all_vetoes = list(vetoes(asked.question, near.records[row].question, asked.earlier))
        upheld = [veto for veto in all_vetoes if veto.is_firm or not group.overrules(veto.kind)]
        if not upheld:
            return row, all_vetoes[0].kind if all_vetoes else ""
        if any(veto.is_firm or not veto.words <= group.terms().keys() for veto in upheld):
            return None, upheld[0].kind
    return None, upheld[0].kind if rows else ""


def _word_fit(terms: frozenset[str], group: Group) -> float:
    counts, size = group.terms(), group.counted
    unseen = _UNSEEN_TERM * math.sqrt(size)
    total = sum([math.log(counts.get(term, 0) + unseen) for term in terms]) - len(terms) * math.log(size + 2)
    return total / math.sqrt(len(terms) + 1)
