"""The model, the text and the way of timing that every part shares."""

import os
import time
from collections.abc import Callable
from functools import cache
from pydoc_data.topics import topics
from typing import Any

from benchmarks.report import ROOT
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.options import DEFAULT_MODEL
from rehit.engine.text.vocabulary import Vocabulary

MODEL = DEFAULT_MODEL
MIDDLE_MODEL, LARGE_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
THREADS = min(os.cpu_count() or 1, 8)
FOLDER = ROOT / ".peers" / "engine-files"


@cache
def prose(model: str) -> list[int]:
    """The Python language reference, as tokens."""
    text = "\n\n".join(" ".join(topics[name].split()) for name in sorted(topics))
    return Vocabulary(Checkpoint(model)).encode(text[:300_000])


def passage(length: int, number: int = 0, model: str = MODEL) -> list[int]:
    return prose(model)[number * 2100 :][:length]


def seconds_of(action: Callable[..., object], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started


def best_of(rounds: int, contenders: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The least seconds that each reports. They take turns, so that a busy spell hits them alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.05)  # the last one's threads go to sleep
            best[name] = min(best[name], contender())
    return best


def transformers_model(dtype: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()
