"""The engine's settings. This module imports nothing heavy."""

import os

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.units import parse_duration, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHOICES = {
    "kv": ("auto", "int8", "int4"),
    "weights": ("auto", "int8"),
    "offload": ("kv", "hybrid"),
    "backend": ("auto", "numba", "torch"),
}
_MINIMA = {
    "threads": 0,
    "max_batch": 1,
    "max_queue": 0,
    "prefill_chunk": 1,
    "tensor_parallel": 1,
    "pipeline_parallel": 1,
}


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kv: str = "auto"  # auto (16-bit floats), int8 or int4
    weights: str = "auto"  # auto (the checkpoint's values) or int8
    draft: bool = True  # speculative decoding from the prompt and earlier answers
    context: tuple[str, ...] = ()  # documents that every prompt follows
    backend: str = "auto"  # auto is numba where it can run the model on the device, else torch
    device: str = "cpu"  # a torch device
    threads: int = 0  # 0 is one for each core that the process may use, up to 16
    pool_size: str | int | None = None  # memory for pages; None fits the model and the machine
    max_batch: int = 32  # sequences that run at once
    max_queue: int = 256  # requests to the server that may wait for a place in the batch
    prefill_chunk: int = 256  # prompt tokens in one step
    prune: str | None = None  # a compression method for each request's own pages
    keep: float = 0.3  # the share of a prompt that `prune` keeps
    tensor_parallel: int = 1  # processes that divide each layer's heads
    pipeline_parallel: int = 1  # stages that divide the layers
    offload: str = "kv"  # hybrid stores some pages as layer inputs, where those are smaller
    eviction: str = "auto"
    ttl: str | float = "7d"  # how long a page may be reused

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name, least in _MINIMA.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if type(self.draft) is not bool:
            raise ConfigError(f"draft must be True or False, not {self.draft!r}")
        if self.pool_size is not None:
            parse_size(self.pool_size, "pool_size")
        parse_duration(self.ttl, "ttl")
        if self.prune and self.num_ranks > 1:
            raise ConfigError("prune does not work with tensor_parallel or pipeline_parallel")

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


def launched_rank(options: EngineOptions) -> int | None:
    """This process's rank, if the engine is sharded and torchrun started its processes."""
    is_launched = options.num_ranks > 1 and {"RANK", "MASTER_ADDR", "LOCAL_WORLD_SIZE"} <= os.environ.keys()
    return int(os.environ["RANK"]) if is_launched else None
