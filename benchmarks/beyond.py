"""Sharded KV, hybrid offload and chunk blending. `python -m benchmarks.beyond PART…` measures only those parts."""

import json
import random
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.engine.common import FOLDER, MODEL, THREADS, best_of, passage, seconds_of
from benchmarks.report import table, verdict, write_section
from rehit.core.entry import Scope, Selector
from rehit.engine import Engine
from rehit.engine.options import EngineOptions
from rehit.engine.prompts import RECOMPUTE
from rehit.engine.runtime import Runtime
from rehit.kv.table import Origin, PageTable
from rehit.stores.opening import open_store
from tests.engine.models import mean_kl, run

GPT2, LINK_RATE = "distilbert/distilgpt2", 12.5e6
LAYOUTS = {"tensor_parallel": 3, "pipeline_parallel": 2}
_FACTS, _SETS, _CHUNK_TOKENS = ("secret code", "room number", "ticket price", "flight altitude"), 4, 400


def sharded() -> dict[str, Any]:
    prompts, found = [passage(64, number) for number in range(2)], {}
    options = {"backend": "torch", "threads": THREADS, "pool_size": "100MB"}
    with Engine(MODEL, **options) as whole:
        truth = [output.token_ids for output in whole.generate_batch(prompts, 16)]
        whole_bytes = whole._runtime.backend.memory.nbytes
    for name, ways in LAYOUTS.items():
        with Engine(MODEL, **options, **{name: ways}) as engine:
            is_same = [output.token_ids for output in engine.generate_batch(prompts, 16)] == truth
            found[name] = {
                "same": is_same,
                "share": engine._runtime.backend.own.memory.nbytes * ways / whole_bytes,
            }
    return found


def _throttled_store() -> Any:
    store = open_store("memory")
    read = store.backing.get_many

    def slowly(keys: Sequence[str]) -> Any:
        entries = read(keys)
        time.sleep(sum(len(entry.value) for entry in entries if entry) / LINK_RATE)
        return entries

    store.backing.get_many = slowly
    return store


def _restore(runtime: Runtime, prompt: list[int]) -> float:
    """Empty the pool, and time bringing the prompt's pages back into it."""
    pager = runtime.scheduler.pager
    for key in list(pager.cache._index.pages):
        pager.cache.drop(key)
    pages = PageTable(Origin(Scope(), runtime.clock()), runtime._root_key, prompt)
    seconds = seconds_of(pager.reuse, pages, len(prompt) - 1)
    assert pages.length == len(prompt) - 1
    pager.release(pages)
    return seconds


def hybrid() -> dict[str, Any]:
    prompt, found, logits = passage(993), {}, {}
    for mode in ("kv", "hybrid"):
        with _throttled_store() as store:
            runtime = Runtime(GPT2, EngineOptions(offload=mode, threads=THREADS), store)
            cache = runtime.scheduler.pager.cache
            logits[mode] = run(runtime, prompt, max_tokens=1).logits
            cache.offload.save_due()
            store.flush()

            found[mode] = best_of(3, {"seconds": partial(_restore, runtime, prompt)}) | {
                "bytes": sum(len(entry.value) for entry in store.scan(Selector())),
                "kl": mean_kl(logits["kv"], run(runtime, prompt, max_tokens=1).logits),
            }
            runtime.close()
    return found


def blending() -> dict[str, Any]:
    """Each set has four chunks with a number in each. Every one is asked for, in a new order of the chunks."""
    chance, answers = random.Random(0), []
    with Engine(MODEL, threads=THREADS) as engine:
        encode = engine._runtime.vocabulary.encode
        opening = encode("Read these passages.\n\n")
        for number in range(_SETS):
            codes, chunks = [str(chance.randrange(1000, 10_000)) for _ in _FACTS], []
            for index, (fact, code) in enumerate(zip(_FACTS, codes, strict=True)):
                text, depth = passage(_CHUNK_TOKENS, 4 * number + index), chance.randrange(_CHUNK_TOKENS)
                chunks.append(
                    text[:depth] + encode(f"\n\nThe {fact} is {code}.\n\n") + text[depth:] + encode("\n\n")
                )
            for fact, code in zip(_FACTS, codes, strict=True):
                chance.shuffle(chunks)
                question = encode(f"What is the {fact}? The {fact} is")
                whole = [*opening, *np.concatenate(chunks).tolist(), *question]
                outputs = [engine.generate(whole, 8, tenant="full")]
                outputs += [
                    engine.blend(opening, chunks, question, 8, recompute=share) for share in (RECOMPUTE, 0)
                ]
                answers.append([code in output.text for output in outputs])
        tenants = map(str, range(100))
        seconds = best_of(
            3,
            {
                "full": lambda: seconds_of(engine.generate, whole, 1, tenant=next(tenants)),
                "blended": partial(seconds_of, engine.blend, opening, chunks, question, 1),
            },
        )
        exact, full = (
            engine.blend(opening, chunks, question, 24, recompute=1),
            engine.generate(whole, 24, tenant="full"),
        )
    right = np.array(answers)
    return seconds | {
        "asked": len(right),
        "right": right.sum(0).tolist(),
        "kept": right[right[:, 0]].sum(0).tolist(),
        "equal": exact.token_ids == full.token_ids,
    }


def main(parts: Sequence[str] = ()) -> None:
    measures = {part.__name__: part for part in (sharded, hybrid, blending)}
    paths = {name: FOLDER / f"{name}.json" for name in measures}
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in parts or measures:
        paths[name].write_text(json.dumps(measures[name]()))
        print(name, paths[name].read_text(), flush=True)
    if all(path.exists() for path in paths.values()):
        found = (json.loads(path.read_text()) for path in paths.values())
        write_section("beyond", "Beyond one prefix and one process", _markdown(*found))


def _markdown(shards: dict[str, Any], offload: dict[str, Any], blend: dict[str, Any]) -> str:
    rows = []
    for name, ways in LAYOUTS.items():
        is_same, share = shards[name]["same"], shards[name]["share"]
        rows.append(
            (
                f"`{name}={ways}`: tokens against one process",
                "the same" if is_same else "different",
                f"the same, {verdict(is_same)}",
            )
        )
        rows.append(
            (
                f"`{name}={ways}`: a rank's KV over its share",
                f"{share:.2f} ×",
                f"1.1 × at most, {verdict(share <= 1.1)}",
            )
        )
    plain, mixed = offload["kv"], offload["hybrid"]
    size, rate, sooner = (
        mixed["bytes"] / plain["bytes"],
        plain["seconds"] / mixed["seconds"],
        blend["full"] / blend["blended"],
    )
    (full, blended, unmended), kept = blend["right"], blend["kept"][1] / max(blend["kept"][0], 1)
    rows += [
        ("Hybrid offload: bytes over plain KV's", f"{size:.2f} ×", f"half, {verdict(size <= 0.5)}"),
        (
            "Hybrid offload: restore rate",
            f"{rate:.2f} × ({mixed['seconds']:.2f} s against {plain['seconds']:.2f} s)",
            f"1.8 ×, {verdict(rate >= 1.8)}",
        ),
        (
            "Hybrid offload: KL from a cold run on plain KV",
            f"{mixed['kl']:.1g}",
            f"the same logits, {verdict(mixed['kl'] <= 1e-4)}",
        ),
        (
            "Blending: first token sooner",
            f"{sooner:.2f} × ({blend['blended']:.2f} s against {blend['full']:.2f} s)",
            f"2.2 ×, {verdict(sooner >= 2.2)}",
        ),
        (
            "Blending: full prefill's right answers that it also gives",
            f"{kept:.0%}",
            f"90%, {verdict(kept >= 0.9)}",
        ),
        (
            f"Right of {blend['asked']}: full prefill, blended, nothing recomputed",
            f"{full}, {blended}, {unmended}",
            "",
        ),
        (
            "Blending with everything recomputed",
            "equals full prefill" if blend["equal"] else "differs",
            f"equal, {verdict(blend['equal'])}",
        ),
    ]
    return f"""
{table(("", "Figure", "Target"), rows)}

Sharding runs {MODEL} in real processes over Gloo on loopback, for 16 greedy tokens after
each of two prompts. Hybrid offload restores 992 tokens of {GPT2} from a memory store whose reads are
throttled to {LINK_RATE * 8 / 1e6:.0f} Mbit/s, with the mix that its own profile chose; the time runs until the pages are in the pool. Blending runs
{MODEL} on the numba back end, over four cached chunks of about {_CHUNK_TOKENS} tokens in a shuffled
order, with {RECOMPUTE:.0%} recomputed. Each chunk hides one number, and each question asks for one. Times are the best of three.
"""


if __name__ == "__main__":
    main(sys.argv[1:])
