"""Federated training on Flower, measured on banking77 labels that no client has seen."""

import random
import socket
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.report import at_least, run_in_parts, table
from benchmarks.semantic.in_process import remembering
from benchmarks.semantic.traffic import rows
from rehit.semantic.calibration.training import scores_at
from rehit.semantic.federated.client import Client, take_part
from rehit.semantic.federated.server import serve
from rehit.semantic.pairs import Pair, embed_pairs

GPTCACHE_COSINE = 0.6  # its default score of 0.8 is (4 − squared distance) / 4
DUPLICATES = 0.3
CLIENTS, ROUNDS, SPLITS = 3, 4, 3
HELD_OUT_LABELS = 23
CLIENT_PAIRS, TEST_PAIRS = 2000, 4000
CANDIDATES = 100
DIMENSIONS = 128
NEAREST, OVERLAPPING = "Nearest", "Overlapping"
SIDES = (
    "GPTCache's default",
    "Best threshold in hindsight",
    "Federated",
    f"Federated, PCA to {DIMENSIONS}",
)


def make_pairs(
    questions: list[tuple[str, str]], count: int, closeness: np.ndarray, chance: random.Random
) -> list[Pair]:
    """A question with the closest of some others, until 30% of the pairs share a label."""
    wanted = {True: round(count * DUPLICATES), False: count - round(count * DUPLICATES)}
    draws = np.random.default_rng(chance.randrange(2**32))
    pairs = []
    while len(pairs) < count:
        asked, *others = draws.choice(len(questions), CANDIDATES + 1, replace=False)
        (text, label), (other, other_label) = (
            questions[asked],
            questions[others[closeness[asked, others].argmax()]],
        )
        if wanted[label == other_label]:
            wanted[label == other_label] -= 1
            pairs.append(Pair(text, other, label == other_label))
    return pairs


def word_overlap(questions: list[tuple[str, str]]) -> np.ndarray:
    numbers = defaultdict(lambda: len(numbers))
    words = [[numbers[word.strip("?.!,")] for word in text.lower().split()] for text, _ in questions]
    holds = np.zeros((len(questions), len(numbers)), dtype=np.float32)
    for row, columns in enumerate(words):
        holds[row, columns] = 1
    shared, sizes = holds @ holds.T, holds.sum(axis=1)
    return shared / (sizes[:, None] + sizes - shared)


def train_on_flower(clients: list[Client]):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(len(clients)) as threads:
        for client in clients:
            threads.submit(take_part, client, address)
        return serve(address, clients=len(clients), rounds=ROUNDS)


def measure(rule: str, split: int, embedder) -> list[tuple[float, ...]]:
    """For each of SIDES: its threshold, precision, recall and F0.5."""
    chance = random.Random(split)
    questions = [(row["text"], row["label"]) for row in rows("banking77")]
    held = set(chance.sample(sorted({label for _, label in questions}), HELD_OUT_LABELS))
    unseen, seen = ([pair for pair in questions if (pair[1] in held) == side] for side in (True, False))

    def pairs_of(share: list[tuple[str, str]], count: int) -> list[Pair]:
        vectors = embedder.embed([text for text, _ in share])
        return make_pairs(
            share, count, vectors @ vectors.T if rule == NEAREST else word_overlap(share), chance
        )

    clients = [Client(pairs_of(seen[number::CLIENTS], CLIENT_PAIRS), embedder) for number in range(CLIENTS)]
    shared = train_on_flower(clients)
    compressed = clients[0].compressed(shared, DIMENSIONS)
    test = embed_pairs(pairs_of(unseen, TEST_PAIRS), embedder)
    plain = test.cosines()
    hindsight = max(np.arange(0.3, 1, 0.005), key=lambda at: scores_at(plain, test.same, at).f_half)
    sides = [(plain, GPTCACHE_COSINE), (plain, hindsight)]
    sides += [(test.cosines(projection), projection.threshold) for projection in (shared, compressed)]
    return [(threshold, *scores_at(cosines, test.same, threshold)) for cosines, threshold in sides]


def mean_scores(rule: str) -> list[list[float]]:
    with remembering() as embedder:
        return np.mean([measure(rule, split, embedder) for split in range(SPLITS)], axis=0).tolist()


def report(found: dict) -> str:
    for rule, means in found.items():
        peer, untrained, trained, _ = 100 * np.array(means)
        at_least(f"{rule}: points of F0.5 over GPTCache's default", trained[3] - peer[3], 17)
        at_least(f"{rule}: points of precision over GPTCache's default", trained[1] - peer[1], 20)
        at_least(f"{rule}: points of F0.5 over the best untrained threshold", trained[3] - untrained[3], 0)
    rows = [
        (side, *(f"{means[number][3]:.3f}" for means in found.values())) for number, side in enumerate(SIDES)
    ]
    return f"""
{table(("F0.5", "Nearest pairs", "Pairs with most words in common"), rows)}

{CLIENTS} clients train for {ROUNDS} rounds on Flower, each on {CLIENT_PAIRS:,} banking77 pairs. Figures are means of {SPLITS} splits, each tested on {TEST_PAIRS:,}
pairs from {HELD_OUT_LABELS} unseen labels, with guards off. A pair is a question and the closest of {CANDIDATES} others, and {DUPLICATES:.0%} share a label.
GPTCache's default is its rule (cosine {GPTCACHE_COSINE}) on the same MiniLM vectors. Training gains about nothing over a good threshold.
"""


def main() -> None:
    parts = {rule.lower(): partial(mean_scores, rule) for rule in (NEAREST, OVERLAPPING)}
    run_in_parts("federated", "Federated training", parts, report)
