"""Streams of questions with their answers, and labels that say which questions share an answer."""

import gzip
import json
import random
from collections import Counter
from functools import partial

from benchmarks.report import DATA
from tests.semantic.simulation import Asked

SWITCHED = 2000  # the requests that follow a change of topic

_BEFORE_SWITCH = 2000


def rows(name: str) -> list[dict]:
    plain = DATA / "semantic" / f"{name}.jsonl"
    with (
        plain.open(encoding="utf-8")
        if plain.exists()
        else gzip.open(f"{plain}.gz", "rt", encoding="utf-8") as lines
    ):
        return [json.loads(line) for line in lines]


def recorded(name: str, order: int) -> list[Asked]:
    """A model's own answer to each question."""
    return _shuffled([Asked(**row) for row in rows(name)], order)


def banking(order: int) -> list[Asked]:
    """One canned text for each label."""
    topics = [(row["text"], row["label"].replace("_", " ").rstrip("?").lower()) for row in rows("banking77")]
    return _shuffled(
        [Asked(text, topic, f"Here is our answer about {topic}.") for text, topic in topics], order
    )


def few_paraphrases(order: int) -> list[Asked]:
    """One question for each label of short-answers and a second for a tenth, among first turns of MT-Bench-101."""
    seen, stream, chance = Counter(), [], random.Random(order)
    for asked in recorded("short-answers", order):
        seen[asked.label] += 1
        stream += [asked] * (seen[asked.label] == 1 or (seen[asked.label] == 2 and chance.random() < 0.1))
    with gzip.open(DATA / "traces" / "mt_bench_101.jsonl.gz", "rt", encoding="utf-8") as lines:
        turns = {turn["user"]: turn["bot"] for line in lines for turn in json.loads(line)["history"][:1]}
    return _shuffled(
        stream + [Asked(question, question, answer) for question, answer in turns.items()], order
    )


def switch(order: int) -> list[Asked]:
    """Part of short-answers, and then PAWS sentences, each with a near-duplicate that needs another answer."""
    pairs = [row for row in rows("paws-pairs") if not row["same"]]
    texts = list(dict.fromkeys(row[side] for row in pairs for side in "ab"))[:SWITCHED]
    later = [
        Asked(text, text, f"That is statement {number} in our notes.") for number, text in enumerate(texts)
    ]
    return recorded("short-answers", order)[:_BEFORE_SWITCH] + _shuffled(later, order)


def _shuffled(stream: list[Asked], order: int) -> list[Asked]:
    random.Random(order).shuffle(stream)
    return stream


STREAMS = {
    "support-answers": partial(recorded, "support-answers"),
    "short-answers": partial(recorded, "short-answers"),
    "banking77": banking,
    "few-paraphrases": few_paraphrases,
    "switch": switch,
}
