"""Chooses a back end and gives it its pool."""

import os

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.core.units import format_size, parse_size
from rehit.engine.backends.base import Backend
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.config import LLAMA_FAMILY
from rehit.engine.models.weights import Weights
from rehit.engine.options import EngineOptions
from rehit.kv.layout import BITS, PageLayout
from rehit.kv.memory import HostMemory
from rehit.kv.pool import count_slots

_MOST_THREADS = 16  # by default; more would only contend for memory


def open_backend(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    config, as_int8 = checkpoint.config, options.weights == "int8"
    layout = PageLayout(config.num_layers, config.num_kv_heads, config.head_size, BITS[options.kv])
    pool_bytes = parse_size(options.pool_size, "pool_size")
    slots = count_slots(layout, pool_bytes)
    suits_numba = config.architecture in LLAMA_FAMILY and options.device == "cpu"
    if options.backend == "numba" and not suits_numba:
        raise ConfigError(
            f"the numba back end runs {', '.join(LLAMA_FAMILY)} on the CPU, "
            f"not {config.architecture} on {options.device}; use the torch back end"
        )
    if options.backend == "torch" or not suits_numba:
        with needs_extra(
            "torch", f"Running {config.architecture} on {options.device} with the torch back end"
        ):
            from rehit.engine.backends.reference import TorchBackend
        return TorchBackend(Weights(checkpoint), layout, slots, as_int8, options.device, options.threads)

    with needs_extra("engine", "The embedded engine"):
        from rehit.engine.backends.tuned import NumbaBackend
    try:
        memory = HostMemory(layout, *slots)
    except MemoryError as error:
        raise ConfigError(
            f"there is not enough memory for a pool_size of {format_size(pool_bytes)}"
        ) from error
    return NumbaBackend(
        Weights(checkpoint), memory, as_int8, options.threads or min(_num_cores(), _MOST_THREADS)
    )


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
