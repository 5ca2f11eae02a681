"""The engine's verdicts, and its section of the page."""

from typing import Any

from benchmarks.engine import drafting
from benchmarks.engine.common import MODEL, THREADS
from benchmarks.report import at_least, at_most, table

# A title, the part, our contender, the other, and how many times faster ours should be with AVX-512.
_SPEED_TARGETS = (
    ("Decode", "decode", "rehit", "llama.cpp f16", 1.8),
    ("Decode", "decode", "rehit", "transformers", 6),
    ("Decode, 1.7B", "large", "rehit", "llama.cpp f16", 1.3),
    ("Decode, batch 8", "batch", "rehit", "llama.cpp f16", 3.5),
    ("Decode, batch 8", "batch", "rehit", "transformers", 15),
    ("Decode, int8 weights", "decode", "rehit int8", "llama.cpp Q8_0", 1.8),
    ("Prefill", "prefill", "rehit", "llama.cpp f16", 3),
    ("First token, prefix in memory", "first_token", "memory", "cold", 20),
    ("First token, prefix on disk", "first_token", "disk", "cold", 15),
    ("int4 attention", "attention", "4-bit", "SDPA", 6),
    ("int4 attention", "attention", "4-bit", "16-bit", 1.4),
)


def _check_targets(found: dict[str, Any]) -> None:
    for title, part, ours, theirs, target in _SPEED_TARGETS:
        at_least(f"{title}, times faster than {theirs}", found[part][theirs] / found[part][ours], target)
    for (task, rates), target in zip(found["drafting"].items(), (3, 1.5, 0.97), strict=True):
        at_least(f"Drafting ÷ none, {task}", rates["rehit, drafting"] / rates["rehit"], target)
    kl, starts, sizes = found["divergence"], found["starts"], found["memory"]
    for name, target in (("default", 1e-4), ("--kv int4", 0.005)):
        at_most(f"KL, {name}", max(kl[name], kl[f"{name}, warm"]), target)
    at_most("Second start ÷ first", starts["second"] / starts["first"], 0.2)
    at_most("Peak memory of a start ÷ the checkpoint", starts["peak"], 1.3)
    at_least("Bytes a token, 16-bit ÷ int4", sizes["auto"] / sizes["int4"], 3)
    if "wasted" in sizes:
        at_most("KV memory wasted", sizes["wasted"], 0.04, ".2%")


def _speed_table(found: dict[str, Any]) -> str:
    def row(title: str, part: str, tokens: int, *contenders: str) -> list[str]:
        return [title, *(f"{tokens / found[part][name]:,.1f}" if name else "" for name in contenders)]

    rows = [
        row("Decode", "decode", 1, "rehit", "llama.cpp f16", "transformers"),
        row("Decode, int8 weights against Q8_0", "decode", 1, "rehit int8", "llama.cpp Q8_0", ""),
        row("Decode, 1.7B model", "large", 1, "rehit", "llama.cpp f16", ""),
        row("Decode, batch 8 at depth 2,000", "batch", 8, "rehit", "llama.cpp f16", "transformers"),
        row("Prefill, 2,000 tokens", "prefill", 2000, "rehit", "llama.cpp f16", ""),
    ]
    return table(("Tokens a second", "rehit", "llama.cpp f16", "transformers"), rows)


def _drafting_table(found: dict[str, Any]) -> str:
    rows = [
        (
            task.capitalize(),
            f"{rates['rehit']:.0f} / {rates['rehit, drafting']:.0f}",
            f"{rates['llama.cpp']:.0f} / {rates['llama.cpp, look-up']:.0f}",
        )
        for task, rates in found["drafting"].items()
    ]
    return table(("Tokens a second, without / with drafts", "rehit", "llama.cpp f16"), rows)


def _quality_table(found: dict[str, Any]) -> str:
    kl, sizes = found["divergence"], found["memory"]
    rows = [
        (
            title,
            f"{max(kl[name], kl[f'{name}, warm']):.2g}",
            f"{kl[peer]:.2g}" if peer else "",
            f"{sizes[kv]:,.0f}" if kv else "",
        )
        for title, name, peer, kv in (
            ("Default", "default", "llama.cpp f16", "auto"),
            ("`--weights int8`", "--weights int8", "llama.cpp Q8_0", None),
            ("`--kv int8`", "--kv int8", None, "int8"),
            ("`--kv int4`", "--kv int4", None, "int4"),
        )
    ]
    return table(("", "KL", "llama.cpp's", "KV bytes a token"), rows)


def report(found: dict[str, Any]) -> str:
    _check_targets(found)
    token, starts = found["first_token"], found["starts"]
    return f"""
{_speed_table(found)}

{MODEL.partition("/")[2]} runs on {THREADS} threads, greedily and without drafts. Contenders take turns, and each figure is the best of three to five rounds.
llama.cpp is built from llama-cpp-python {found["version"]}, with the faster of flash and plain attention. transformers has the
faster of fp32 and bf16.

With a 2,000-token prefix in memory, the first token comes in {token["memory"] * 1000:.0f} ms, {token["cold"] / token["memory"]:.0f} × sooner than cold; from SQLite it takes {token["disk"] * 1000:.0f} ms.
The 1.7B model's first start, which compiles kernels and packs weights, takes {starts["first"]:.1f} s to its first token, and the second {starts["second"]:.1f} s.
Peak memory is {starts["peak"]:.2f} × the checkpoint.

{_drafting_table(found)}

The 360M model gives ten greedy answers a task, of up to {drafting.MAX_TOKENS} tokens, with no earlier answer to draft from. The prefill is not timed.
llama.cpp drafts by llama-cpp-python's prompt look-up.

{_quality_table(found)}

KL is the mean divergence from transformers in fp32, over 128 tokens after each of three 1,000-token passages. It is the worse of a cold
and a reused prefix.
"""
