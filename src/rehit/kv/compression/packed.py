"""Rows for the slots of a cache, with no memory spent on the slots that are empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Packed(NamedTuple):
    """Cache rows without their empty slots, oldest first. Immutable, so caches can share one."""

    rows: Tensor  # [S, B, G, width] when no slot is empty; otherwise [held, width], in that order
    valid: Tensor | None = None  # [S, B, G]

    @classmethod
    def of(cls, dense: Tensor, valid: Tensor | None) -> Packed:
        """Pack `dense` [S, B, G, width], leaving its slots where they are."""
        if valid is None or valid.all():
            return cls(dense.contiguous())
        return cls(dense[valid], valid.contiguous())

    @classmethod
    def join(cls, parts: Sequence[Packed]) -> Packed:
        if len(parts) == 1:
            return parts[0]
        if all(part.valid is None for part in parts):
            return cls(torch.cat([part.rows for part in parts]))
        return cls(
            torch.cat([part.rows.flatten(0, -2) for part in parts]), torch.cat([p.mask() for p in parts])
        )

    @property
    def num_slots(self) -> int:
        return len(self.rows if self.valid is None else self.valid)

    def mask(self) -> Tensor:
        if self.valid is None:
            return torch.ones(self.rows.shape[:3], dtype=torch.bool, device=self.rows.device)
        return self.valid

    def dense(self) -> Tensor:
        """[S, B, G, width]. An empty slot repeats another row, so it is finite, and must be masked."""
        if self.valid is None:
            return self.rows
        if not len(self.rows):
            return self.rows.new_zeros(*self.valid.shape, self.rows.shape[-1])
        index = (self.valid.flatten().cumsum(0) - 1).clamp_(min=0)
        return self.rows.index_select(0, index).unflatten(0, self.valid.shape)

    def select_sequences(self, indices: Tensor) -> Packed:
        return Packed.of(self.dense()[:, indices], None if self.valid is None else self.valid[:, indices])


def close_gaps(dense: Tensor, kept: Tensor, multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Move each head's `kept` [S, B, G] rows to the front, in order. Returns the rows and their mask."""
    counts = kept.sum(0)
    num_slots = -(-int(counts.max()) // multiple) * multiple
    slots = torch.arange(num_slots, device=kept.device)
    order = (~kept).to(torch.uint8).argsort(dim=0, stable=True)[slots.clamp(max=len(kept) - 1)]
    heads = torch.arange(counts.numel(), device=kept.device).view(counts.shape)
    rows = dense.flatten(0, 2).index_select(0, (order * counts.numel() + heads).flatten())
    return rows.view(num_slots, *dense.shape[1:]), slots[:, None, None] < counts
