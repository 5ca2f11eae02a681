"""Each eviction policy against LRU: on the Mooncake traces, and on answers of very different cost."""

import random
import tempfile
from itertools import accumulate
from typing import NamedTuple

from benchmarks.report import DATA, table, verdict, write_section
from rehit.core.entry import FOREVER, Entry, Layer
from rehit.core.eviction.registry import policy_names
from rehit.core.keys import derive_key
from rehit.replay.analysis import ReplayOptions, replay
from rehit.replay.report import Report
from rehit.replay.tables import curve_table
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

BLOCKS = (2000, 5000, 10_000, 20_000)
PUBLISHED = {"conversation": (0.3664, 0.112), "synthetic": (0.6396, 0.279)}  # the ceiling, and LRU at 5,000
NUM_REQUESTS, NUM_ANSWERS, ANSWERS_HELD, ANSWER_BYTES = 60_000, 20_000, 2000, 800


class Target(NamedTuple):
    what: str
    wanted: str
    measured: str
    is_met: bool


def hit_rate(report: Report, policy: str, capacity: int) -> float:
    return next(run.hit_rate for run in report.runs if (run.policy, run.capacity) == (policy, capacity))


def trace_targets(reports: dict[str, Report]) -> list[Target]:
    targets, gains = [], {}
    for name, report in reports.items():
        (ceiling, lru), found = PUBLISHED[name], hit_rate(report, "lru", 5000)
        targets += [
            Target(
                f"Ceiling, {name}",
                f"{ceiling:.2%}",
                f"{report.ceiling:.2%}",
                round(report.ceiling, 4) == ceiling,
            ),
            Target(
                f"LRU at 5,000 blocks, {name}", f"about {lru:.1%}", f"{found:.2%}", abs(found - lru) < 0.001
            ),
        ]
        gains |= {
            (name, size): hit_rate(report, "auto", size) / hit_rate(report, "lru", size) for size in BLOCKS
        }
    gain, worst = gains["conversation", 5000], min(gains.values())
    return [
        *targets,
        Target("`auto` ÷ LRU at 5,000 blocks, conversation", "≥ 1.3", f"{gain:.2f}", gain >= 1.3),
        Target("`auto` ÷ LRU at its worst, both traces", "≥ 0.96", f"{worst:.2f}", worst >= 0.96),
    ]


def money_saved(place: str, policy: str) -> float:
    """As a share of what the requests would have cost, through a real store."""
    rng = random.Random(7)
    costs = [0.001 * 100 ** rng.random() for _ in range(NUM_ANSWERS)]
    weights = list(accumulate((rank + 1) ** -0.8 for rank in range(NUM_ANSWERS)))
    asked = rng.choices(range(NUM_ANSWERS), cum_weights=weights, k=NUM_REQUESTS)
    lasting = {
        "layer": Layer.ANSWER,
        "value": bytes(ANSWER_BYTES),
        "fresh_until": FOREVER,
        "keep_until": FOREVER,
    }
    max_bytes = ANSWERS_HELD * Entry(key="", created_at=0, **lasting).size
    saved = 0.0
    with open_store(place, StoreOptions(max_bytes=max_bytes, memory_bytes=0, eviction=policy)) as store:
        for count, number in enumerate(asked):
            key = derive_key(Layer.ANSWER, "", "", str(number))
            if store.get(key):
                saved += costs[number]
            else:
                store.put(Entry(key=key, created_at=store.clock(), cost=costs[number], **lasting))
            if count % 50 == 0:
                store.flush()  # or writes that wait in memory would add to the store's room
    return saved / sum(costs[number] for number in asked)


def main() -> None:
    reports = {
        name: replay([DATA / "traces" / f"mooncake_{name}.jsonl.gz"], ReplayOptions(capacities=BLOCKS))
        for name in PUBLISHED
    }
    targets, savings = trace_targets(reports), {}
    for store in ("memory", "SQLite"):
        for policy in policy_names():
            with tempfile.TemporaryDirectory() as folder:
                savings[store, policy] = money_saved("memory" if store == "memory" else folder, policy)
        gain = savings[store, "auto"] / savings[store, "lru"]
        targets.append(
            Target(f"`auto` ÷ LRU in money saved, {store} store", "≥ 1.2", f"{gain:.2f}", gain >= 1.2)
        )
    parts = [
        table(
            ["Figure", "Target", "Measured", ""],
            [(*target[:3], verdict(target.is_met)) for target in targets],
        ),
        "The traces are Mooncake's (Qin et al., FAST 2025), run by `rehit replay` from an empty cache. A hit is a "
        "512-token block in a request's unbroken leading run of held blocks. The design of the learned policy's "
        "page groups was chosen with these two traces in view; its weights are learned anew in every run.",
    ]
    for name, report in reports.items():
        parts += [f"Hit rate on the {name} trace:", table(*curve_table(report.layers[0].curves))]
    parts += [
        f"Share of money saved on {NUM_REQUESTS:,} requests drawn at Zipf 0.8 from {NUM_ANSWERS:,} answers, whose "
        f"costs are log-uniform over 100 ×, in a real store with room for {ANSWERS_HELD:,} and no memory tier:",
        table(
            ["Store", *policy_names()],
            [
                (store, *(f"{savings[store, name]:.1%}" for name in policy_names()))
                for store in ("memory", "SQLite")
            ],
        ),
    ]
    write_section("policies", "Eviction policies", "\n\n".join(parts))
