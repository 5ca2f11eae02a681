"""Streams of questions whose right answers are known, and upstreams that word those answers."""

import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import DATA

OPENINGS = ("", "Sure.", "Thanks for getting in touch!", "Good question.", "I'm sorry for the trouble.",
            "Happy to help with that.", "Here is what you need to know:")  # fmt: skip
CLOSINGS = ("", "Let me know if you need anything else.", "I hope that helps!", "Have a nice day.",
            "Our support team is there if you get stuck.", "Is there anything else I can do?")  # fmt: skip
FRAMES = ("This is about {}.", "Please see our help page on {}.", "For {}, follow the steps in the app.",
          "Your question concerns {}, which we can sort out.", "We have a guide to {}.")  # fmt: skip


class Asked(NamedTuple):
    question: str
    label: str  # questions with one label have one right answer


Wording = Callable[[str, random.Random], str]


def rows(name: str) -> list[dict]:
    with (DATA / "semantic" / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def banking(order: int) -> list[Asked]:
    stream = [Asked(row["text"], row["label"]) for row in rows("banking77")]
    random.Random(order).shuffle(stream)
    return stream


def one_offs(count: int, order: int) -> list[Asked]:
    """Half are first turns of MT-Bench-101, and half PAWS sentences. Each needs an answer of its own."""
    with gzip.open(DATA / "traces" / "mt_bench_101.jsonl.gz", "rt", encoding="utf-8") as lines:
        turns = sorted({json.loads(line)["history"][0]["user"] for line in lines})
    sentences = sorted({row["a"] for row in rows("paws-pairs")})
    chance = random.Random(order)
    questions = chance.sample(turns, count // 2) + chance.sample(sentences, count - count // 2)
    chance.shuffle(questions)
    return [Asked(question, f"one-off {number}") for number, question in enumerate(questions)]


def fixed(label: str, chance: random.Random) -> str:
    return f"Here is our answer about {_in_words(label)}."


def framed(label: str, chance: random.Random) -> str:
    """The label's few words are all that tells two answers apart; the rest is random."""
    return _padded(chance.choice(FRAMES).format(_in_words(label)), chance)


def reworded() -> Wording:
    """One of three model-written wordings, between a random opening and closing."""
    labels = sorted({row["label"] for row in rows("banking77")}, key=str.lower)
    lines = Path(__file__).with_name("answers.txt").read_text(encoding="utf-8").splitlines()[1:]
    wordings = {label: line.split("|") for label, line in zip(labels, lines, strict=True)}
    return lambda label, chance: _padded(chance.choice(wordings.get(label, [f"It is {label}."])), chance)


def _in_words(label: str) -> str:
    return label.replace("_", " ").rstrip("?").lower()


def _padded(core: str, chance: random.Random) -> str:
    return f"{chance.choice(OPENINGS)} {core} {chance.choice(CLOSINGS)}".strip()
