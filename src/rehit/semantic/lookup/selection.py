"""The rules that choose a stored question: a risk that fits the budget, with or without a judge model's
check, or a fixed similarity.
"""

from typing import NamedTuple

from rehit.semantic.embedders.base import Embedder
from rehit.semantic.guards.echoes import lacks
from rehit.semantic.guards.vetoes import veto, vetoes
from rehit.semantic.learning.evidence import Neighbours
from rehit.semantic.learning.learner import Learner
from rehit.semantic.learning.verdicts import guess
from rehit.semantic.records import Evidence, Record
from rehit.semantic.vectors import Vectors, unpacked

_TRIED = 4
_FOLLOW_UP_COSINE = 0.45  # the lowest cosine between two follow-ups without their earlier turn
_SHORT_TURN_WORDS = 20  # a longer turn would dominate the vector that it shares with the follow-up


class Choice(NamedTuple):
    record: Record
    similarity: float
    evidence: Evidence | None = None  # set if a judge model's verdicts decide


def within_budget(learner: Learner, asked: Record, vector: Vectors, budget: float) -> Choice | str:
    """Returns a question whose risk fits the budget, or the reason for a miss. Hold the tenant's lock."""
    near, candidate = learner.assess(asked, vector)
    if candidate is not None and candidate.is_servable:
        learner.risk.note_look_up(candidate.features)
    cut_off = learner.risk.cut_off(budget)
    if cut_off == 0 and budget > 0:
        return "learning"
    if near is None or candidate is None:
        return "dissimilar"
    if candidate.row is None:
        return "guarded"
    is_familiar = candidate.is_servable and candidate.cosine >= learner.risk.min_cosine
    if not is_familiar or learner.risk.risk(candidate.features) > cut_off:
        return "risky"
    return Choice(near.records[candidate.row], near.cosines[candidate.row])


def for_the_judge(embedder: Embedder, learner: Learner, asked: Record, vector: Vectors) -> Choice | str:
    """Returns the likeliest question that no firm veto rules out, or the reason for a miss. Hold the lock."""
    near = learner.neighbours(asked.context, vector)
    if near is None:
        return "dissimilar"
    first, nearest_cosine = near.records[0], near.cosines[0]
    if first.role == "complaint":
        return "guarded"
    if first.key == asked.key and first.fresh_until > asked.time:
        return Choice(first, nearest_cosine)  # the answer is this question's own, or was passed for it
    rows = [
        row
        for row, record in enumerate(near.records)
        if record.fresh_until > asked.time and not lacks(asked.with_earlier, record.echoes)
    ]
    allowed = near.select(rows) if rows else None
    candidate = learner.candidate(asked, vector, allowed)
    if allowed is None or candidate is None:
        return "guarded" if rows[:1] != [0] and learner.is_related(nearest_cosine) else "dissimilar"
    group = candidate.groups[0]
    row = allowed.groups.index(group) if candidate.row is None else candidate.row
    record = allowed.records[row]
    found = list(vetoes(asked.question, record.question, asked.earlier))
    if any(each.is_firm for each in found):
        return "guarded"
    own = learner.records.get(record.source, record)
    features = [
        guess((candidate.cosine - embedder.baseline) / (1 - embedder.baseline), bool(found)),
        *candidate.features,
        float(unpacked([own.vector])[0] @ vector),
        nearest_cosine,
        float(bool(found)),
        float(any(each.kind != "word" for each in found)),
        float(len(group) == 1),
    ]
    return Choice(record, allowed.cosines[row], Evidence(features, needs_check=not candidate.is_servable))


def above_threshold(embedder: Embedder, asked: Record, near: Neighbours, threshold: float) -> Choice | str:
    """Returns the nearest question that passes the threshold and the guards, or the reason for a miss."""
    vetoed, reason = [], "dissimilar"
    for record, group, cosine in list(zip(near.records, near.groups, near.cosines, strict=True))[:_TRIED]:
        if cosine < threshold:
            cosine = _in_context(embedder, asked, record, cosine, threshold)
        if cosine < threshold:
            continue
        if record.role == "complaint":
            return "guarded"
        if group in vetoed or veto(asked.question, record.question, asked.earlier):
            vetoed.append(group)
            reason = "guarded"
        elif record.fresh_until > asked.time:
            return Choice(record, cosine)
    return reason


def _in_context(embedder: Embedder, asked: Record, stored: Record, cosine: float, threshold: float) -> float:
    """Compares two follow-ups with the earlier turn put before each, since a follow-up says little alone.

    The shared turn raises any pair's cosine. So the threshold is higher, and the pair must also be close
    alone.
    """
    texts = (asked.earlier, asked.question, stored.question)
    min_cosine = embedder.scaled(_FOLLOW_UP_COSINE + max(0.0, threshold - 0.8) * 2)
    are_short = all(len(text.split()) <= _SHORT_TURN_WORDS for text in texts)
    if not asked.earlier or cosine < min_cosine or not are_short:
        return cosine
    one, other = embedder.embed([f"{asked.earlier} {question}" for question in texts[1:]])
    together = float(one @ other)
    return together if together >= threshold + (1 - threshold) / 4 else cosine
