"""Fits a projection to labelled pairs with MeanCache's two losses, and finds its threshold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rehit.semantic.pairs import EmbeddedPairs
from rehit.semantic.vectors import Vectors

_BATCH = 128
_LEARNING_RATE = 1.5
_MARGIN = 0.5  # a non-paraphrase at this cosine distance or more adds no loss
_RANKING_SCALE = 10.0
_RANKING_WEIGHT = 0.3
_DECAY = 0.02  # each step decays toward the anchor, to keep what the embedder knows of other topics
_ANCHOR_SHRINKAGE = 8
_SMOOTHING = 0.01


class Scores(NamedTuple):
    precision: float
    recall: float
    f_half: float  # F0.5, which weighs precision above recall


def held_out(same: NDArray[Any], rng: np.random.Generator) -> NDArray[np.bool_]:
    """Marks a third of the pairs of each label as held out from training, to tune the threshold on."""
    is_held = np.zeros(len(same), dtype=np.bool_)
    for kind in (same, ~same):
        is_held[rng.permutation(np.flatnonzero(kind))[::3]] = True
    return is_held


def train(matrix: Vectors, pairs: EmbeddedPairs, epochs: int, rng: np.random.Generator) -> Vectors:
    """Returns the trained matrix. `matrix` must be square, so compress only after training."""
    matrix, anchor = matrix.copy(), _anchor(pairs)
    for _ in range(epochs):
        order = rng.permutation(len(pairs.same))
        for start in range(0, len(order), _BATCH):
            _, gradient = loss_and_gradient(matrix, pairs.select(order[start : start + _BATCH]))
            matrix -= _LEARNING_RATE * gradient + _DECAY * (matrix - anchor)
    return matrix


def _anchor(pairs: EmbeddedPairs) -> Vectors:
    """Returns the identity matrix, slightly shrunk in the directions in which paraphrases differ most."""
    differences = (pairs.a - pairs.b)[pairs.same]
    variances, directions = np.linalg.eigh(differences.T @ differences)
    scales = (1 + variances / max(_ANCHOR_SHRINKAGE * variances.mean(), 1e-9)) ** -0.5
    return ((directions * scales) @ directions.T).astype(np.float32)  # type: ignore[no-any-return]


def loss_and_gradient(matrix: Vectors, batch: EmbeddedPairs) -> tuple[float, Vectors]:
    """Contrastive loss on every pair, plus ranking each paraphrase above the batch's other questions."""
    projected = [side @ matrix for side in (batch.a, batch.b)]
    lengths = [np.maximum(np.linalg.norm(side, axis=1, keepdims=True), 1e-9) for side in projected]
    a, b = (side / length for side, length in zip(projected, lengths, strict=True))
    cosines, count = a @ b.T, len(a)

    excess = np.where(batch.same, cosines.diagonal() - 1, np.maximum(cosines.diagonal() - 1 + _MARGIN, 0))
    loss = float((excess**2).mean())
    slopes = np.diag(2 * excess / count)  # the loss's derivative by each cosine

    rows = np.flatnonzero(batch.same)
    if len(rows):
        chances = np.exp(_RANKING_SCALE * (cosines[rows] - 1))
        chances /= chances.sum(axis=1, keepdims=True)
        loss -= _RANKING_WEIGHT * float(np.log(chances[np.arange(len(rows)), rows]).mean())
        chances[np.arange(len(rows)), rows] -= 1
        slopes[rows] += _RANKING_WEIGHT * _RANKING_SCALE * chances / len(rows)

    gradient = np.zeros_like(matrix)
    for inputs, unit, length, pull in (
        (batch.a, a, lengths[0], slopes @ b),
        (batch.b, b, lengths[1], slopes.T @ a),
    ):
        gradient += inputs.T @ ((pull - unit * (pull * unit).sum(axis=1, keepdims=True)) / length)
    return loss, gradient


def scores_at(cosines: NDArray[Any], same: NDArray[Any], threshold: float) -> Scores:
    served = cosines >= threshold
    right = int((served & same).sum())
    precision, recall = right / max(int(served.sum()), 1), right / max(int(same.sum()), 1)
    return Scores(precision, recall, 1.25 * precision * recall / max(0.25 * precision + recall, 1e-9))


def best_threshold(cosines: NDArray[Any], same: NDArray[Any]) -> float:
    """Returns the threshold with the highest F0.5, on a smoothed curve so that no single pair decides."""
    thresholds = np.linspace(0, 1, 201)
    served = 1 + np.tanh((cosines - thresholds[:, None]) / (2 * _SMOOTHING))
    return float(thresholds[((served @ same) / (0.5 * same.sum() + served.sum(axis=1) + 1e-9)).argmax()])
