"""Learns from a judge model's verdicts which candidates to serve at once, to check first, or to leave.

The risk is a logistic model that starts as a guess from the cosine, so it is usable from the first request.
A checked hit is wrong only if the judge passes a wrong candidate, so it spends little of the error budget.
The rest of the budget goes to the safest candidates, which are served without a check.
"""

import math
from collections import deque

import numpy as np

from rehit.core.bounded import BoundedMap
from rehit.semantic.learning.risk import MAX_LABELS, MIN_LABELS, fit_logistic, logistic
from rehit.semantic.records import Evidence, Zone
from rehit.semantic.vectors import Numbers

NUM_FEATURES = 18

_MAX_LOOK_UPS = 300
_RIDGE = 3.0
_CHECKED_SHARE = 0.45  # of the budget, what checked hits may spend
_TOTAL_SHARE = 0.65  # the rest is room for chance
_MAX_CHECKED_RISK = 0.6  # beyond this, a hit takes too many calls
_WORST_HIT = 4  # no single hit may have a risk above this multiple of the budget
_DOUBT = 0.5  # errors assumed beyond those seen, so serving at once takes enough labels
_WINDOWS = (8, 24, 72)  # the runs of recent labels in which a change of traffic is looked for


def guess(cosine: float, is_vetoed: bool) -> float:
    """The log-odds that a candidate is wrong, before any verdict. Unrelated texts must have a cosine of 0."""
    return 12 * (0.65 - cosine) + 0.5 * is_vetoed


class VerdictModel:
    """Predicts the judge's verdict on a candidate, and sorts candidates into zones that fit a budget."""

    def __init__(self) -> None:
        self.labels = BoundedMap[str, tuple[Evidence, bool]](MAX_LABELS)  # by question; True is wrong
        self._look_ups: deque[Evidence] = deque(maxlen=_MAX_LOOK_UPS)
        self._weights, self._bias = np.eye(NUM_FEATURES)[0], 0.0
        self._safest: Numbers = np.empty(0)  # the risks of the labels that needed no check, ascending
        self._surplus: Numbers = np.zeros(1)  # among the first n of them, errors seen minus errors predicted
        self._cut_offs: dict[tuple[float, float], tuple[float, float]] = {}
        self._changes = self._unsorted = 0

    def note_look_up(self, evidence: Evidence, count: int = 1) -> None:
        self._look_ups.extend([evidence] * min(count, _MAX_LOOK_UPS // 10))
        self._unsorted += 1

    def add(self, key: str, evidence: Evidence, is_wrong: bool) -> None:
        self.labels[key] = evidence, is_wrong
        is_surprise = is_wrong and self._predicted(evidence) < 0.2
        self._changes += MAX_LABELS if is_surprise else 1

    def remove(self, key: str, is_purge: bool) -> None:
        if self.labels.pop(key, None) is not None:
            self._changes += MAX_LABELS if is_purge else 1

    def risk(self, evidence: Evidence) -> float:
        """The chance that the judge would reject the candidate."""
        if self._changes > len(self.labels) // 40:
            self._refit()
        return self._predicted(evidence)

    def zone(self, evidence: Evidence, budget: float, false_yes: float) -> Zone:
        risk = self.risk(evidence)
        if self._unsorted > len(self._look_ups) // 20:
            self._unsorted, self._cut_offs = 0, {}
        if (budget, false_yes) not in self._cut_offs:
            self._cut_offs[budget, false_yes] = self._find_cut_offs(budget, false_yes)
        serve, check = self._cut_offs[budget, false_yes]
        return "serve" if risk <= serve and not evidence.needs_check else "check" if risk <= check else "miss"

    def _predicted(self, evidence: Evidence) -> float:
        return 1 / (1 + math.exp(min(-float(self._weights @ evidence.features) - self._bias, 50)))

    def _refit(self) -> None:
        self._changes, self._cut_offs = 0, {}
        if not self.labels:
            self._weights, self._bias, self._safest = np.eye(NUM_FEATURES)[0], 0.0, np.empty(0)
            return
        evidence, verdicts = zip(*self.labels.values(), strict=True)
        (features, needs_check), is_wrong = map(np.array, zip(*evidence, strict=True)), np.array(verdicts)
        # Few labels cannot tell the features apart, so at first only the bias moves.
        ridge = _RIDGE + 300 / len(is_wrong)
        weights, bias = fit_logistic(features, is_wrong, features[:, 0], ridge, bias_ridge=0.5)
        weights[0] += 1
        scores = features @ weights + bias
        shift = _recent_shift(logistic(scores), is_wrong)
        self._weights, self._bias = weights, bias + shift
        order = np.argsort(scores[~needs_check])
        self._safest = logistic(scores + shift)[~needs_check][order]
        self._surplus = np.concatenate([[0], np.cumsum(is_wrong[~needs_check][order] - self._safest)])

    def _find_cut_offs(self, budget: float, false_yes: float) -> tuple[float, float]:
        """Returns the highest risks at which to serve at once and to check, judged by recent look-ups."""
        features, needs_check = map(np.array, zip(*self._look_ups, strict=True))
        risks = logistic(features @ self._weights + self._bias)
        order = np.argsort(risks)
        risks, needs_check = risks[order] + 1e-9, needs_check[order]
        wrong = np.minimum(risks / (1 - false_yes), 1)  # the judge's verdicts hide the errors that it passes
        passed_wrong, hits = false_yes * wrong, 1 - wrong + false_yes * wrong
        fits = np.cumsum(passed_wrong) <= _CHECKED_SHARE * budget * np.cumsum(hits)
        fits &= (risks <= _MAX_CHECKED_RISK) & (passed_wrong <= _WORST_HIT * budget * hits)
        check = float(risks[fits].max(initial=0.0))
        if len(self._safest) < MIN_LABELS:
            return 0.0, check

        spare = _TOTAL_SHARE * budget * hits[risks <= check].sum() - passed_wrong[risks <= check].sum()
        risks, extra = risks[~needs_check], (wrong - passed_wrong)[~needs_check]
        counts = np.searchsorted(self._safest, risks, side="right")
        unmodelled = (np.maximum(self._surplus[counts], 0) + _DOUBT) / np.maximum(counts, 1e-9)
        fits = np.cumsum(extra) + unmodelled * np.arange(1, len(risks) + 1) <= spare
        fits &= (risks + unmodelled <= _WORST_HIT * budget) & (risks <= check)
        return float(risks[fits].max(initial=0.0)), check


def _recent_shift(predicted: Numbers, is_wrong: Numbers) -> float:
    """Returns how far to raise the log-odds if the latest labels hold more errors than chance explains.

    A change of traffic shows in the latest labels long before it moves the weights.
    """
    shifts = [0.0]
    for window in _WINDOWS:
        risks, seen = predicted[-window:], int(is_wrong[-window:].sum())
        expected, count = float(risks.sum()), len(risks)
        if seen - expected > 0.5 + 2.5 * math.sqrt(float(risks @ (1 - risks))):
            shifts.append(math.log(seen / (count - seen + 0.5) * (count - expected) / (expected + 1e-9)))
    return max(shifts)
