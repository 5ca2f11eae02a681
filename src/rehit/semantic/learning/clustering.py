"""Clusters answers, and checks the clusters against the questions that got those answers.

`clusters` gives each row's cluster, numbered from 0 without gaps. `neighbours` gives the rows of each row's
nearest questions. If the questions of two clusters are thoroughly mixed, the question does not decide which
of the two answers the model gives. Either answer would do, so the clusters are merged.
"""

import numpy as np

from rehit.semantic.vectors import Numbers, Vectors, group_means

ESTABLISHED = 3  # a cluster's centre is trusted once it has this many answers

_MIXED = 0.65  # clusters are mixed at this share of the cross-links that chance would give
_APART = 0.4
_RELATED = 0.25  # the lowest score between two wordings of one answer
_SMALLEST_HALF = 4
_GAP = 0.85  # the score between two halves, as a share of that within them
_TOGETHER = 0.2  # an anchor holds at least this share of its questions' neighbours


def renumbered(clusters: Numbers) -> Numbers:
    return np.unique(clusters, return_inverse=True)[1]


def linked(vectors: Vectors, min_score: float) -> Numbers:
    """Average linkage: clusters that are each other's nearest merge, until none are close enough."""
    clusters = renumbered((vectors @ vectors.T >= 0.9995).argmax(axis=1))  # start with copies merged
    while True:
        means = group_means(vectors, clusters)
        merged = _merge_mutual(means @ means.T, min_score)
        if merged is None:
            return clusters
        clusters = merged[clusters]


def merge_mixed(vectors: Vectors, clusters: Numbers, neighbours: Numbers) -> Numbers:
    """Merges related clusters whose questions cannot be told apart."""
    while True:
        sizes = np.bincount(clusters)
        large = np.flatnonzero(sizes >= ESTABLISHED)
        if len(large) < 2:
            return clusters
        across, chance = _links(clusters, neighbours, large)
        means = group_means(vectors, clusters)[large]
        is_mixed = across >= _MIXED * chance + np.sqrt(chance) / 2 + 1
        merged = _merge_mutual(np.where(is_mixed, means @ means.T, -2), _RELATED)
        if merged is None:
            return clusters
        renamed = np.arange(len(sizes))
        renamed[large] = len(sizes) + merged
        clusters = renumbered(renamed[clusters])


def split_unmixed(vectors: Vectors, clusters: Numbers, neighbours: Numbers) -> Numbers:
    """Splits a cluster where its answers differ most, if the two halves' questions are separate too."""
    clusters = clusters.copy()
    waiting = np.flatnonzero(np.bincount(clusters) >= 2 * _SMALLEST_HALF).tolist()
    while waiting:
        cluster, new = waiting.pop(), clusters.max() + 1
        rows = np.flatnonzero(clusters == cluster)
        centred = vectors[rows] - vectors[rows].mean(axis=0)
        along = centred[:, np.abs(centred).sum(axis=0).argmax()]
        for _ in range(12):  # the first principal component, by power iteration
            along = centred @ (along @ centred)
            along /= max(float(np.abs(along).max()), 1e-9)
        halves = [vectors[rows[side]] for side in (along > 0, along <= 0)]
        if min(map(len, halves)) < _SMALLEST_HALF:
            continue
        one, other = (half.mean(axis=0) for half in halves)
        clusters[rows[along > 0]] = new
        across, chance = _links(clusters, neighbours, np.array([cluster, new]))
        if across[0, 1] < _APART * chance[0, 1] and 2 * one @ other < _GAP * (one @ one + other @ other):
            waiting += [cluster, new]
        else:
            clusters[rows] = cluster
    return clusters


def anchors(clusters: Numbers, neighbours: Numbers) -> Numbers:
    """Marks the clusters that are distinct answers. A cluster of scattered questions is a chance wording."""
    sizes = np.bincount(clusters)
    together = np.bincount(clusters, (clusters[neighbours] == clusters[:, None]).mean(axis=1)) / sizes
    return (sizes >= ESTABLISHED) & (together >= _TOGETHER)


def _links(clusters: Numbers, neighbours: Numbers, chosen: Numbers) -> tuple[Numbers, Numbers]:
    """For each pair of chosen clusters, returns the neighbour links between them and the number expected."""
    sizes = np.bincount(clusters)
    place = np.full(len(sizes), len(chosen))
    place[chosen] = np.arange(len(chosen))
    links = np.zeros((len(chosen) + 1, len(chosen) + 1))
    np.add.at(links, (place[clusters][:, None], place[clusters[neighbours]]), 1)
    links, size = links[:-1, :-1], sizes[chosen]
    across, both = links + links.T, size[:, None] + size
    among = across + links.diagonal()[:, None] + links.diagonal()
    return across, among * 2 * np.outer(size, size) / (both * (both - 1))


def _merge_mutual(scores: Numbers, min_score: float) -> Numbers | None:
    """Renumbers the clusters so that mutually nearest pairs merge. Returns None if no pair merges."""
    np.fill_diagonal(scores, -2)
    each, best = np.arange(len(scores)), scores.argmax(axis=1)
    is_mutual = (best[best] == each) & (scores[each, best] >= min_score) & (best != each)
    return renumbered(np.where(is_mutual, np.minimum(each, best), each)) if is_mutual.any() else None
