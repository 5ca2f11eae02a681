"""The embedded engine beside llama.cpp and transformers.

`python -m benchmarks.engine PART…` measures only those parts, and keeps the last figures of the others.
"""

import json
from collections.abc import Sequence
from typing import Any

from benchmarks.engine import attention, drafting, quality, speed, starts
from benchmarks.engine.common import FOLDER, MODEL, THREADS
from benchmarks.engine.llama import llama_cpp, working_build
from benchmarks.report import table, verdict, write_section


def version() -> str:
    with llama_cpp() as call:
        return f"{call('version')} {working_build()[0]}"


PARTS = {
    part.__name__: part
    for part in (
        *(version, quality.divergence, quality.recall, quality.memory),
        *(speed.decode, speed.batch, speed.prefill, speed.first_token, speed.uncached, attention.attention),
        *(speed.large, drafting.drafting, starts.starts),
    )
}


def main(parts: Sequence[str] = ()) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in parts or PARTS:
        figures = PARTS[name]()
        print(name, figures, flush=True)
        (FOLDER / f"{name}.json").write_text(json.dumps(figures))
    paths = {name: FOLDER / f"{name}.json" for name in PARTS}
    if all(path.exists() for path in paths.values()):
        found = {name: json.loads(path.read_text()) for name, path in paths.items()}
        write_section("engine", "The embedded engine", _markdown(found))


def _speed_table(found: dict[str, Any]) -> str:
    def rate(batch: int) -> Any:
        return lambda seconds: f"{batch / seconds:,.0f} tokens/s"

    def duration(seconds: float) -> str:
        return f"{seconds * 1000:,.0f} ms" if seconds > 0.01 else f"{seconds * 1e6:,.0f} µs"

    comparisons = [
        ("Decode, batch 1", "decode", "rehit", "transformers", rate(1), 6),
        ("Decode, batch 1", "decode", "rehit", "llama.cpp f16", rate(1), 1.8),
        ("Decode, batch 1, 1.7B model", "large", "rehit", "llama.cpp f16", rate(1), 1.3),
        ("Decode, batch 8 at depth 2,000", "batch", "rehit", "transformers", rate(8), 15),
        ("Decode, batch 8 at depth 2,000", "batch", "rehit", "llama.cpp f16", rate(8), 3.5),
        ("Decode, batch 1, int8 weights", "decode", "rehit int8", "llama.cpp Q8_0", rate(1), 1.8),
        ("Prefill, 2,000 tokens", "prefill", "rehit", "llama.cpp f16", duration, 3),
        ("First token, prefix in memory", "first_token", "memory", "cold", duration, 20),
        ("First token, prefix on disk", "first_token", "disk", "cold", duration, 15),
        ("int4 attention, a layer at 8,192 tokens", "attention", "4-bit", "SDPA", duration, 6),
        ("int4 attention, a layer at 8,192 tokens", "attention", "4-bit", "16-bit", duration, 1.4),
    ]
    rows = []
    for title, part, ours, theirs, shown, target in comparisons:
        own, other = found[part][ours], found[part][theirs]
        ratio = other / own
        rows.append(
            (
                title,
                shown(own),
                f"{theirs}: {shown(other)}",
                f"{ratio:.2f} ×",
                f"{target} ×, {verdict(ratio >= target)}",
            )
        )
    return table(("", "rehit", "Against", "Ratio", "Target"), rows)


def _drafting_table(found: dict[str, Any]) -> str:
    rows = []
    for (task, rates), target in zip(found["drafting"].items(), (3, 1.5, 0.97), strict=True):
        own, ratio = rates["rehit, drafting"], rates["rehit, drafting"] / rates["rehit"]
        peer = rates["llama.cpp, look-up"]
        rows.append(
            (
                task.capitalize(),
                f"{own:.0f} tokens/s, {ratio:.2f} ×",
                f"{peer:.0f} tokens/s, {peer / rates['llama.cpp']:.2f} ×",
                f"{target} ×, {verdict(ratio >= target)}",
            )
        )
    return table(("Drafting, 360M model", "rehit", "llama.cpp f16 with prompt look-up", "Target"), rows)


def _quality_table(found: dict[str, Any]) -> str:
    kl, targets = found["divergence"], {"default": 1e-4, "--kv int4": 0.005}
    rows = []
    for name in (name for name in kl if not name.endswith("warm")):
        warm, target = kl.get(f"{name}, warm"), targets.get(name)
        judged = f"{target:g}, {verdict(max(kl[name], warm) <= target)}" if target else ""
        rows.append((name, f"{kl[name]:.2g}", f"{warm:.2g}" if warm else "", judged))
    return table(("Mean KL from transformers in fp32", "Cold", "Prefix reused", "Target"), rows)


def _markdown(found: dict[str, Any]) -> str:
    sizes, recall, uncached = found["memory"], found["recall"], found["uncached"]
    shrink, wasted = sizes["auto"] / sizes["int4"], sizes.get("wasted")
    first, second, peak = (found["starts"][name] for name in ("first", "second", "peak"))
    facts = [
        (
            "First and second start, 1.7B model",
            f"{first:.1f} s, {second:.1f} s: {second / first:.2f} ×",
            f"at most 0.2 ×, {verdict(second <= 0.2 * first)}",
        ),
        (
            "Peak memory of either start",
            f"{peak:.2f} × the checkpoint",
            f"at most 1.3 ×, {verdict(peak <= 1.3)}",
        ),
        (
            "Bytes a token at 8,000 tokens: 16-bit / int8 / int4",
            " / ".join(f"{sizes[kv]:,.0f}" for kv in ("auto", "int8", "int4")),
            "",
        ),
        ("int4 is smaller than 16 bits by", f"{shrink:.2f} ×", f"3 ×, {verdict(shrink >= 3)}"),
        ("Facts found in 2,000 tokens: 16-bit, int4", f"{recall['auto']:.0%}, {recall['int4']:.0%}", ""),
        (
            "300 tokens with a KV cache, and without",
            f"{uncached['with']:.1f} s, {uncached['without']:.1f} s",
            "",
        ),
    ]
    if wasted is not None:
        facts.append(("KV memory wasted", f"{wasted:.2%}", f"under 4%, {verdict(wasted < 0.04)}"))
    return f"""
{MODEL} with {THREADS} threads. The speed targets are set for CPUs with AVX-512.

{_speed_table(found)}

Contenders take turns, and each figure is the best of three to seven rounds. rehit is timed through
`Engine.generate`, with its scheduler, greedy sampling and no drafts. llama.cpp is built from the source of
llama-cpp-python {found["version"]}, and called through its C API, with the faster of flash and plain
attention. transformers has the faster of fp32 and bf16, and torch's SDPA the fastest of those and fp16.
A first token follows a 2,000-token prefix and 16 new tokens; "on disk" is a new engine over a SQLite store
whose file the system still caches. Attention is timed over all 30 layers, each with its own keys and values.

{_drafting_table(found)}

Each ratio is to the same engine without drafts, over ten greedy answers of up to {drafting.MAX_TOKENS} tokens, after the prefill.
No earlier answer is there to draft from. The peer's drafts are llama-cpp-python's `LlamaPromptLookupDecoding`, with its defaults.

{_quality_table(found)}

KL is over 128 tokens after each of three 1,000-token passages of the Python language reference.
rehit decodes them as a batch, a token at a time.

{table(("", "Figure", "Target"), facts)}

A start is a new process, up to its first token. The first also compiles the kernels and packs the weights.
Five numeric codes are hidden at even depths. Waste is the share of held token slots that are empty, over every
step of the first 5,000 requests of the Azure conversation trace (Microsoft, CC BY 4.0).
"""
