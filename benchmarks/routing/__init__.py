"""Cache-aware routing beside round-robin and sglang-router."""

import asyncio
import tempfile
from pathlib import Path
from statistics import harmonic_mean, mean

from benchmarks.report import DATA, table, verdict, write_section
from benchmarks.routing import engines, mooncake

TRACE = DATA / "traces" / "mooncake_conversation.jsonl.gz"
NUM_ROUNDS = 3
OURS, PEER, BASELINE = "rehit, cache-aware", "sglang-router, cache_aware", "rehit, round-robin"

ENGINES_METHOD = f"""
{engines.NUM_REPLICAS} replicas of `rehit serve --model` run SmolLM2-135M-Instruct with one thread and a
{engines.POOL_SIZE} pool each, which holds about 3,000 tokens, and no store behind the pool.
{engines.NUM_DOCUMENTS * engines.CHATS_EACH} chats of {engines.NUM_TURNS} turns share {engines.NUM_DOCUMENTS}
documents of {engines.DOCUMENT_WORDS} tokens, with answers of {engines.ANSWER_TOKENS} tokens, from
{engines.CONCURRENCY} clients. The documents fit in the pools together, but not in one. Every router gets
the same order of chats and new texts, so it starts cold; figures are over {NUM_ROUNDS} orders. No answer
comes from the exact cache. The peer is {engines.PEER.replace("==", " ")} with its default thresholds; the two
cache-aware routers reuse about as much, and differ by less than one order does from another.
Where every document fits in every pool, or answers are long, the gain is smaller.
"""
TRACE_METHOD = f"""
The Mooncake conversation trace (Qin et al., FAST 2025) through the real router, to {mooncake.NUM_REPLICAS}
simulated replicas that each keep {mooncake.BLOCKS_EACH:,} blocks by LRU. A request is in flight for
{mooncake.PREFILL_MS_PER_BLOCK} ms a missing block and {mooncake.DECODE_MS_PER_TOKEN} ms an output token.
Hits leave out the first block, which all requests share. A follow-up is a request that shares more than that
with an earlier one. The trace marks no turns, so the router goes by prefix and load alone.
"""


def on_engines():
    outcomes = {name: [] for name in (OURS, PEER, BASELINE)}
    engines.install_peer()
    with tempfile.TemporaryDirectory() as temporary, engines.replicas(folder := Path(temporary)) as urls:
        for order in range(NUM_ROUNDS):
            routers = {
                OURS: engines.rehit_router(folder, urls, "cache-aware"),
                PEER: engines.sglang_router(folder, urls),
                BASELINE: engines.rehit_router(folder, urls, "round-robin"),
            }
            turns = list(routers.items())
            for name, router in turns[order:] + turns[:order]:  # each goes first once
                with router as url:
                    outcomes[name].append(asyncio.run(engines.converse(url, order, texts=f"{name} {order}")))
                print(name, outcomes[name][-1], flush=True)
    rates = {name: harmonic_mean(o.requests_per_second for o in runs) for name, runs in outcomes.items()}
    gains = {name: rates[OURS] / rate for name, rate in rates.items()}
    targets = {BASELINE: 1.9, PEER: 1}
    rows = [
        (
            name,
            f"{rates[name]:.2f}",
            f"{mean(outcome.cached_share for outcome in runs):.0%}",
            f"{gains[name]:.2f} ×" if name in targets else "",
            f"≥ {targets[name]} ×: {verdict(gains[name] >= targets[name])}" if name in targets else "",
        )
        for name, runs in outcomes.items()
    ]
    header = ("Router", "Requests/s", "Prompt tokens reused", "rehit against it", "Target")
    return f"{table(header, rows)}\n{ENGINES_METHOD}"


def on_trace():
    if not TRACE.exists():
        return f"The Mooncake trace was not measured: it needs `{TRACE.name}`."
    requests = mooncake.read_trace(TRACE)
    outcomes = {
        policy: asyncio.run(mooncake.simulate(requests, policy))
        for policy in ("cache-aware", "least-loaded", "round-robin")
    }
    rows = []
    for policy, outcome in outcomes.items():
        gain = outcome.hits / outcomes["round-robin"].hits
        is_met = gain >= 3 and outcome.busiest <= 1.3
        target = f"≥ 3 × and ≤ 1.3 ×: {verdict(is_met)}" if policy == "cache-aware" else ""
        busiest = f"{outcome.busiest:.2f} × ({outcome.busiest_by_blocks:.2f} × by blocks)"
        rows.append((policy, f"{outcome.hits:,}", f"{gain:.1f} ×", busiest, f"{outcome.stayed:.0%}", target))
    header = (
        "Policy",
        "Block hits",
        "Against round-robin",
        "Busiest replica over the mean",
        "Follow-ups that stay",
        "Target",
    )
    return f"{table(header, rows)}\n{TRACE_METHOD}"


def main():
    write_section("routing", "Routing", f"{on_engines()}\n{on_trace()}")
