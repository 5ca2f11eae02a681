"""One decoding token's attention over 8,192 stored ones, without the rest of the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from benchmarks.engine.common import MODEL, THREADS, best_of, seconds_of
from rehit.engine.backends.base import Batch, Segment
from rehit.engine.backends.numba_backend import Attention, as_tiles
from rehit.engine.backends.threads import Threads
from rehit.engine.kernels.attention import attend, merge
from rehit.engine.kernels.target import OPTIONS
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.config import ModelConfig
from rehit.engine.pages.layout import PAGE_TOKENS, PageLayout
from rehit.engine.pages.memory import HostMemory
from rehit.engine.pages.pool import RECENT_PAGES

LENGTH = 8192
_SWEEPS = 10


@njit(nogil=True, **OPTIONS)
def _sweep(team: Any, out: Any, work: Any, bands: Any, pages: Any, num_layers: int) -> None:
    for _ in range(_SWEEPS):
        for layer in range(num_layers):
            attend(team, work, bands, pages, layer, LENGTH)
            merge(team, out, work, bands)


def _fused(config: ModelConfig, bits: int, threads: Threads) -> Callable[[], float]:
    layout, random = (
        PageLayout(config.num_layers, config.num_kv_heads, config.head_size, bits),
        np.random.default_rng(0),
    )
    count = LENGTH // PAGE_TOKENS
    memory = HostMemory(layout, count, count * (bits < 16))
    slots = [~page if bits < 16 and 0 < page < count - RECENT_PAGES else page for page in range(count)]
    exact = random.standard_normal(layout.exact_shape).astype(np.float16)
    packed = layout.pack(exact) if bits < 16 else None
    for slot in slots:
        memory.write(slot, packed if slot < 0 else exact)
    work, bands = Attention(config, THREADS).plan(Batch([Segment([0], LENGTH - 1, LENGTH - 1, slots, True)]))
    work.queries[:] = random.standard_normal(work.queries.shape) / 8
    out = np.zeros((1, config.num_heads * config.head_size), np.float32)
    count = _SWEEPS * config.num_layers
    arguments = (out, work, bands, as_tiles(memory), config.num_layers)
    threads.run(_sweep, 2 * count, *arguments)
    return lambda: seconds_of(threads.run, _sweep, 2 * count, *arguments) / count


def _sdpa(config: ModelConfig, dtype: str) -> Callable[[], float]:
    import torch
    from torch.nn.functional import scaled_dot_product_attention

    torch.set_num_threads(THREADS)
    query = torch.randn(1, config.num_heads, 1, config.head_size).to(getattr(torch, dtype))
    both = torch.randn(2, 1, config.num_kv_heads, LENGTH, config.head_size).to(query.dtype)
    layers = [both.clone() for _ in range(config.num_layers)]

    def sweep() -> None:
        for keys, values in layers:
            scaled_dot_product_attention(query, keys, values, enable_gqa=True)

    return lambda: seconds_of(sweep) / len(layers)


def attention() -> dict[str, float]:
    """Seconds a layer. Every layer has its own keys and values, so they come from memory, as in decoding."""
    config, threads = Checkpoint(MODEL).config, Threads(THREADS)
    fused = {f"{bits}-bit": _fused(config, bits, threads) for bits in (16, 4)}
    seconds = best_of(
        7, fused | {dtype: _sdpa(config, dtype) for dtype in ("float32", "bfloat16", "float16")}
    )
    threads.close()
    return {name: seconds.pop(name) for name in fused} | {"SDPA": min(seconds.values())}
