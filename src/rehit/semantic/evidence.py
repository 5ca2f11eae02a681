"""Picks the group that a question most likely belongs to, and measures how clear the choice is."""

import math
from typing import NamedTuple

import numpy as np

from rehit.semantic.groups import Group, terms_of
from rehit.semantic.guards.vetoes import veto
from rehit.semantic.records import Record
from rehit.semantic.vectors import Vectors, Whitening

NEIGHBOURS = 24
NUM_FEATURES = 12

_CONTENDERS = 3
_MEMBERS_TRIED = 4
_KERNEL_SHARPNESS = 3.0
_RIDGE = 0.3 * np.eye(NEIGHBOURS, dtype=np.float32)
_UNSEEN_TERM = 0.05  # the count that a group is given for a term that none of its questions holds


class Neighbours(NamedTuple):
    """Stored questions, nearest first."""

    records: list[Record]
    groups: list[Group]
    cosines: list[float]
    vectors: Vectors


class Evidence(NamedTuple):
    groups: list[Group]  # the likeliest first
    cosine: float  # with the nearest question of the first
    features: list[float]


def weigh(question: str, vector: Vectors, near: Neighbours, whiten: Whitening | None) -> Evidence:
    """Three classifiers have a say: kernel ridge on the neighbours, group centres, and naive Bayes on words."""
    rows: dict[Group, list[int]] = {}
    for row, group in enumerate(near.groups):
        rows.setdefault(group, []).append(row)
    groups = list(rows)[: 2 * _CONTENDERS]
    count = len(near.records)
    points = np.concatenate([near.vectors, [vector, *(group.centre() for group in groups)]])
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
    terms = terms_of(question)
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
    return Evidence([group for *_, group in scored], cosine, features)


def passing_member(question: str, near: Neighbours, group: Group, earlier: str, now: float) -> int | None:
    """The row of the group's nearest question that the guards let this one match.

    A veto from a nearer question is outweighed only if the group's other questions use the words that caused it.
    """
    rows = [
        row for row, other in enumerate(near.groups) if other is group and near.records[row].fresh_until > now
    ]
    for row in rows[:_MEMBERS_TRIED]:
        objection = veto(question, near.records[row].question, earlier)
        if objection is None:
            return row
        if objection.is_firm or not all(word in group.terms() for word in objection.words):
            return None
    return None


def _word_fit(terms: frozenset[str], group: Group) -> float:
    counts, size = group.terms(), group.counted
    unseen = _UNSEEN_TERM * math.sqrt(size)
    total = sum([math.log(counts.get(term, 0) + unseen) for term in terms]) - len(terms) * math.log(size + 2)
    return total / math.sqrt(len(terms) + 1)
