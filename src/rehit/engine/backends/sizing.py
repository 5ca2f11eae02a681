"""How many pages and threads a back end gets."""

from contextlib import suppress
from pathlib import Path

import psutil

from rehit.core.machine import usable_cores
from rehit.core.units import parse_size
from rehit.engine.models.config import ModelConfig
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import BITS, PageLayout
from rehit.engine.pages.pool import count_slots
from rehit.engine.pages.table import pages_for

_MAX_THREADS = 16  # by default; more would only contend for memory
_LEAST_POOL_BYTES = 10**9  # by default
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def page_plan(config: ModelConfig, options: EngineOptions) -> tuple[PageLayout, tuple[int, int]]:
    """The page layout, and the numbers of exact and packed pages in the pool."""
    layout = PageLayout(config.num_layers, config.num_kv_heads, config.head_size, BITS[options.kv])
    size = _LEAST_POOL_BYTES if options.pool_size is None else parse_size(options.pool_size, "pool_size")
    return layout, count_slots(layout, size)


def default_pool_size(config: ModelConfig, free_bytes: int) -> int:
    """Room for the model's whole context, within half of the memory that the weights leave free."""
    page_bytes = PageLayout(config.num_layers, config.num_kv_heads, config.head_size).exact_bytes
    whole_context = (pages_for(config.max_tokens) + 1) * page_bytes  # one more, for a copy on write
    return max(min(whole_context, free_bytes // 2), _LEAST_POOL_BYTES)


def host_memory_bytes() -> int:
    """The machine's memory, or its container's limit."""
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return int(min(sizes))


def count_threads(options: EngineOptions) -> int:
    return options.threads or min(usable_cores(), _MAX_THREADS)
