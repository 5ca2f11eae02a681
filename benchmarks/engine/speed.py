"""Decode, prefill and first-token times, through `Engine` as a user calls it."""

import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.engine.common import (
    LARGE_MODEL,
    MODEL,
    THREADS,
    best_of,
    passage,
    seconds_of,
    transformers_model,
)
from benchmarks.engine.llama import gguf, llama_cpp
from rehit.engine import Engine

DEPTH = 2000
_tenants = map(str, itertools.count())  # a new tenant starts cold


def _engine(model: str = MODEL, **options: Any) -> Engine:
    return Engine(model, threads=THREADS, draft=False, **options)


def _engine_steps(engine: Engine, prompts: list[list[int]], num_steps: int) -> Callable[[], float]:
    engine.generate_batch(prompts, 1)
    return lambda: seconds_of(engine.generate_batch, prompts, num_steps, ignore_eos=True) / num_steps


def _llama_steps(call: Any, path: str, prompt: list[int], batch: int, num_steps: int) -> dict[str, Any]:
    def step(flash: bool) -> float:
        return call("decode", path, flash, prompt, batch, num_steps) / num_steps

    name = "llama.cpp f16" if path.endswith("f16.gguf") else "llama.cpp Q8_0"
    return {f"{name}/flash": partial(step, True), f"{name}/plain": partial(step, False)}


def _transformers_steps(prompt: list[int], batch: int, num_steps: int) -> dict[str, Any]:
    import torch

    def contender(dtype: str) -> Callable[[], float]:
        model = transformers_model(dtype)
        cache = model(torch.tensor([prompt]), logits_to_keep=1).cache
        cache.batch_repeat_interleave(batch)

        def step() -> float:
            token_ids, started = torch.tensor(prompt[:batch])[:, None], time.perf_counter()
            for _ in range(num_steps):
                token_ids = model(token_ids, cache=cache).logits.argmax(-1)
            seconds = time.perf_counter() - started
            cache.crop(-num_steps)
            return seconds / num_steps

        return step

    return {f"transformers/{dtype}": contender(dtype) for dtype in ("float32", "bfloat16")}


def _fastest_variants(seconds: dict[str, float]) -> dict[str, float]:
    fastest: dict[str, float] = {}
    for name, value in sorted(seconds.items(), key=lambda pair: pair[1]):
        fastest.setdefault(name.partition("/")[0], value)
    return fastest


def decode() -> dict[str, float]:
    """Seconds a step."""
    prompt = passage(32)
    with llama_cpp() as call, _engine() as unchanged, _engine(weights="int8") as int8:
        contenders = {
            "rehit": _engine_steps(unchanged, [prompt], 64),
            **_llama_steps(call, gguf(call), prompt, 1, 64),
            "rehit int8": _engine_steps(int8, [prompt], 64),
            **_llama_steps(call, gguf(call, "q8_0"), prompt, 1, 64),
            **_transformers_steps(prompt, 1, 16),
        }
        return _fastest_variants(best_of(5, contenders))


def large() -> dict[str, float]:
    """Seconds a step of the 1.7B model."""
    prompt = passage(32)
    with llama_cpp() as call, _engine(LARGE_MODEL) as engine:
        peer = _llama_steps(call, gguf(call, model=LARGE_MODEL), prompt, 1, 16)
        return _fastest_variants(best_of(3, {"rehit": _engine_steps(engine, [prompt], 16), **peer}))


def batch() -> dict[str, float]:
    """Seconds a step. The eight prompts differ, so no page is shared."""
    prompts = [passage(DEPTH, number) for number in range(8)]
    with llama_cpp() as call, _engine() as engine:
        contenders = {
            "rehit": _engine_steps(engine, prompts, 32),
            **_llama_steps(call, gguf(call), prompts[0], 8, 16),
            **_transformers_steps(prompts[0], 8, 3),
        }
        return _fastest_variants(best_of(3, contenders))


def prefill() -> dict[str, float]:
    prompt = passage(DEPTH)
    with llama_cpp() as call, _engine() as engine:
        contenders = {
            "rehit": lambda: seconds_of(engine.generate, prompt, 1, tenant=next(_tenants)),
            "llama.cpp f16/flash": partial(call, "prefill", gguf(call), True, prompt),
            "llama.cpp f16/plain": partial(call, "prefill", gguf(call), False, prompt),
        }
        return _fastest_variants(best_of(3, contenders))


def first_token() -> dict[str, float]:
    """Each request is the same prefix and a new question of 16 tokens."""
    questions = (passage(DEPTH) + passage(16, number) for number in itertools.count(1))

    def ask(engine: Engine, least_cached: int, **options: Any) -> float:
        prompt, started = next(questions), time.perf_counter()
        assert engine.generate(prompt, 1, **options).cached_tokens >= least_cached
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as store, _engine() as engine:
        ask(engine, 0)
        with _engine(store=store) as writer:
            writer.generate(passage(DEPTH), 1)

        def from_disk() -> float:
            with _engine(store=store) as restarted:
                return ask(restarted, DEPTH - 32)

        cold = {"cold": lambda: ask(engine, 0, tenant=next(_tenants))}
        return best_of(3, cold | {"memory": partial(ask, engine, DEPTH), "disk": from_disk})


def uncached() -> dict[str, float]:
    """100 tokens, and the same again with each computed from the whole text."""
    with _engine() as engine:
        text = passage(8)

        def recompute() -> None:
            for _ in range(100):
                text.extend(engine.generate(text, 1, ignore_eos=True, tenant=next(_tenants)).token_ids)

        return {
            "with": seconds_of(engine.generate, text, 100, ignore_eos=True),
            "without": seconds_of(recompute),
        }
