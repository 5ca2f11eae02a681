"""A logistic model of "this hit would be wrong", and the cut-off at which hits fit a budget.

Every miss with a candidate is a label, since the upstream's answer shows whether the candidate was right.
Audits label the look-ups that would otherwise always be served.
"""

import math
import operator
from collections import deque
from typing import NamedTuple

import numpy as np

from rehit.core.bounded import BoundedMap
from rehit.semantic.vectors import Numbers

MAX_LABELS = 3000
MIN_LABELS = 30

_MAX_LOOK_UPS = 1000
_REFIT_EVERY = 15  # the fewest new labels between two fits
_ROOM = 0.0034  # a margin for chance: a budget of 1% aims at 0.75%, and one of 2% at 1.7%
_DOUBT = 0.4  # errors assumed beyond those seen, so a tighter budget takes more labels
_WORST_HIT = 4  # no single hit may have a risk above this multiple of the budget
_RECENT_LABELS = 60


class Label(NamedTuple):
    features: list[float]
    is_wrong: bool
    is_servable: bool  # the candidate passed every check except the one on its risk


class RiskModel:
    """Predicts the chance that a hit is wrong, and finds the highest risk that an error budget allows."""

    def __init__(self) -> None:
        self.labels = BoundedMap[str, Label](MAX_LABELS)  # by question, oldest first
        self.min_cosine = 1.0  # too few right candidates were seen below this cosine to serve any
        self._look_ups: deque[list[float]] = deque(maxlen=_MAX_LOOK_UPS)
        self._weights: list[float] = []
        self._bias = 0.0
        self._risks: Numbers = np.empty(0)  # the risks of recent look-ups, ascending
        self._errors: Numbers = np.empty(0)  # the expected error rate with each risk as the cut-off
        self._cut_offs = BoundedMap[float, float](100)  # by budget
        self._changes = 0

    def note_look_up(self, features: list[float], count: int = 1) -> None:
        self._look_ups.extend([features] * min(count, _MAX_LOOK_UPS // 10))

    def add(self, key: str, label: Label, is_surprise: bool = False) -> None:
        self.labels[key] = label
        self._changes += MAX_LABELS if is_surprise else 1

    def remove(self, key: str, is_purge: bool) -> None:
        if self.labels.pop(key, None) is not None:
            self._changes += MAX_LABELS if is_purge else 1

    def risk(self, features: list[float]) -> float:
        if not self._weights:
            return 1.0
        score = self._bias + sum(map(operator.mul, self._weights, features))
        return 1 / (1 + math.exp(min(-score, 50)))

    def cut_off(self, budget: float) -> float:
        """The highest risk that may be served; 0 while the labels cannot support this budget."""
        if self._changes >= _REFIT_EVERY + len(self.labels) // 80:
            self._refit()
        if budget not in self._cut_offs:
            aim = budget * budget / (budget + _ROOM)
            fits = (self._errors <= aim) & (self._risks <= _WORST_HIT * budget)
            self._cut_offs[budget] = float(self._risks[fits].max(initial=0.0))
        return self._cut_offs[budget]

    def _refit(self) -> None:
        self._changes, self._weights = 0, []
        self._cut_offs.clear()
        self._risks = self._errors = np.empty(0)
        if len(self.labels) < MIN_LABELS or not self._look_ups:
            return
        features, is_wrong, is_servable = map(np.array, zip(*self.labels.values(), strict=True))
        if is_wrong.all():
            return
        weights, self._bias = fit_logistic(features, is_wrong)
        self._weights = weights.tolist()
        self.min_cosine = float(np.quantile(features[~is_wrong, 0], 0.02))
        self._risks = np.sort(logistic(np.array(self._look_ups) @ weights + self._bias))
        predicted = logistic(features[is_servable] @ weights + self._bias)
        modelled = np.cumsum(self._risks) / np.arange(1, len(self._risks) + 1)
        self._errors = modelled + _unmodelled(predicted, is_wrong[is_servable], self._risks)


def _unmodelled(predicted: Numbers, is_wrong: Numbers, cut_offs: Numbers) -> Numbers:
    """Returns, for each cut-off, how far the observed error rate exceeds the predicted rate."""
    order = np.argsort(predicted)
    counts = np.searchsorted(predicted[order], cut_offs, side="right")
    surplus = np.concatenate([[0], np.cumsum((is_wrong - predicted)[order])])[counts]
    excess = (np.maximum(surplus, 0) + _DOUBT) / np.maximum(counts, 1e-9)
    # A change in the traffic or the answers shows in the latest labels long before it moves the total.
    for rows in np.array_split(np.arange(len(cut_offs)), min(10, len(cut_offs))):
        latest = np.flatnonzero(predicted <= cut_offs[rows[-1]])[-_RECENT_LABELS:]
        expected = predicted[latest].sum()
        surprise = is_wrong[latest].sum() - expected - 1 - np.sqrt(expected)
        excess[rows] = np.maximum(excess[rows], surprise / _RECENT_LABELS)
    return excess  # type: ignore[no-any-return]


def logistic(scores: Numbers) -> Numbers:
    return 1 / (1 + np.exp(-np.clip(scores, -50, 50)))  # type: ignore[no-any-return]


def fit_logistic(
    features: Numbers,
    outcomes: Numbers,
    offsets: Numbers | float = 0.0,
    ridge: float = 1.0,
    bias_ridge: float = 0.1,
) -> tuple[Numbers, float]:
    """Weights and bias by Newton's method, with a ridge on the standardised features."""
    mean, spread = features.mean(axis=0), np.maximum(features.std(axis=0), 0.01)
    design = np.column_stack([(features - mean) / spread, np.ones(len(features))])
    penalty = np.diag([*np.full(len(mean), ridge), bias_ridge])
    weights = np.zeros(len(penalty))
    for _ in range(20):
        chances = logistic(design @ weights + offsets)
        curvature = (design.T * (chances * (1 - chances))) @ design + penalty
        step = np.linalg.solve(curvature, design.T @ (chances - outcomes) + penalty @ weights)
        weights -= step / max(
            1, np.abs(step).max() / 2
        )  # a full step can overshoot when the offsets are far off
        if np.abs(step).max() < 0.02:
            break
    return weights[:-1] / spread, float(weights[-1] - weights[:-1] @ (mean / spread))
