"""The benchmark's measurements. Each returns JSON values, so that one can be repeated without the rest."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from benchmarks.semantic import judging, look_up, rivals, through_gateway
from benchmarks.semantic.in_process import Tally, answer_to, remembering, simulate
from benchmarks.semantic.traffic import banking, fixed, framed, one_offs, reworded
from rehit.semantic.options import SemanticOptions

ROWS = (("fixed", 0.01), ("fixed", 0.02), ("fixed", 0.05), ("reworded", 0.02), ("framed", 0.02))
SERVED_ROWS = ROWS[:4]
ORDERS = {"fixed": 20, "reworded": 3, "framed": 3}
DRIFT_ROW, ONE_OFFS = ("fixed", 0.05), 2000


def _wording(name):
    return {"fixed": fixed, "framed": framed, "reworded": reworded()}[name]


def _in_parallel(function, tasks):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(min(os.cpu_count(), 8), get_context("spawn")) as processes:
        return list(processes.map(function, *zip(*tasks, strict=True)))


@cache
def _embedder():
    with remembering() as embedder:
        return embedder


def _simulated(wording, budget, order):
    options = SemanticOptions(enabled=True, max_error=budget, seed=order)
    return Tally.of(simulate(banking(order), _wording(wording), _embedder(), options))


def _served(wording, budget):
    stream = banking(0)
    afterwards = one_offs(ONE_OFFS, 0) if (wording, budget) == DRIFT_ROW else []
    outcomes, stats = through_gateway.replay(stream + afterwards, _wording(wording), budget)
    tallies = Tally.of(outcomes[: len(stream)]), Tally.of(outcomes[len(stream) :])
    return [*tallies, stats["audited_error"], stats["audited_error_interval"]]


def orders():
    with remembering() as embedder:
        embedder.embed([asked.question for asked in banking(0)])
        for wording in map(_wording, ORDERS):
            embedder.embed([answer_to(asked, wording) for asked in banking(0)])
    tasks = [(*row, order) for row in reversed(ROWS) for order in range(ORDERS[row[0]])]
    tallies = _in_parallel(_simulated, tasks)
    return [[tally for task, tally in zip(tasks, tallies, strict=True) if task[:2] == row] for row in ROWS]


def served():
    return _in_parallel(_served, SERVED_ROWS[::-1])[::-1]


def pairs():
    with through_gateway.serving("--similarity", 0.8) as client:
        named = through_gateway.labelled_pairs().items()
        shares = {name: through_gateway.served_pairs(client, name, labelled) for name, labelled in named}
        return {"shares": shares, "follow_ups": through_gateway.follow_ups(client)}


def peers():
    questions, labels = zip(*banking(0), strict=True)
    with remembering() as embedder:
        vectors = embedder.embed(questions)
    cosines = vectors @ vectors.T
    thresholds = [step / 100 for step in (70, 75, *range(78, 100))]
    deltas = (0.0003, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1)
    return {
        "GPTCache, its defaults": [Tally.of(rivals.gptcache(vectors, labels))],
        "Cosine threshold": [Tally.of(rivals.threshold(cosines, labels, least)) for least in thresholds],
        "vCache's rule": [Tally.of(rivals.vcache(cosines, labels, delta)) for delta in deltas],
    }


def speed():
    with remembering() as embedder:
        return look_up.measure(embedder)


def judge():
    with remembering() as embedder:
        return judging.measure(embedder)


PARTS = {part.__name__: part for part in (speed, judge, pairs, peers, served, orders)}
