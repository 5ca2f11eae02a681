"""What blending gains in time, and how far it strays from a full prefill, over shuffled chunks."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.engine.common import MODEL, THREADS, best_of, passage, seconds_of
from benchmarks.report import at_least, check, table
from rehit.core.entry import Scope
from rehit.engine import Engine
from rehit.engine.pages.index import common_length
from rehit.engine.prompts import RECOMPUTE
from rehit.engine.runtime import Runtime
from tests.engine.models import mean_kl, run

_FULL = "Full prefill"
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
    """Each set has four chunks with a number in each. They are shuffled, and every number is asked for."""
    chance, opening = random.Random(0), encode("Read these passages.\n\n")
    for number in range(_SETS):
        codes, chunks = {fact: str(chance.randrange(1000, 10_000)) for fact in _FACTS}, []
        for index, (fact, code) in enumerate(codes.items()):
            text, depth = passage(_CHUNK_TOKENS, 4 * number + index), chance.randrange(_CHUNK_TOKENS)
            chunks.append(
                text[:depth] + encode(f"\n\nThe {fact} is {code}.\n\n") + text[depth:] + encode("\n\n")
            )
        chance.shuffle(chunks)
        for fact, code in codes.items():
            yield Question(opening, chunks, encode(f"What is the {fact}? The {fact} is"), code)


def _first_token_seconds(engine: Engine, question: Question) -> dict[str, float]:
    tenants = map(str, itertools.count())  # a new tenant starts cold
    blend = partial(engine.blend, question.opening, question.chunks, question.asking, 1)
    blend(recompute=0)

    def full() -> float:
        return seconds_of(engine.generate, question.token_ids, 1, tenant=next(tenants))

    return best_of(3, {"full": full, "blended": partial(seconds_of, blend)})


def _answers(runtime: Runtime, question: Question, shares: Sequence[float]) -> Iterator[tuple[str, Answer]]:
    def has_code(token_ids: list[int]) -> bool:
        return question.code in runtime.vocabulary.decode(token_ids)

    ask = partial(run, runtime, question.token_ids, temperature=0, max_tokens=_ANSWER_TOKENS)
    cuts = tuple(itertools.accumulate(map(len, [question.opening, *question.chunks])))
    full = ask(scope=Scope("full"))
    truth = full.token_ids()
    yield _FULL, Answer(has_code(truth))
    for share in shares:
        blend = {"cuts": cuts, "recompute": share}
        led = ask(blend=blend, forced=truth)
        # Left to itself, it would have followed this far.
        num_agreed = common_length(truth, np.argmax(led.logits, axis=1).tolist())
        is_right = has_code(truth[:num_agreed]) or has_code(ask(blend=blend).token_ids())
        yield _title(share), Answer(is_right, num_agreed == len(truth), mean_kl(full.logits, led.logits))


def _title(share: float) -> str:
    return f"{share:.0%} recomputed"


def measure() -> dict:
    answers: dict[str, list[Answer]] = defaultdict(list)
    with Engine(MODEL, threads=THREADS) as engine:
        questions = list(_questions(engine._runtime.vocabulary.encode))
        seconds = _first_token_seconds(engine, questions[0])
        for index, question in enumerate(questions):
            shares = (0, RECOMPUTE) if index % len(_FACTS) else (0, RECOMPUTE, 1)
            for title, answer in _answers(engine._runtime, question, shares):
                answers[title].append(answer)
    rows = []
    for title, given in answers.items():
        right, same, kl = zip(*given, strict=True)
        rows.append((title, len(given), sum(right), sum(same), float(np.mean(kl))))
    pairs = zip(answers[_FULL], answers[_title(RECOMPUTE)], strict=True)
    kept = np.mean([blended.is_right for full, blended in pairs if full.is_right])
    return seconds | {"answers": rows, "kept": kept}


def report(found: dict) -> str:
    _, *blended, (_, count, _, same, _) = found["answers"]
    at_least("Blending's first token, times sooner", found["full"] / found["blended"], 2.2)
    at_least("Full prefill's right answers that blending gives too", found["kept"], 0.9, ".0%")
    check("Answers as full prefill's, with everything recomputed", f"{same} of {count}", "all", same == count)
    rows = [
        (title, f"{right}/{count}", f"{same}/{count}", f"{kl:.2g}")
        for title, count, right, same, kl in blended
    ]
    return f"""
**Blending.** Over four shuffled cached chunks of about {_CHUNK_TOKENS} tokens, with {_title(RECOMPUTE)}, the first token takes {found["blended"]:.2f} s
against a full prefill's {found["full"]:.2f} s. Each question asks for a number in one chunk, so KL says more than right answers do.

{table(("", "Right", "Same as full prefill", "Mean KL"), rows)}
"""
