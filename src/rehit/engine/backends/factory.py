"""Chooses a back end and allocates its page pool."""

from contextlib import suppress

from msgspec.structs import replace

from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.engine.backends.base import Backend
from rehit.engine.backends.sizing import default_pool_size, host_memory_bytes
from rehit.engine.backends.split import ModelShard, check_split
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.config import LLAMA_FAMILY
from rehit.engine.models.weights import Weights
from rehit.engine.options import EngineOptions, launched_rank


def open_backend(checkpoint: Checkpoint, options: EngineOptions) -> Backend:
    config = checkpoint.config
    suits_numba = config.architecture in LLAMA_FAMILY and options.device == "cpu" and options.num_ranks == 1
    if options.backend == "numba" and not suits_numba:
        raise ConfigError(
            f"the numba back end runs {', '.join(LLAMA_FAMILY)} on the CPU in one process, not "
            f"{config.architecture} on {options.device} in {options.num_ranks}; use the torch back end"
        )
    check_split(config, ModelShard(0, options.tensor_parallel, options.pipeline_parallel))
    if suits_numba and options.backend != "torch":
        with needs_extra("engine", "The embedded engine"):
            from rehit.engine.backends.numba_backend import NumbaBackend
        return NumbaBackend(Weights(checkpoint), _with_pool_size(checkpoint, options, host_memory_bytes(), 1))
    with needs_extra("torch", "The torch back end, which runs GPT-2, GPUs and sharded models,"):
        import torch

        from rehit.engine.backends.torch_backend import TorchBackend
    if launched_rank(options) is None:  # ranks that torchrun starts must agree on the pool without asking
        memory = host_memory_bytes()
        if options.device.startswith("cuda"):
            with suppress(RuntimeError, AssertionError):  # the back end reports a missing device
                memory = torch.cuda.get_device_properties(options.device).total_memory * options.num_ranks
        options = _with_pool_size(checkpoint, options, memory, 2)  # 16-bit weights become 32-bit
    if options.num_ranks > 1:
        from rehit.engine.backends.sharded import ShardedBackend

        return ShardedBackend(checkpoint, options)
    if options.threads:
        torch.set_num_threads(options.threads)
    return TorchBackend(Weights(checkpoint), options, options.device, ModelShard())


def _with_pool_size(
    checkpoint: Checkpoint, options: EngineOptions, memory: int, growth: int
) -> EngineOptions:
    """`growth` is the size of the loaded weights as a multiple of their files."""
    if options.pool_size is not None:
        return options
    free_bytes = memory - growth * sum(path.stat().st_size for path in checkpoint.weight_files)
    return replace(options, pool_size=default_pool_size(checkpoint.config, free_bytes))
