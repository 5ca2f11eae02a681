"""The local judge's two error rates, on answers that a model really gave."""

from benchmarks.semantic.sampling import sample_answers
from benchmarks.semantic.traffic import rows
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.judging.local import LocalJudge


def measure(embedder: Embedder) -> dict[str, list[int]]:
    """For each kind of pair, how many the judge got wrong and how many there are."""
    pairs, judge = rows("near-misses"), LocalJudge(embedder)
    answers = sample_answers([pair[side] for side in "aab" for pair in pairs])
    first, again, other = (
        answers[start : start + len(pairs)] for start in range(0, len(answers), len(pairs))
    )
    look_alikes = [(a, b) for a, b, pair in zip(first, other, pairs, strict=True) if not pair["same"]]
    errors = {
        "Called different: two answers to one question": [
            not judge.same(*both) for both in zip(first, again, strict=True)
        ],
        "Called the same: answers to look-alike questions": [judge.same(*both) for both in look_alikes],
        "Called the same: answers to unrelated questions": [
            judge.same(answer, again[place - 7]) for place, answer in enumerate(first)
        ],
    }
    return {kind: [sum(wrong), len(wrong)] for kind, wrong in errors.items()}
