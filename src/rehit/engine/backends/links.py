"""One rank's connections to the others, over torch.distributed: Gloo between CPUs, NCCL between GPUs.

The groups are the engine's own, so a process may hold several engines, and a default group besides.
"""

from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from rehit.engine.backends.split import ModelShard
from rehit.engine.pages.layout import Array

TIMEOUT = timedelta(seconds=120)  # for a rank that hangs; a dead rank fails at once
_IDLE = timedelta(days=3650)


class Links:
    """Sends tensors and commands between ranks. If one rank fails, the others get a RuntimeError."""

    def __init__(self, store: Any, part: ModelShard, device: str, is_local: bool) -> None:
        def group(name: str, rank: int, size: int, on_gpu: bool) -> Any:
            own_store = distributed.PrefixStore(name, store)
            if on_gpu:
                return distributed.ProcessGroupNCCL(own_store, rank, size, TIMEOUT)
            if not is_local:
                return distributed.ProcessGroupGloo(own_store, rank, size, TIMEOUT)
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = TIMEOUT
            return distributed.ProcessGroupGloo(own_store, rank, size, options)

        on_gpu = device.startswith("cuda")
        self._device = device
        self._hosts = group("hosts", part.rank, part.num_ranks, False)
        self._devices = group("devices", part.rank, part.num_ranks, True) if on_gpu else self._hosts
        self._stage = None
        if part.tensor_parallel > 1:
            self._stage = group(f"stage{part.stage}", part.member, part.tensor_parallel, on_gpu)

    def add_up(self, x: Any) -> Any:
        """Sum `x` over the ranks of this pipeline stage (all-reduce)."""
        if self._stage is not None:
            self._stage.allreduce([x]).wait()
        return x

    def send(self, x: Any, rank: int) -> None:
        self._devices.send([x.contiguous()], rank, 0).wait()

    def receive(self, shape: tuple[int, ...], rank: int) -> Any:
        x = torch.empty(shape, device=self._device)
        self._devices.recv([x], rank, 0).wait()
        return x

    def send_bytes(self, data: bytes, rank: int) -> None:
        self._hosts.send([torch.tensor([len(data)])], rank, 1).wait()
        self._hosts.send([torch.frombuffer(bytearray(data), dtype=torch.uint8)], rank, 1).wait()

    def receive_bytes(self, rank: int, is_idle: bool = False) -> Array:
        size = torch.zeros(1, dtype=torch.int64)
        self._hosts.recv([size], rank, 1).wait(_IDLE if is_idle else TIMEOUT)
        data = np.empty(int(size), np.uint8)
        self._hosts.recv([torch.from_numpy(data)], rank, 1).wait()
        return data
