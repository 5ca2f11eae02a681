"""The benchmark's measurements. Each returns JSON values, so that one can be repeated without the rest."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from benchmarks.semantic import judging, look_up, rivals, through_gateway
from benchmarks.semantic.in_process import Tally, remembering, simulate
from benchmarks.semantic.traffic import STREAMS, SWITCHED, banking
from tests.semantic.simulation import Simulation

ORDERS = 5


def _in_parallel(function, tasks):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(min(os.cpu_count(), 8), get_context("spawn")) as processes:
        return list(processes.map(function, *zip(*tasks, strict=True)))


@cache
def _embedder():
    with remembering() as embedder:
        return embedder


def run(name, order, is_served=False):
    """One stream from cold. Only what follows the change of topic counts in `switch`."""
    stream = STREAMS[name](order)
    simulation = Simulation(stream, can_judge=name != "banking77", seed=order)
    if is_served:
        outcomes, stats = through_gateway.replay(stream, simulation)
    else:
        outcomes, stats = simulate(stream, simulation, _embedder(), seed=order)
    hits = [place for place, outcome in enumerate(outcomes, 1) if outcome is not None]
    return {
        "tally": Tally.of(outcomes[-SWITCHED:] if name == "switch" else outcomes),
        "first_hit": hits[0] if hits else None,
        "calls_a_hit": simulation.judge_calls / len(hits) if hits else None,
        "extra_calls": max(simulation.judge_calls - 1.4 * len(hits), 0) / len(stream),
        "waited": stats["waited_share"],
        "audited": [stats["audited_error"], *stats["audited_error_interval"]],
    }


def orders():
    with remembering() as embedder:
        for stream in STREAMS.values():
            embedder.embed([asked.question for asked in stream(0)])
    runs = iter(_in_parallel(run, [(name, order) for name in STREAMS for order in range(ORDERS)]))
    return {name: [next(runs) for _ in range(ORDERS)] for name in STREAMS}


def served():
    return dict(zip(STREAMS, _in_parallel(run, [(name, 0, True) for name in STREAMS]), strict=True))


def pairs():
    with through_gateway.serving("--similarity", 0.8, "--judge", "local") as client:
        named = through_gateway.labelled_pairs().items()
        shares = {name: through_gateway.served_pairs(client, name, labelled) for name, labelled in named}
        follow_ups = through_gateway.follow_ups(client)
    return {"shares": shares, "follow_ups": follow_ups, "pinned": through_gateway.pinned_rows()}


def peers():
    questions, labels, *_ = zip(*banking(0), strict=True)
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
