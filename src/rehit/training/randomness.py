"""What makes a module's output depend on more than its input: random numbers, batch statistics, rounding."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rehit.kv.torch_adapter import BatchNorm


class RandomState:
    """torch's default generators, on the CPU and on the given devices, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu = torch.get_rng_state()
        self._others = {device: torch.get_device_module(device).get_rng_state(device) for device in devices}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def has_moved(self) -> bool:
        now = RandomState(self._others)
        pairs = zip((self._cpu, *self._others.values()), (now._cpu, *now._others.values()), strict=True)
        return not all(torch.equal(before, after) for before, after in pairs)


def devices_of(tensors: Iterable[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}


def uses_batch_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and (module.training or module.running_mean is None)


def is_close(first: Tensor, second: Tensor) -> bool:
    """Whether the two differ by no more than rounding would explain."""
    is_rough = first.element_size() < 4 or torch.is_autocast_enabled(first.device.type)
    difference, size = (first.float() - second.float()).norm(), first.float().norm()
    return not difference > (0.05 if is_rough else 0.002) * size
