"""What blending gains in time, and how far it strays from a full prefill, over shuffled chunks."""

import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.engine.common import MODEL, THREADS, best_of, passage, seconds_of
from benchmarks.report import table, verdict
from rehit.core.entry import Scope
from rehit.engine import Engine
from rehit.engine.prompts import RECOMPUTE
from rehit.engine.runtime import Runtime
from tests.engine.models import mean_kl, run

SHARES = (0, RECOMPUTE, 1)
_FACTS = ("secret code", "room number", "ticket price", "flight altitude")
_SETS, _CHUNK_TOKENS, _ANSWER_TOKENS = 4, 400, 16


class Question(NamedTuple):
    opening: list[int]
    chunks: list[list[int]]
    asking: list[int]
    code: str

    @property
    def token_ids(self) -> list[int]:
        return list(itertools.chain(self.opening, *self.chunks, self.asking))


class Answer(NamedTuple):
    is_right: bool
    is_same: bool = True  # as full prefill's, in every token
    kl: float = 0.0


def _questions(encode: Callable[[str], list[int]]) -> Iterator[Question]:
    """Each set has four chunks with a number in each. Every one is asked for, in a new order of the chunks."""
    chance, opening = random.Random(0), encode("Read these passages.\n\n")
    for number in range(_SETS):
        codes, chunks = {fact: str(chance.randrange(1000, 10_000)) for fact in _FACTS}, []
        for index, (fact, code) in enumerate(codes.items()):
            text, depth = passage(_CHUNK_TOKENS, 4 * number + index), chance.randrange(_CHUNK_TOKENS)
            chunks.append(
                text[:depth] + encode(f"\n\nThe {fact} is {code}.\n\n") + text[depth:] + encode("\n\n")
            )
        for fact, code in codes.items():
            chance.shuffle(chunks)
            yield Question(opening, list(chunks), encode(f"What is the {fact}? The {fact} is"), code)


def _first_token_seconds(engine: Engine, question: Question) -> dict[str, float]:
    tenants = map(str, itertools.count())  # a new tenant starts cold
    blend = partial(engine.blend, question.opening, question.chunks, question.asking, 1)
    blend(recompute=0)
    contenders = {str(share): partial(seconds_of, blend, recompute=share) for share in SHARES}
    contenders["full"] = lambda: seconds_of(engine.generate, question.token_ids, 1, tenant=next(tenants))
    return best_of(3, contenders)


def _answers(runtime: Runtime, question: Question) -> list[Answer]:
    """Full prefill's, and then one for each share."""
    ask = partial(run, runtime, question.token_ids, temperature=0, max_tokens=_ANSWER_TOKENS)
    cuts = tuple(itertools.accumulate(map(len, [question.opening, *question.chunks])))
    full = ask(scope=Scope("full"))
    answers = [Answer(question.code in runtime.vocabulary.decode(full.token_ids()))]
    for share in SHARES:
        blend = {"cuts": cuts, "recompute": share}
        free = ask(blend=blend)
        is_same = free.token_ids() == full.token_ids()
        led = free if is_same else ask(blend=blend, forced=full.token_ids())
        is_right = question.code in runtime.vocabulary.decode(free.token_ids())
        answers.append(Answer(is_right, is_same, mean_kl(full.logits, led.logits)))
    return answers


def markdown() -> str:
    with Engine(MODEL, threads=THREADS) as engine:
        questions = list(_questions(engine._runtime.vocabulary.encode))
        seconds = _first_token_seconds(engine, questions[0])
        answers = np.array([_answers(engine._runtime, question) for question in questions])
    right, same, kl = answers.T  # each [full prefill and each share, question]
    names = {"full": "Full prefill"} | {str(share): f"{share:.0%} recomputed" for share in SHARES}
    rows = [
        (
            title,
            f"{seconds[name]:.2f} s",
            f"{right[row].sum():.0f}",
            f"{same[row].sum():.0f}",
            f"{kl[row].mean():.2g}",
        )
        for row, (name, title) in enumerate(names.items())
    ]
    full_right, _, blended_right, _ = right
    sooner, kept = (
        seconds["full"] / seconds[str(RECOMPUTE)],
        blended_right @ full_right / max(full_right.sum(), 1),
    )
    is_equal = bool(same[-1].all())
    targets = [
        ("First token sooner", f"{sooner:.2f} ×", f"2.2 ×, {verdict(sooner >= 2.2)}"),
        ("Full prefill's right answers that it also gives", f"{kept:.0%}", f"90%, {verdict(kept >= 0.9)}"),
        (
            "Tokens with everything recomputed",
            "equal" if is_equal else "different",
            f"equal, {verdict(is_equal)}",
        ),
    ]
    header = ("", "First token", f"Right, of {len(questions)}", "Every token as full prefill's", "Mean KL")
    return f"""
{table((f"Blending, {RECOMPUTE:.0%} recomputed", "Figure", "Target"), targets)}

{table(header, rows)}

{MODEL} runs on the numba back end, over four cached chunks of about {_CHUNK_TOKENS} tokens in a shuffled
order. Each chunk hides one number, and each question asks for one. That needs no attention from one chunk to another,
so right answers say little about what recomputing restores. KL does: it is from full prefill's distribution, at each of
the {_ANSWER_TOKENS} tokens of its greedy answer. Times are the best of three.
"""
