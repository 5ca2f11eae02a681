"""Learns how one tenant's answers vary in wording, and sorts them into groups that say the same thing.

No labels are needed. Nearly identical questions ("twins") mostly share an answer. So the differences between
twins' answers are mere wording, and whitening discounts those differences. Answers that are then closer than
most twins' answers are linked, and `clustering.py` checks the result against the questions.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rehit.semantic.guards.vetoes import veto
from rehit.semantic.judging.local import facts_conflict
from rehit.semantic.learning.clustering import anchors, linked, merge_mixed, renumbered, split_unmixed
from rehit.semantic.records import Record
from rehit.semantic.vectors import Numbers, Vectors, Whitening, group_means, unpacked

_TWIN_COSINE = 0.8
_MIN_TWINS = 20
_MAX_TWINS = 600
_NEIGHBOURS = 3
_CANNED_SHARE = 0.7  # if this share of twins have identical answers, any other text is another answer
_SHRINKAGE = 0.3
_TIGHT_QUANTILE = 0.4
_MIN_SCORE = 0.3
_SPREADS = 4  # how far below a typical member's score an answer may still join a group
_INCIDENTAL_SHARE = 0.25  # if this share of a cluster's twins differ in figures, its figures are ignored
_ONE_TOPIC_COSINE = 0.45


class WordingModel(NamedTuple):
    """Decides which group an answer joins. A score is the mean whitened cosine with a group's answers."""

    whiten: Whitening | None  # None where answers are canned
    tight: float = 1.0  # the score needed to join any group
    loose: float = 1.0  # the score needed to join an established group


class Cluster(NamedTuple):
    members: list[Record]
    ignores_facts: bool = False  # its answers differ in incidental figures, such as a reference number


CANNED = WordingModel(None)


def fit_wording(
    records: Sequence[Record], scaled: Callable[[float], float]
) -> tuple[WordingModel | None, list[Cluster]]:
    """Returns the model (None with too few twins) and the clusters (none unless the wording varies)."""
    by_context = defaultdict(list)
    for row, record in enumerate(records):
        by_context[record.context].append(row)
    contexts = [np.array(rows) for rows in by_context.values() if len(rows) > 1]
    if not contexts:
        return None, []
    questions = unpacked([record.vector for record in records])
    neighbours, cosines = _nearest_questions(questions, contexts)
    twins = _twins(records, neighbours[:, 0], cosines, scaled(_TWIN_COSINE))
    if len(twins) < _MIN_TWINS:
        return None, []
    if np.mean([records[one].digest == records[other].digest for one, other in twins]) >= _CANNED_SHARE:
        return CANNED, []
    wording, clusters = _cluster(unpacked([record.gist for record in records]), twins, contexts, neighbours)
    if wording is None or wording is CANNED:
        return wording, []
    is_one_topic = (group_means(questions, clusters) ** 2).sum(axis=1) >= scaled(_ONE_TOPIC_COSINE)
    return wording, list(_split_by_facts(records, clusters, twins, is_one_topic))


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


def _twins(records: Sequence[Record], nearest: Numbers, cosines: Numbers, min_cosine: float) -> Numbers:
    rows = [row for row in np.argsort(-cosines).tolist() if cosines[row] >= min_cosine]
    pairs = dict.fromkeys((min(row, int(nearest[row])), max(row, int(nearest[row]))) for row in rows)
    closest = list(pairs)[:_MAX_TWINS]
    return np.array([(a, b) for a, b in closest if not veto(records[a].question, records[b].question)])


def _cluster(
    gists: Vectors, twins: Numbers, contexts: list[Numbers], neighbours: Numbers
) -> tuple[WordingModel | None, Numbers]:
    centre, clusters = gists.mean(axis=0), np.arange(len(gists))
    scores = _held_out_scores(gists, centre, twins)
    whitened = _whitening(gists, centre, twins[scores >= np.quantile(scores, 0.2)])(gists)
    tight = min(float(np.quantile(scores, _TIGHT_QUANTILE)), 0.999)
    strangers = np.einsum("ij,ij->i", whitened, np.roll(whitened, 7, axis=0))
    if tight < _MIN_SCORE + max(float(np.median(strangers)), 0):  # twins' answers are no more alike
        return None, clusters
    for rows in contexts:
        clusters[rows] = clusters.max() + 1 + linked(whitened[rows], tight)
    clusters = merge_mixed(whitened, renumbered(clusters), neighbours)
    clusters = split_unmixed(whitened, clusters, neighbours)

    residuals = gists - group_means(gists, clusters)[clusters]
    if np.abs(residuals).max() < 1e-4:
        return CANNED, clusters
    whiten = Whitening(centre, residuals, _SHRINKAGE)
    whitened = whiten(gists)
    clusters = split_unmixed(whitened, merge_mixed(whitened, clusters, neighbours), neighbours)
    is_anchor = anchors(clusters, neighbours)
    loose = _loose_score(whitened, clusters, is_anchor, tight)
    clusters = _absorb_strays(whitened, clusters, is_anchor, contexts, loose)
    return WordingModel(whiten, max(tight, loose), loose), clusters


def _whitening(gists: Vectors, centre: Vectors, twins: Numbers) -> Whitening:
    return Whitening(centre, gists[twins[:, 0]] - gists[twins[:, 1]], _SHRINKAGE)


def _held_out_scores(gists: Vectors, centre: Vectors, twins: Numbers) -> Numbers:
    """Returns each pair's cosine under a whitening that was fitted without that pair."""
    scores, folds = np.empty(len(twins)), np.arange(len(twins)) % 4
    for fold in range(4):
        whiten, held = _whitening(gists, centre, twins[folds != fold]), twins[folds == fold]
        scores[folds == fold] = np.einsum("ij,ij->i", whiten(gists[held[:, 0]]), whiten(gists[held[:, 1]]))
    return scores


def _loose_score(whitened: Vectors, clusters: Numbers, is_anchor: Numbers, tight: float) -> float:
    """Returns a score that nearly all of a group's own answers reach, and few of its nearest rival's do.

    Two wordings of one answer that stayed apart count as close rivals. That raises the score for every group,
    and costs hits until a later rebuild. But a rule that merged the two would also merge answers that differ
    in one detail.
    """
    anchored, is_member = np.flatnonzero(is_anchor), is_anchor[clusters]
    if len(anchored) < 2:
        return tight
    scores = whitened[is_member] @ group_means(whitened, clusters)[anchored].T
    is_own = clusters[is_member, None] == anchored
    typical, high = np.quantile(scores[is_own], [0.5, 0.84])
    scores[is_own | (scores >= tight)] = -2  # a tight score is the same answer in another context
    usual_rival, close_rival = np.quantile(scores.max(axis=1), [0.5, 0.9])
    return float(max(min(typical - _SPREADS * (high - typical), close_rival), usual_rival, _MIN_SCORE))


def _absorb_strays(
    whitened: Vectors, clusters: Numbers, is_anchor: Numbers, contexts: list[Numbers], loose: float
) -> Numbers:
    means, absorbed = group_means(whitened, clusters), clusters.copy()
    for rows in contexts:
        is_stray = ~is_anchor[clusters[rows]]
        strays, anchored = rows[is_stray], np.unique(clusters[rows[~is_stray]])
        if len(strays) and len(anchored):
            scores = whitened[strays] @ means[anchored].T
            is_close = scores.max(axis=1) >= loose
            absorbed[strays[is_close]] = anchored[scores.argmax(axis=1)[is_close]]
    return renumbered(absorbed)


def _split_by_facts(
    records: Sequence[Record], clusters: Numbers, twins: Numbers, is_one_topic: Numbers
) -> Iterator[Cluster]:
    members, conflicts = defaultdict(list), defaultdict(list)
    for record, cluster in zip(records, clusters.tolist(), strict=True):
        members[cluster].append(record)
    for one, other in twins[clusters[twins[:, 0]] == clusters[twins[:, 1]]]:
        conflicts[clusters[one]].append(facts_conflict(records[one].facts, records[other].facts))
    everywhere = [conflict for own in conflicts.values() for conflict in own]
    overall_share = sum(everywhere) / max(len(everywhere), 1)
    for cluster, clustered in members.items():
        # A cluster may have few twins, so the tenant's overall rate counts as one more pair.
        own = conflicts[cluster]
        share = (sum(own) + overall_share) / (len(own) + 1)
        if own and is_one_topic[cluster] and share >= _INCIDENTAL_SHARE and sum(everywhere) > 5:
            yield Cluster(clustered, ignores_facts=True)
            continue
        parts: dict[tuple[str, ...], list[Record]] = {}
        for record in sorted(clustered, key=lambda record: not record.facts):
            agreeing = (facts for facts in parts if not facts_conflict(facts, record.facts))
            parts.setdefault(next(agreeing, record.facts), []).append(record)
        yield from map(Cluster, parts.values())
