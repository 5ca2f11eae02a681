"""Chooses a back end and allocates its page pool."""

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.engine.backends.base import Backend
from rehit.engine.backends.sizing import count_threads, page_plan
from rehit.engine.backends.split import ModelShard, check_split
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.config import LLAMA_FAMILY
from rehit.engine.models.weights import Weights
from rehit.engine.options import EngineOptions
from rehit.engine.pages.memory import HostMemory


def open_backend(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    config = checkpoint.config
    suits_numba = config.architecture in LLAMA_FAMILY and options.device == "cpu" and options.num_ranks == 1
    if options.backend == "numba" and not suits_numba:
        raise ConfigError(
            f"the numba back end runs {', '.join(LLAMA_FAMILY)} on the CPU in one process, not "
            f"{config.architecture} on {options.device} in {options.num_ranks}; use the torch back end"
        )
    check_split(config, ModelShard(0, options.tensor_parallel, options.pipeline_parallel))
    return (_open_numba if suits_numba and options.backend != "torch" else _open_torch)(checkpoint, options)


def _open_numba(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    with needs_extra("engine", "The embedded engine"):
        from rehit.engine.backends.numba_backend import NumbaBackend
    layout, slots = page_plan(checkpoint.config, options)
    try:
        memory = HostMemory(layout, *slots)
    except MemoryError as error:
        raise ConfigError(f"there is not enough memory for a pool_size of {options.pool_size}") from error
    return NumbaBackend(Weights(checkpoint), memory, options.weights == "int8", count_threads(options))


def _open_torch(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    with needs_extra("torch", "The torch back end, which runs GPT-2, GPUs and sharded models,"):
        import torch

        from rehit.engine.backends.torch_backend import TorchBackend
    if options.num_ranks > 1:
        from rehit.engine.backends.sharded import ShardedBackend

        return ShardedBackend(checkpoint, options)
    if options.threads:
        torch.set_num_threads(options.threads)
    layout, slots = page_plan(checkpoint.config, options)
    return TorchBackend(
        Weights(checkpoint), layout, slots, options.weights == "int8", options.device, ModelShard()
    )
