"""The evaluation prompts. They are made from a seed, so every method gets the same ones."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

from rehit.kv.compression.decoder import Decoder
from rehit.kv.fitting.corpus import take_samples

FACTS_PER_CONTEXT = 6
PROSE_CONTINUATION = 64
CODE_CONTINUATION = 128
ROOM_AFTER_CONTEXT = 160

_SUBJECTS = (
    "access code of the greenhouse", "serial number of the telescope", "membership number of the librarian",
    "postal code of the lighthouse", "ticket number of the violinist", "locker number of the goalkeeper",
    "licence number of the ferry", "combination of the bakery safe", "room number of the astronomer",
    "tracking number of the parcel", "badge number of the sheriff", "phone extension of the dentist",
    "catalogue number of the painting", "flight number of the ambassador", "batch number of the vaccine",
    "account number of the orchard", "registration number of the tractor", "booking reference of the wedding",
)  # fmt: skip


@dataclass(frozen=True)
class Fact:
    question: list[int]  # follows the context, and ends the user's turn
    lead: list[int]  # the answer's first words, which are given
    answer: list[int]


@dataclass(frozen=True)
class Passage:
    context: list[int]
    continuation: list[int]
    facts: tuple[Fact, ...] = ()


def prose_passages(
    decoder: Decoder, documents: Iterable[str], length: int, count: int, seed: int = 0
) -> list[Passage]:
    """Contexts of `length` tokens in a user's turn, with five-digit facts hidden at even depths."""
    before, after = decoder.chat_frame()
    passages = []
    for index, sample in enumerate(take_samples(decoder, documents, length + PROSE_CONTINUATION, count)):
        chance = random.Random(f"{seed} {index}")
        facts, sentences = [], []
        for subject in chance.sample(_SUBJECTS, FACTS_PER_CONTEXT):
            lead, value = f"The {subject} is", f" {chance.randrange(10_000, 100_000)}"
            sentences.append(decoder.encode(f" {lead}{value}."))
            said, whole = decoder.encode(lead), decoder.encode(lead + value)
            facts.append(Fact(decoder.encode(f"\n\nWhat is the {subject}?{after}"), said, whole[len(said) :]))
        opening = decoder.encode(before)
        filler = sample[:length][len(opening) + sum(map(len, sentences)) :]
        context = opening + _hide(decoder, sentences, filler)
        passages.append(Passage(context, sample[length:], tuple(facts)))
    return passages


def code_passages(decoder: Decoder, documents: Iterable[str], length: int, count: int) -> list[Passage]:
    samples = take_samples(decoder, documents, length + CODE_CONTINUATION, count, per_document=1)
    return [Passage(sample[:length], sample[length:]) for sample in samples]


def _hide(decoder: Decoder, sentences: list[list[int]], filler: list[int]) -> list[int]:
    """Insert the sentences at evenly spaced depths, each after the nearest full stop."""
    stops = [index + 1 for index, text in enumerate(decoder.spell(filler)) if text.endswith(".")]
    hidden = list(filler)
    for number in reversed(range(len(sentences))):
        goal = int(len(filler) * (number + 0.5) / len(sentences))
        place = min(stops or [goal], key=lambda stop: abs(stop - goal))
        hidden[place:place] = sentences[number]
    return hidden
