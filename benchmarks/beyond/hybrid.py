"""How fast pages come back over a throttled link, as keys and values or as layer inputs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.engine.common import THREADS, best_of, passage, seconds_of
from benchmarks.report import at_least, at_most, table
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
    options = EngineOptions(offload=offload, threads=THREADS, draft=False)  # in torch, drafts round too
    with _throttled_store(mbits) as store, closing(Runtime(GPT2, options, store)) as runtime:
        prefill_seconds = seconds_of(run, runtime, prompt, max_tokens=1)
        computed = run(runtime, prompt, forced=continuation)
        runtime.scheduler.pager.cache.offload.save_due()
        store.flush()
        stored_bytes = sum(len(entry.value) for entry in store.scan(Selector()))
        runtime.scheduler.pager.cache.offload._is_slow = lambda: False  # the loading is what is measured
        seconds = best_of(3, {"restore": partial(_restore, runtime, prompt)})["restore"]
        restored = run(runtime, prompt, forced=continuation)
        assert restored.cached_tokens == _RESTORED
        return Trial(
            seconds, prefill_seconds, stored_bytes, np.array(computed.logits), np.array(restored.logits)
        )


def _gap(first: Any, second: Any) -> float:
    return float(abs(first - second).max())


def measure() -> dict:
    trials = [(_trial("kv", mbits), _trial("hybrid", mbits)) for mbits in LINKS_MBITS]
    truth = true_logits(load_truth(GPT2), *_text())
    return {
        "links": [
            (plain.restore_seconds, mixed.restore_seconds, mixed.stored_bytes / plain.stored_bytes)
            for plain, mixed in trials
        ],
        "prefill": min(plain.prefill_seconds for plain, _ in trials),
        "rebuilt_gap": _gap(trials[0][1].restored_logits, trials[0][1].computed_logits),
        "true_gaps": [_gap(trial.restored_logits, truth) for trial in trials[0]],
    }


def report(found: dict) -> str:
    plain_seconds, mixed_seconds, size = found["links"][0]
    at_most("Hybrid offload's bytes ÷ plain KV's", size, 0.5)
    at_least("Hybrid offload's restore rate ÷ plain KV's", plain_seconds / mixed_seconds, 1.8)
    at_most("Gap in logits between rebuilt pages and those first computed", found["rebuilt_gap"], 0)
    rows = [
        (f"{mbits:,}", f"{plain:.2f} s", f"{mixed:.2f} s", f"{size:.2f} ×")
        for mbits, (plain, mixed, size) in zip(LINKS_MBITS, found["links"], strict=True)
    ]
    plain_gap, mixed_gap = found["true_gaps"]
    return f"""
**Hybrid offload.** {_RESTORED} tokens of GPT-2 are restored from a throttled store; computing them again takes {found["prefill"]:.2f} s,
which the engine normally does where that is quicker.
Logits differ from transformers' in fp32 by at most {mixed_gap:.2g}, against {plain_gap:.2g} with plain KV. Times are the best of three.

{table(("Mbit/s", "Plain KV", "Hybrid", "Hybrid's bytes"), rows)}
"""
