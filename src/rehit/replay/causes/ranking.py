"""Ranks the causes of misses by what they cost, and predicts the hit rate after each fix."""

from collections.abc import Mapping
from typing import NamedTuple

from rehit.replay.causes import fixes
from rehit.replay.causes.findings import Cause, Causes, Cost
from rehit.replay.causes.fixes import Fix
from rehit.replay.causes.model import CacheModel

_MAX_CAUSES = 20


class Observed(NamedTuple):
    """What a gateway has counted, besides the requests that its store still holds."""

    hits: int
    scale: float  # the misses that each request of the trace stands for
    costs: Mapping[Fix, Cost]


def rank(model: CacheModel, num_requests: int, notes: list[str], observed: Observed | None = None) -> Causes:
    """Causes overlap, so each is charged with the hits that it would block if the others were fixed."""
    at_first = model.hits(()).requests
    hits, scale, counted = observed or Observed(round(at_first), 1, {})
    best = model.hits(model.fixes)
    modelled = {fix: (best - model.hits(set(model.fixes) - {fix})) * scale for fix in model.fixes}
    modelled = {fix: cost for fix, cost in modelled.items() if cost.requests > 0}
    counted = {fix: cost for fix, cost in counted.items() if fix not in modelled}
    costs = {
        **model.without_settings(),
        **counted,
        **modelled,
        fixes.PREFIX: model.prefix_saving(modelled) * scale,
    }
    costs = {fix: cost for fix, cost in costs.items() if cost.requests >= 0.5}
    # Money ranks them only if it covers most of the tokens of every cause.
    by_money = all(2 * cost.unpriced_tokens <= cost.tokens for cost in costs.values())

    def weight(fix: Fix) -> tuple[float, ...]:
        return costs[fix].money * by_money, costs[fix].tokens, costs[fix].requests

    causes, applied, hit_rate = [], [], hits / num_requests if num_requests else None
    ranked, after = sorted(costs, key=weight, reverse=True)[:_MAX_CAUSES], hit_rate
    for fix in ranked:
        cost = costs[fix]
        if fix.toml and num_requests:
            applied.append(fix)
            gained = (model.hits(modelled.keys() & applied).requests - at_first) * scale
            gained += sum(counted[each].requests for each in applied if each in counted)
            after = min((hits + gained) / num_requests, 1.0)
        cause = Cause(
            kind=fix.kind,
            title=fix.title,
            detail=fix.detail,
            misses=round(cost.requests),
            tokens=max(round(cost.tokens), 0),
            money=round(cost.money, 9) if cost.money > 1e-9 else None,
            fix=fix.toml,
            hit_rate_after=after if fix.toml else None,
        )
        causes.append(cause)
    return Causes(
        requests=num_requests,
        hit_rate=hit_rate,
        hit_rate_if_fixed=after,
        causes=causes,
        fixes=fixes.as_config(ranked),
        notes=notes,
    )
