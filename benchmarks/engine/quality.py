"""What is not timed: how far the logits are from transformers', and how much memory pages take."""

import csv
import random
from typing import Any

import numpy as np

from benchmarks.engine.common import FOLDER, MODEL, THREADS, passage, transformers_model
from benchmarks.engine.llama import gguf, llama_cpp
from benchmarks.report import DATA
from rehit.core.entry import Scope
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import BITS, PAGE_TOKENS, PageLayout
from rehit.engine.pages.memory import HostMemory
from rehit.engine.pages.paging import Pager
from rehit.engine.pages.prefixes import PrefixCache
from rehit.engine.pages.table import Origin, PageTable
from rehit.engine.runtime import Runtime
from tests.engine.models import Job, mean_kl, run_all, true_logits, used_bytes

_PROMPT, _SCORED, _PASSAGES, _FACTS = 1000, 128, 3, 5
_TRACE = DATA / "traces" / "azure_llm_2023_conv.csv"


def _runtime(**options: Any) -> Runtime:
    return Runtime(MODEL, EngineOptions(threads=THREADS, **options), None)


def _divergence(runtime: Runtime, texts: list[list[int]], truth: Any) -> float:
    jobs = [Job(runtime, text[:_PROMPT], forced=text[_PROMPT:]) for text in texts]
    run_all(runtime)
    return mean_kl(truth, [row for job in jobs for row in job.logits])


def divergence() -> dict[str, float]:
    """Mean KL over tokens that are decoded one by one after a prompt."""
    texts = [passage(_PROMPT + _SCORED, 5 * number) for number in range(_PASSAGES)]
    model = transformers_model("float32")
    truth = np.concatenate([true_logits(model, text[:_PROMPT], text[_PROMPT:]) for text in texts])
    settings = {"default": {}, "--kv int8": {"kv": "int8"}, "--kv int4": {"kv": "int4"}}
    found = {}
    for name, options in (settings | {"--weights int8": {"weights": "int8"}}).items():
        runtime = _runtime(**options)
        found[name] = _divergence(runtime, texts, truth)
        found[f"{name}, warm"] = _divergence(runtime, texts, truth)
        runtime.close()
    with llama_cpp() as call:
        for name, path in (("llama.cpp f16", gguf(call)), ("llama.cpp Q8_0", gguf(call, "q8_0"))):
            logits, file = [], FOLDER / "logits.npy"
            for text in texts:
                call("save_logits", path, text[:-1], _SCORED, str(file))
                logits.append(np.load(file))
            found[name] = mean_kl(truth, np.concatenate(logits))
    return found


def recall() -> dict[str, float]:
    """The share of codes, hidden at even depths in 2,000 tokens, that the model repeats."""
    found = {}
    for kv in ("auto", "int4"):
        runtime, codes, hits = _runtime(kv=kv), random.Random(0), 0
        encode = runtime.vocabulary.encode
        for number in range(_FACTS):
            code, text, depth = (
                str(codes.randrange(10_000, 100_000)),
                passage(2000, number),
                200 + 400 * number,
            )
            prompt = text[:depth] + encode(f"\n\nThe secret code is {code}.\n\n") + text[depth:]
            job = Job(
                runtime, prompt + encode("\n\nWhat is the secret code? The secret code is"), temperature=0
            )
            run_all(runtime)
            hits += code in runtime.vocabulary.decode(job.token_ids())
        found[kv] = hits / _FACTS
        runtime.close()
    return found


def memory() -> dict[str, float]:
    """Bytes a token at 8,000 tokens, and the share of held slots that are empty over the trace's decoding."""
    found = {}
    for kv, bits in BITS.items():
        pager, table = _pager(PageLayout(30, 3, 64, bits))
        while table.length < 8000:
            pager.advance(table, pager.reserve(table, min(256, 8000 - table.length)))
        found[kv] = used_bytes(pager.pool) / 8000
    if _TRACE.exists():
        (pager, table), held, stored = _pager(PageLayout(1, 1, 1)), 0, 0
        with _TRACE.open() as trace:
            for row in csv.DictReader(trace):
                for count in [int(row["ContextTokens"])] + [1] * (int(row["GeneratedTokens"]) - 1):
                    pager.advance(table, pager.reserve(table, count))
                    held, stored = held + len(table.pages) * PAGE_TOKENS, stored + table.length
                pager.release(table)
        found["wasted"] = 1 - stored / held
    return found


def _pager(layout: PageLayout) -> tuple[Pager, PageTable]:
    pages = HostMemory(layout, 1024, 1024 * (layout.bits < 16))
    cache = PrefixCache(pages, None, model="", eviction="lru", ttl_seconds=1)
    return Pager(cache), PageTable(Origin(Scope(may_store=False), 0), "", [])
