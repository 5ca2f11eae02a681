"""Each eviction policy against LRU: on the Mooncake traces, and on answers of very different cost."""

import random
import tempfile
from itertools import accumulate

from benchmarks.report import DATA, at_least, check, table, write_section
from rehit.core.entry import FOREVER, Entry, Layer
from rehit.core.eviction.registry import policy_names
from rehit.core.keys import derive_key
from rehit.replay.analysis import ReplayOptions, replay
from rehit.replay.report import Report
from rehit.replay.tables import curve_table
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

BLOCKS = (2000, 5000, 10_000, 20_000)
SHOWN = ("5,000", "20,000")  # the other sizes go to the terminal only
PUBLISHED = {"conversation": (0.3664, 0.112), "synthetic": (0.6396, 0.279)}  # the ceiling, and LRU at 5,000
NUM_REQUESTS, NUM_ANSWERS, ANSWERS_HELD, ANSWER_BYTES = 60_000, 20_000, 2000, 800
METHOD = f"""
Rows with a size in blocks are hit rates of 512-token blocks, on Mooncake's traces (Qin et al., FAST 2025). The learned policy's page
groups were designed with these traces in view. Money is saved on {NUM_REQUESTS:,} requests, drawn at Zipf 0.8 from {NUM_ANSWERS:,} answers whose
costs span 100 ×, with room for {ANSWERS_HELD:,}.
"""


def hit_rate(report: Report, policy: str, capacity: int) -> float:
    return next(run.hit_rate for run in report.runs if (run.policy, run.capacity) == (policy, capacity))


def check_traces(reports: dict[str, Report]) -> None:
    gains = {}
    for name, report in reports.items():
        (ceiling, lru), found = PUBLISHED[name], hit_rate(report, "lru", 5000)
        check(
            f"Ceiling, {name}", f"{report.ceiling:.2%}", f"{ceiling:.2%}", round(report.ceiling, 4) == ceiling
        )
        check(f"LRU at 5,000 blocks, {name}", f"{found:.2%}", f"about {lru:.1%}", abs(found - lru) < 0.001)
        gains |= {
            (name, size): hit_rate(report, "auto", size) / hit_rate(report, "lru", size) for size in BLOCKS
        }
    at_least("auto ÷ LRU at 5,000 blocks, conversation", gains["conversation", 5000], 1.3)
    at_least("auto ÷ LRU at its worst, both traces", min(gains.values()), 0.96)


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
    check_traces(reports)
    rows = []
    for name, report in reports.items():
        header, curves = curve_table(report.layers[0].curves)
        print(name, table(header, curves), sep="\n")
        rows += [(f"{name.capitalize()}, {blocks}", *rates) for blocks, *rates in curves if blocks in SHOWN]
    for store in ("memory", "SQLite"):
        savings = {}
        for policy in policy_names():
            with tempfile.TemporaryDirectory() as folder:
                savings[policy] = money_saved("memory" if store == "memory" else folder, policy)
        at_least(f"auto ÷ LRU in money saved, {store} store", savings["auto"] / savings["lru"], 1.2)
        rows.append(
            (f"Money, {store}", *(f"{savings[name]:.1%}" if name in savings else "" for name in header[1:]))
        )
    write_section("policies", "Eviction policies", f"{table(['', *header[1:]], rows)}\n{METHOD}")
