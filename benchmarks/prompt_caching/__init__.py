"""What `--prompt-caching auto` saves and costs, by the provider's documented rules."""

import asyncio

from benchmarks.prompt_caching import traffic
from benchmarks.report import at_most, table, write_section

# A name, the traffic, the seconds between its calls, and the highest cost that meets the target.
CASES = [
    ("A 20-turn chat over a document", traffic.chat, 30, 0.25),
    ("The same with 10 minutes between turns", traffic.chat, 600, None),
    ("20 questions about one document", traffic.questions, 30, None),
    ("200 two-turn chats", traffic.pairs, 2, None),
    ("30 chats at once", traffic.chats_at_once, 1, None),
    ("Traffic that never repeats", traffic.one_offs, 2, 1.02),
]
METHOD = """
Cost is compared with sending no breakpoints. The real planner starts cold, in front of a mock that applies Anthropic's documented
rules and prices. The document has 10,000 tokens, and each question and answer 100. No real provider was called.
"""


def main():
    rows = []
    for name, bodies, gap_seconds, limit in CASES:
        ours = asyncio.run(traffic.relative_cost(bodies(), gap_seconds))
        always = asyncio.run(traffic.relative_cost(traffic.always_marked(bodies()), gap_seconds))
        if limit:
            at_most(f"Input cost, {name}", ours - 1, limit - 1, "+.1%")
        rows.append((name, f"{ours - 1:+.1%}", f"{always - 1:+.1%}"))
    header = ("Input cost", "`auto`", "A breakpoint after every prompt")
    write_section("prompt_caching", "Provider prompt caching", f"{table(header, rows)}\n{METHOD}")
