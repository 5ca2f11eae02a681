"""The exact (Clopper–Pearson) interval of an error rate."""

import math

_TAIL = 0.025


def error_interval(wrong: int, total: int) -> tuple[float, float]:
    """The rates that `wrong` errors in `total` audits leave plausible, at 95% confidence."""
    low = 0.0 if wrong == 0 else 1 - _upper_bound(total - wrong, total)
    return low, _upper_bound(wrong, total)


def _upper_bound(wrong: int, total: int) -> float:
    if wrong >= total:
        return 1.0
    low, high = wrong / total, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if _at_most(wrong, total, middle) > _TAIL else (low, middle)
    return high


def _at_most(wrong: int, total: int, rate: float) -> float:
    """The binomial's lower tail for a rate above the observed one, where the terms fall away quickly."""
    ways = math.lgamma(total + 1) - math.lgamma(wrong + 1) - math.lgamma(total - wrong + 1)
    term = chance = math.exp(ways + wrong * math.log(rate) + (total - wrong) * math.log1p(-rate))
    for count in range(wrong, 0, -1):
        term *= count / (total - count + 1) * (1 - rate) / rate
        chance += term
        if term <= chance * 1e-9:
            break
    return chance
