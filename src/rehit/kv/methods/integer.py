"""int8 and int4, in KIVI's layout (arXiv 2402.02750).

Keys have outlier channels, so each channel is scaled over a run of 32 tokens; values are scaled per token.
With 16-bit scales and a head size of 64, int4 takes 4.75 bits a value.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.kv.compression.base import Codes, Quantiser


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Codes of 2, 4 or 8 bits as bytes. Each byte takes one from every part of the last axis."""
    parts = codes.to(torch.uint8).chunk(8 // bits, dim=-1)
    return sum((part << (bits * place) for place, part in enumerate(parts[1:], 1)), parts[0])


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1)


def to_half(values: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return values.clamp(-limit, limit).half()


@dataclass(frozen=True)
class Integer(Quantiser):
    bits: int

    group_size = 32

    def encode(self, layer: int, entries: Tensor, valid: Tensor, positions: Tensor | None) -> Codes:
        runs = entries.unflatten(0, (-1, self.group_size))
        # An empty slot takes its run's first entry, so that it does not stretch the run's range.
        keys, values = torch.where(valid.view(*runs.shape[:-1], 1), runs, runs[:, :1]).chunk(2, dim=-1)
        key_codes, key_range = self._round(keys, dim=1)
        value_codes, value_range = self._round(values, dim=-1)
        codes = pack_bits(torch.cat([key_codes, value_codes], dim=-1), self.bits)
        return Codes(torch.cat([codes, value_range.view(torch.uint8)], dim=-1).flatten(0, 1), key_range[:, 0])

    def decode(self, layer: int, codes: Codes, positions: Tensor | None) -> Tensor:
        assert codes.groups is not None
        runs = codes.entries.unflatten(0, (-1, self.group_size))
        entries = unpack_bits(runs[..., :-4], self.bits).float()
        ranges = codes.groups[:, None], runs[..., -4:].contiguous().view(torch.float16)
        for half, low_and_step in zip(entries.chunk(2, dim=-1), ranges, strict=True):
            low, step = low_and_step.float().chunk(2, dim=-1)
            torch.addcmul(low, half, step, out=half)
        return entries.flatten(0, 1)

    def _round(self, values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The codes, and each group's lowest value followed by its step."""
        top = 2**self.bits - 1
        low = to_half(values.amin(dim, keepdim=True))
        step = to_half((values.amax(dim, keepdim=True) - low) / top)
        codes = ((values - low) / step.float().clamp(min=1e-9)).round().clamp(0, top)
        return codes, torch.cat([low, step], dim=-1)
