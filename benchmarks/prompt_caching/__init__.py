"""What `--prompt-caching auto` saves and costs, by the provider's documented rules."""

import asyncio

from benchmarks.prompt_caching import traffic
from benchmarks.report import table, verdict, write_section

# A name, the traffic, the seconds between its calls, and the highest cost that meets the target.
CASES = [
    ("A 20-turn chat over a document", traffic.chat, 30, 0.25),
    ("Traffic that never repeats", traffic.one_offs, 2, 1.02),
    ("30 such chats at once", traffic.chats_at_once, 1, None),
    ("The same chat with 10 minutes between turns", traffic.chat, 600, None),
    ("20 separate questions about one document", traffic.questions, 30, None),
    ("200 chats that all end after two turns", traffic.pairs, 2, None),
]
METHOD = """
Input cost against sending the same requests with no breakpoints. The real planner runs in front of a mock
that applies Anthropic's documented rules: reads at 0.1 times the input price, writes at 1.25 times (2 for an
hour), four breakpoints, a look-back of 20 blocks, a minimum of 1,024 tokens. The document has 10,000 tokens,
each question and each answer 100, and a token is four characters. Every row starts with nothing learned.
No real provider was called.
"""


def main():
    rows = []
    for name, bodies, gap_seconds, limit in CASES:
        ours = asyncio.run(traffic.relative_cost(bodies(), gap_seconds))
        always = asyncio.run(traffic.relative_cost(traffic.always_marked(bodies()), gap_seconds))
        target = f"≤ {limit - 1:+.0%}: {verdict(ours <= limit)}" if limit else ""
        rows.append((name, f"{ours - 1:+.1%}", f"{always - 1:+.1%}", target))
    header = ("Traffic", "`auto`", "A breakpoint at the end of every prompt", "Target")
    write_section("prompt_caching", "Provider prompt caching", f"{table(header, rows)}\n{METHOD}")
