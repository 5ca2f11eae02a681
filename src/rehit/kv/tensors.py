"""A tensor's bytes, and a checksum of every one of them that is quick enough to take at each call."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}

_WORDS_AT_A_TIME = 1 << 22
_WORTH_THREADS_BYTES = 64_000_000


def raw_bytes(tensor: Tensor) -> Any:
    """A CPU tensor's bytes as a flat NumPy array, which shares its memory if it is contiguous."""
    return _flat_bytes(tensor).numpy()


def checksums(tensors: Iterable[Tensor]) -> list[bytes]:
    """Writes through `.data` or NumPy leave no other trace, so each tensor is read whole."""
    tensors = list(tensors)
    distinct = {id(tensor): tensor for tensor in tensors}
    on_cpu = {key: tensor for key, tensor in distinct.items() if tensor.is_cpu}
    sums = {}
    if torch.get_num_threads() > 1 and sum(map(Tensor.numel, on_cpu.values())) * 4 > _WORTH_THREADS_BYTES:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            sums = dict(zip(on_cpu, pool.map(_checksum, on_cpu.values()), strict=True))
    sums |= {key: _checksum(tensor) for key, tensor in distinct.items() if key not in sums}
    return [sums[id(tensor)] for tensor in tensors]


def _checksum(tensor: Tensor) -> bytes:
    digest = xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    data = _flat_bytes(tensor if tensor.layout == torch.strided else tensor.to_dense())
    digest.update((data if data.is_cpu else sums_on_device(data).cpu()).numpy().data)
    return digest.digest()


def sums_on_device(data: Tensor) -> Tensor:
    """Sums of 32-bit words under random 64-bit weights, a universal hash. The data stays on its device."""
    is_aligned = not (len(data) % 4 or data.storage_offset() % 4)
    chunks = (data.view(torch.int32) if is_aligned else data).split(_WORDS_AT_A_TIME)
    return torch.stack([(chunk * _multipliers(data.device)[: len(chunk)]).sum() for chunk in chunks])


@cache
def _multipliers(device: torch.device) -> Tensor:
    random = torch.Generator().manual_seed(0)
    return (
        torch.randint(-(2**62), 2**62, (_WORDS_AT_A_TIME,), generator=random, device="cpu").to(device) * 2 + 1
    )


def _flat_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.contiguous().view(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)).view(torch.uint8)
