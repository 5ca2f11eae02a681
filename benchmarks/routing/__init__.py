"""Cache-aware routing beside round-robin and sglang-router."""

import asyncio
import tempfile
from pathlib import Path
from statistics import harmonic_mean, mean

from benchmarks.report import DATA, at_least, at_most, run_in_parts, table
from benchmarks.routing import engines, mooncake

TRACE = DATA / "traces" / "mooncake_conversation.jsonl.gz"
NUM_ROUNDS = 3
OURS, PEER, BASELINE = "rehit, cache-aware", "sglang-router, cache_aware", "rehit, round-robin"

ENGINES_METHOD = f"""
{engines.NUM_REPLICAS} replicas run SmolLM2-135M-Instruct. {engines.NUM_DOCUMENTS * engines.CHATS_EACH} chats of {engines.NUM_TURNS} turns share {engines.NUM_DOCUMENTS} documents of {engines.DOCUMENT_WORDS} tokens, which fit in both pools
together but not in one. Answers have {engines.ANSWER_TOKENS} tokens; longer ones shrink the gain. Figures are over {NUM_ROUNDS} orders, which differ more
than rehit does from {engines.PEER.replace("==", " ")} with its defaults.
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
    return {
        name: (harmonic_mean(run.requests_per_second for run in runs), mean(run.cached_share for run in runs))
        for name, runs in outcomes.items()
    }


def on_trace():
    requests = mooncake.read_trace(TRACE)
    return {
        policy: asyncio.run(mooncake.simulate(requests, policy))._asdict()
        for policy in ("cache-aware", "least-loaded", "round-robin")
    }


def report(found):
    for name, target in ((PEER, 1), (BASELINE, 1.9)):
        at_least(f"Requests a second ÷ {name}", found["engines"][OURS][0] / found["engines"][name][0], target)
    rows = [(name, f"{rate:.2f}", f"{share:.0%}") for name, (rate, share) in found["engines"].items()]
    text = f"{table(('Router', 'Requests/s', 'Prompt tokens reused'), rows)}\n{ENGINES_METHOD}"
    if "trace" not in found:
        return text
    aware, least, turns = found["trace"].values()
    at_least("Block hits on the trace ÷ round-robin", aware["hits"] / turns["hits"], 3)
    at_most("Requests to the busiest replica ÷ the mean", aware["busiest"], 1.3)
    return f"""{text}
On Mooncake's conversation trace, over {mooncake.NUM_REPLICAS} simulated replicas of {mooncake.BLOCKS_EACH:,} blocks, cache-aware routing gets {aware["hits"]:,} block hits,
round-robin {turns["hits"]:,} and least-loaded {least["hits"]:,}. Its busiest replica takes {aware["busiest"]:.2f} × the mean of requests.
"""


def main():
    parts = {"engines": on_engines} | ({"trace": on_trace} if TRACE.exists() else {})
    run_in_parts("routing", "Routing", parts, report)
