"""How fast pages come back over a throttled link, as keys and values or as layer inputs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engine.common import THREADS, best_of, passage, seconds_of
from benchmarks.report import table, verdict
from rehit.core.entry import Scope, Selector
from rehit.engine.options import EngineOptions
from rehit.engine.pages.table import Origin, PageTable
from rehit.engine.runtime import Runtime
from rehit.stores.factory import open_store
from tests.engine.models import load_truth, run, true_logits

GPT2 = "openai-community/gpt2"
LINKS_MBITS = (100, 400, 1600)  # the targets are for the first
_RESTORED, _SCORED = 992, 24  # tokens


class Trial(NamedTuple):
    restore_seconds: float
    prefill_seconds: float
    stored_bytes: int
    computed_logits: Any
    restored_logits: Any


@contextmanager
def _throttled_store(mbits: int) -> Iterator[Any]:
    with open_store("memory") as store:
        read = store.backing.get_many

        def slowly(keys: Sequence[str]) -> Any:
            entries = read(keys)
            time.sleep(sum(8 * len(entry.value) for entry in entries if entry) / (mbits * 1e6))
            return entries

        store.backing.get_many = slowly
        yield store


def _restore(runtime: Runtime, prompt: list[int]) -> float:
    """Empty the pool, and time bringing the prompt's pages back into it."""
    pager = runtime.scheduler.pager
    for key in list(pager.cache._index.pages):
        pager.cache.drop(key)
    pages = PageTable(Origin(Scope(), runtime.clock()), runtime._root_key, prompt)
    seconds = seconds_of(pager.reuse, pages, _RESTORED)
    assert pages.length == _RESTORED
    pager.release(pages)
    return seconds


def _text() -> tuple[list[int], list[int]]:
    """A prompt, whose last token always runs again, and what follows it."""
    text = passage(_RESTORED + 1 + _SCORED, model=GPT2)
    return text[:-_SCORED], text[-_SCORED:]


def _trial(offload: str, mbits: int) -> Trial:
    prompt, continuation = _text()
    options = EngineOptions(offload=offload, threads=THREADS)
    with _throttled_store(mbits) as store, closing(Runtime(GPT2, options, store)) as runtime:
        prefill_seconds = seconds_of(run, runtime, prompt, max_tokens=1)
        computed = run(runtime, prompt, forced=continuation)
        runtime.scheduler.pager.cache.offload.save_due()
        store.flush()
        stored_bytes = sum(len(entry.value) for entry in store.scan(Selector()))
        seconds = best_of(3, {"restore": partial(_restore, runtime, prompt)})["restore"]
        restored = run(runtime, prompt, forced=continuation)
        assert restored.cached_tokens == _RESTORED
        return Trial(
            seconds, prefill_seconds, stored_bytes, np.array(computed.logits), np.array(restored.logits)
        )


def _target_rows(plain: Trial, mixed: Trial) -> list[tuple[str, str, str]]:
    size, rate = mixed.stored_bytes / plain.stored_bytes, plain.restore_seconds / mixed.restore_seconds
    truth = true_logits(load_truth(GPT2), *_text())

    def gap(first: Any, second: Any) -> str:
        return f"{abs(first - second).max():.2g}"

    is_same = np.array_equal(mixed.restored_logits, mixed.computed_logits)
    return [
        ("Bytes over plain KV's", f"{size:.2f} ×", f"half, {verdict(size <= 0.5)}"),
        ("Restore rate over plain KV's", f"{rate:.2f} ×", f"1.8 ×, {verdict(rate >= 1.8)}"),
        (
            "Largest gap in logits: rebuilt pages against those first computed",
            gap(mixed.restored_logits, mixed.computed_logits),
            f"the same, {verdict(is_same)}",
        ),
        ("Largest gap in logits: against plain KV", gap(mixed.restored_logits, plain.restored_logits), ""),
        (
            "Largest gap from transformers in fp32: plain KV, hybrid",
            f"{gap(plain.restored_logits, truth)}, {gap(mixed.restored_logits, truth)}",
            "",
        ),
    ]


def markdown() -> str:
    trials = {mbits: (_trial("kv", mbits), _trial("hybrid", mbits)) for mbits in LINKS_MBITS}
    links = [
        (
            f"{mbits:,} Mbit/s",
            f"{plain.restore_seconds:.2f} s",
            f"{mixed.restore_seconds:.2f} s",
            f"{plain.restore_seconds / mixed.restore_seconds:.2f} ×",
            f"{mixed.stored_bytes / plain.stored_bytes:.2f} ×",
        )
        for mbits, (plain, mixed) in trials.items()
    ]
    prefill_seconds = min(plain.prefill_seconds for plain, _ in trials.values())
    return f"""
{table((f"Hybrid offload at {LINKS_MBITS[0]} Mbit/s", "Figure", "Target"), _target_rows(*trials[LINKS_MBITS[0]]))}

{table(("Link", "Plain KV", "Hybrid", "Restore rate", "Bytes"), links)}

{_RESTORED} tokens of {GPT2} come back from a memory store whose reads are throttled, in the mix that the
engine's own profile chose for that link. Each time is the best of three, and runs until the pages are in the pool.
Computing those tokens again takes {prefill_seconds:.2f} s, so a slower restore than that is a loss.
Logits are compared at each of the next {_SCORED} tokens. They are not identical to plain KV's, since layer inputs are
rounded to 16 bits before keys and values are made of them.
"""
