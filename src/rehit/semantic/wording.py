"""Learns how one tenant's answers vary in wording, and sorts them into groups that say the same thing.

No labels are needed. Questions that are nearly identical ("twins") mostly share an answer, so the
differences between their answers show what mere wording looks like, and whitening discounts it. Answers
that are then closer than most twins' are linked. Two such clusters are wordings of one answer if the
questions that got them cannot be told apart.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehit.semantic.guards.vetoes import veto
from rehit.semantic.judge import facts_conflict
from rehit.semantic.records import Record
from rehit.semantic.vectors import Vectors, Whitening, group_means, unpacked

TWIN_COSINE = 0.8
ESTABLISHED = 3  # answers in a group whose centre can be trusted

_MIN_TWINS = 20
_MAX_TWINS = 600
_CANNED_SHARE = 0.7  # of twins with the very same answer: then other words mean another answer
_SHRINKAGE = 0.3
_TIGHT_QUANTILE = 0.4
_MIN_SCORE = 0.3
_RIVAL_QUANTILE = 0.9
_NEIGHBOURS = 3
_MIXED = 0.65  # of the neighbours that chance would put in the other cluster

Numbers = NDArray[Any]


class Wording(NamedTuple):
    """A score is an answer's mean whitened cosine with the answers of a group."""

    whiten: Whitening | None  # None where answers are canned
    tight: float = 1.0  # the score that joins any group
    loose: float = 1.0  # the score that joins an established group


CANNED = Wording(None)


def study_wording(records: Sequence[Record], twin_cosine: float) -> tuple[Wording | None, list[list[Record]]]:
    """None until enough twins have been seen. The groups are empty unless the wording varies."""
    by_context = defaultdict(list)
    for row, record in enumerate(records):
        by_context[record.context].append(row)
    contexts = [np.array(rows) for rows in by_context.values() if len(rows) > 1]
    if not contexts:
        return None, []
    neighbours, cosines = _nearest_questions(unpacked([record.vector for record in records]), contexts)
    twins = _twins(records, neighbours[:, 0], cosines, twin_cosine)
    if len(twins) < _MIN_TWINS:
        return None, []
    if np.mean([records[one].digest == records[other].digest for one, other in twins]) >= _CANNED_SHARE:
        return CANNED, []
    twins = [
        (one, other) for one, other in twins if not facts_conflict(records[one].facts, records[other].facts)
    ]
    if len(twins) < _MIN_TWINS:
        return None, []
    wording, clusters = _cluster(
        unpacked([record.gist for record in records]), np.array(twins), contexts, neighbours
    )
    return wording, _split_by_facts(records, clusters) if wording else []


def _nearest_questions(questions: Vectors, contexts: list[Numbers]) -> tuple[Numbers, Numbers]:
    """Each row's nearest rows in its context (itself where there are too few), and the best cosine."""
    neighbours = np.arange(len(questions))[:, None].repeat(_NEIGHBOURS, axis=1)
    best = np.zeros(len(questions))
    for rows in contexts:
        cosines, each = questions[rows] @ questions[rows].T, np.arange(len(rows))
        np.fill_diagonal(cosines, -2)
        best[rows] = cosines.max(axis=1)
        for rank in range(min(_NEIGHBOURS, len(rows) - 1)):
            nearest = cosines.argmax(axis=1)
            neighbours[rows, rank] = rows[nearest]
            cosines[each, nearest] = -2
    return neighbours, best


def _twins(
    records: Sequence[Record], nearest: Numbers, cosines: Numbers, least: float
) -> list[tuple[int, int]]:
    rows = [row for row in np.argsort(-cosines).tolist() if cosines[row] >= least]
    pairs = dict.fromkeys((min(row, int(nearest[row])), max(row, int(nearest[row]))) for row in rows)
    return [
        (one, other)
        for one, other in list(pairs)[:_MAX_TWINS]
        if veto(records[one].question, records[other].question) is None
    ]


def _cluster(
    gists: Vectors, twins: Numbers, contexts: list[Numbers], neighbours: Numbers
) -> tuple[Wording | None, Numbers]:
    centre = gists.mean(axis=0)
    scores = _held_out_scores(gists, centre, twins)
    kept = twins[scores >= np.quantile(scores, 0.2)]
    whitened = Whitening(centre, gists[kept[:, 0]] - gists[kept[:, 1]], _SHRINKAGE)(gists)
    tight = min(float(np.quantile(scores, _TIGHT_QUANTILE)), 0.999)
    strangers = np.einsum("ij,ij->i", whitened, np.roll(whitened, len(gists) // 2, axis=0))
    clusters = np.arange(len(gists))
    if tight < max(_MIN_SCORE, np.median(strangers) + _MIN_SCORE):  # twins' answers are no closer than any
        return None, clusters
    for rows in contexts:
        clusters[rows] = len(gists) + clusters.max() + _linked(whitened[rows], tight)
    clusters = _merge_wordings(whitened, _renumbered(clusters), neighbours)

    residuals = gists - group_means(gists, clusters)[clusters]
    whiten = Whitening(centre, residuals, _SHRINKAGE) if residuals.any() else None
    if whiten is None:
        return CANNED, clusters
    whitened = whiten(gists)
    clusters = _merge_wordings(whitened, clusters, neighbours)
    loose = _above_rivals(whitened, clusters, neighbours, tight)
    return Wording(whiten, max(tight, loose), loose), _absorb_strays(whitened, clusters, contexts, loose)


def _held_out_scores(gists: Vectors, centre: Vectors, twins: Numbers) -> Numbers:
    """Each pair's cosine under a whitening that was fitted without it."""
    scores, folds = np.empty(len(twins)), np.arange(len(twins)) % 4
    for fold in range(4):
        fitted, held = twins[folds != fold], twins[folds == fold]
        whiten = Whitening(centre, gists[fitted[:, 0]] - gists[fitted[:, 1]], _SHRINKAGE)
        scores[folds == fold] = np.einsum("ij,ij->i", whiten(gists[held[:, 0]]), whiten(gists[held[:, 1]]))
    return scores


def _linked(vectors: Vectors, least: float) -> Numbers:
    """Average linkage: clusters that are each other's nearest merge, until none are close enough."""
    clusters = np.arange(len(vectors))
    copies = (vectors @ vectors.T >= 0.9995).argmax(axis=1)  # or equal answers would merge one a round
    clusters = _renumbered(np.minimum(clusters, copies))
    while True:
        means = group_means(vectors, clusters)
        merged = _merge_mutual(means @ means.T, least)
        if merged is None:
            return clusters
        clusters = merged[clusters]


def _merge_mutual(scores: Numbers, least: float) -> Numbers | None:
    """New numbers under which each mutually best pair is one; None if there is no such pair."""
    np.fill_diagonal(scores, -2)
    each, best = np.arange(len(scores)), scores.argmax(axis=1)
    is_mutual = (best[best] == each) & (scores[each, best] >= least) & (best != each)
    return _renumbered(np.where(is_mutual, np.minimum(each, best), each)) if is_mutual.any() else None


def _merge_wordings(whitened: Vectors, clusters: Numbers, neighbours: Numbers) -> Numbers:
    """Merges related clusters whose questions are as much each other's neighbours as their own."""
    while True:
        sizes = np.bincount(clusters)
        large = np.flatnonzero(sizes >= ESTABLISHED)
        if len(large) < 2:
            return clusters
        place = np.full(len(sizes), len(large))
        place[large] = np.arange(len(large))
        links = np.zeros((len(large) + 1, len(large) + 1))
        np.add.at(links, (place[clusters][:, None], place[clusters[neighbours]]), 1)
        links, size = links[:-1, :-1], sizes[large]
        across, both = links + links.T, size[:, None] + size
        chance = (
            (across + links.diagonal()[:, None] + links.diagonal())
            * 2
            * np.outer(size, size)
            / (both * (both - 1))
        )
        means = group_means(whitened, clusters)[large]
        is_mixed = across >= _MIXED * chance + np.sqrt(chance) / 2 + 1
        merged = _merge_mutual(np.where(is_mixed, means @ means.T, -2), _MIN_SCORE / 2)
        if merged is None:
            return clusters
        renamed = np.arange(len(sizes))
        renamed[large] = len(sizes) + merged
        clusters = _renumbered(renamed[clusters])


def _above_rivals(whitened: Vectors, clusters: Numbers, neighbours: Numbers, tight: float) -> float:
    """A score that an answer seldom reaches with an established group other than its own."""
    sizes = np.bincount(clusters)
    large, is_member = np.flatnonzero(sizes >= ESTABLISHED), sizes[clusters] >= ESTABLISHED
    if len(large) < 2:
        return tight
    scores = whitened[is_member] @ group_means(whitened, clusters)[large].T
    scores[clusters[is_member, None] == large] = -2
    scores[scores >= tight] = -2  # the same answer, in another context
    return max(float(np.quantile(scores.max(axis=1), _RIVAL_QUANTILE)), _MIN_SCORE, tight / 2)


def _absorb_strays(whitened: Vectors, clusters: Numbers, contexts: list[Numbers], loose: float) -> Numbers:
    sizes, means = np.bincount(clusters), group_means(whitened, clusters)
    clusters = clusters.copy()
    for rows in contexts:
        is_stray = sizes[clusters[rows]] < ESTABLISHED
        strays, large = rows[is_stray], np.unique(clusters[rows[~is_stray]])
        if len(strays) and len(large):
            scores = whitened[strays] @ means[large].T
            clusters[strays] = np.where(
                scores.max(axis=1) >= loose, large[scores.argmax(axis=1)], clusters[strays]
            )
    return clusters


def _split_by_facts(records: Sequence[Record], clusters: Numbers) -> list[list[Record]]:
    parts: dict[int, dict[tuple[str, ...], list[Record]]] = defaultdict(dict)
    for record, cluster in sorted(
        zip(records, clusters.tolist(), strict=True), key=lambda pair: not pair[0].facts
    ):
        agreeing = (facts for facts in parts[cluster] if not facts_conflict(facts, record.facts))
        parts[cluster].setdefault(next(agreeing, record.facts), []).append(record)
    return [group for cluster in parts.values() for group in cluster.values()]


def _renumbered(clusters: Numbers) -> Numbers:
    return np.unique(clusters, return_inverse=True)[1]
