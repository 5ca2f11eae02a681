"""The model, the text, the peers and the way of timing that every part shares."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.peers import peer_environment
from benchmarks.report import ROOT
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.options import DEFAULT_MODEL
from rehit.engine.vocabulary import Vocabulary

MODEL = DEFAULT_MODEL
THREADS = min(os.cpu_count() or 1, 8)
FOLDER = ROOT / ".peers" / "engine-files"
HALF, Q8 = str(FOLDER / "f16.gguf"), str(FOLDER / "q8_0.gguf")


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


@contextmanager
def llama_cpp() -> Iterator[Callable[..., Any]]:
    """Yields the way to call a function of llama_worker.py."""
    build = {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
    programs = peer_environment(
        "llama-cpp", "--no-binary=llama-cpp-python", "llama-cpp-python", "gguf", env=build
    )
    FOLDER.mkdir(parents=True, exist_ok=True)
    command = [programs / "python", Path(__file__).with_name("llama_worker.py"), str(THREADS)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (FOLDER / "llama.log").open("w") as log, subprocess.Popen(command, stderr=log, **pipes) as worker:

        def call(*request: Any) -> Any:
            print(json.dumps(request), file=worker.stdin, flush=True)
            answer = worker.stdout.readline()
            assert answer, f"llama.cpp has stopped; see {log.name}"
            return json.loads(answer)

        if not Path(Q8).exists():
            call("convert", str(Checkpoint(MODEL).folder), HALF, Q8)
        yield call


def transformers_model(dtype: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype)).eval()
