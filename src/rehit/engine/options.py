"""The engine's settings. This module imports nothing heavy."""

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.units import parse_duration, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHOICES = {
    "kv": ("auto", "int8", "int4"),
    "weights": ("auto", "int8"),
    "backend": ("auto", "numba", "torch"),
}
_MINIMA = {"threads": 0, "max_batch": 1, "max_queue": 0, "prefill_chunk": 1}


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kv: str = "auto"  # auto (16-bit floats), int8 or int4
    weights: str = "auto"  # auto (the checkpoint's values) or int8
    context: tuple[str, ...] = ()  # documents that every prompt follows
    backend: str = "auto"  # auto is numba where it can run the model on the device, else torch
    device: str = "cpu"  # a torch device
    threads: int = 0  # 0 is one for each core that the process may use, up to 16
    pool_size: str | int = "1GB"  # memory for pages
    max_batch: int = 32  # sequences that run at once
    max_queue: int = 256  # requests to the server that may wait beyond those
    prefill_chunk: int = 256  # prompt tokens in one step
    prune: str | None = None  # a compression method for each request's own pages
    keep: float = 0.3  # the share of a prompt that `prune` keeps
    eviction: str = "auto"
    ttl: str | float = "7d"  # of a page

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        for name, least in _MINIMA.items():
            if type(value := getattr(self, name)) is not int or value < least:
                raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
        parse_size(self.pool_size, "pool_size")
        parse_duration(self.ttl, "ttl")
