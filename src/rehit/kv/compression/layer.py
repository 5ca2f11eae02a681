"""One layer's compressed cache. Outside this file, masks and notes are [B, G, S], as attention needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rehit.kv.compression.base import Codes, Quantiser
from rehit.kv.compression.names import EXACT_TAIL, NUM_SINKS
from rehit.kv.compression.packed import Packed, close_gaps


class Coded(NamedTuple):
    """Quantised entries, with the scales that their groups share."""

    entries: Packed
    groups: Packed | None

    @classmethod
    def of(cls, codes: Codes, valid: Tensor) -> Coded:
        """Pack the codes, and leave out runs of slots in which nothing is held."""
        runs = len(valid if codes.groups is None else codes.groups)
        held = valid.unflatten(0, (runs, -1)).any(1)
        live = held.flatten(1).any(1)
        slots = live.repeat_interleave(len(valid) // runs)
        groups = None if codes.groups is None else Packed.of(codes.groups[live], held[live])
        return cls(Packed.of(codes.entries[slots], valid[slots]), groups)

    @classmethod
    def join(cls, parts: tuple[Coded, ...]) -> Coded:
        groups = [part.groups for part in parts if part.groups is not None]
        return cls(Packed.join([part.entries for part in parts]), Packed.join(groups) if groups else None)

    def codes(self) -> Codes:
        return Codes(self.entries.dense(), None if self.groups is None else self.groups.dense())

    def select_sequences(self, indices: Tensor) -> Coded:
        groups = None if self.groups is None else self.groups.select_sequences(indices)
        return Coded(self.entries.select_sequences(indices), groups)


@dataclass
class LayerCache:
    """Entries in order of age: an exact head, quantised runs, and an exact tail that takes new tokens.

    Tensors are replaced, never changed, so a shallow copy is a fork that shares the prompt's memory.
    """

    index: int
    head: Packed
    body: tuple[Coded, ...] = ()
    tail: Packed | None = None
    notes: Tensor | None = None  # a method's own number per entry, such as a score or a position

    @classmethod
    def of(cls, index: int, keys: Tensor, values: Tensor, kept: Tensor | None) -> LayerCache:
        entries = _entries(keys, values)
        return cls(
            index, Packed(entries) if kept is None else Packed.of(*close_gaps(entries, _by_slot(kept)))
        )

    def append(self, keys: Tensor, values: Tensor, real: Tensor | None) -> None:
        """Add new tokens [B, G, Q, h], of which those not `real` [B, Q] are padding."""
        entries = _entries(keys, values)
        new = Packed.of(entries, None if real is None else real.T[:, :, None].expand(entries.shape[:3]))
        self.tail = new if self.tail is None else Packed.join([self.tail, new])

    def read(self, quantiser: Quantiser | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Keys and values [B, G, S, h], and the mask of the slots that hold one, if any is empty."""
        if self.body:
            assert quantiser is not None
            body = Coded.join(self.body)
            positions = self._positions(quantiser)
            if positions is not None:
                positions = positions[self.head.num_slots :][: body.entries.num_slots]
            restored = quantiser.decode(self.index, body.codes(), positions).to(self.head.rows.dtype)
            entries = torch.cat([self.head.dense(), restored, *([self.tail.dense()] if self.tail else [])])
            valid = self.mask() if self._has_gaps() else None
        else:
            whole = Packed.join(self._parts())
            entries, valid = whole.dense(), None if whole.valid is None else whole.valid.permute(1, 2, 0)
        keys, values = entries.permute(1, 2, 0, 3).chunk(2, dim=-1)
        return keys, values, valid

    def mask(self) -> Tensor:
        return torch.cat([part.mask() for part in self._parts()]).permute(1, 2, 0)

    def spread_notes(self, valid: Tensor) -> Tensor:
        """The notes in the shape of `valid`, the mask of the entries that have one."""
        assert self.notes is not None
        return self.notes.new_zeros(valid.shape).masked_scatter_(valid, self.notes)

    def append_notes(self, new: Tensor) -> Tensor:
        """Give notes [B, Q] to the tokens just appended. Returns all notes, spread."""
        assert self.notes is not None
        heads = self.head.rows.shape[1:3] if self.head.valid is None else self.head.valid.shape[1:]
        valid = self.mask() if self._has_gaps() else None
        older = (
            self.notes.view(*heads, -1) if valid is None else self.spread_notes(valid[..., : -new.shape[1]])
        )
        notes = torch.cat([older, new[:, None].expand(*heads, -1).to(older.dtype)], dim=-1)
        self.notes = notes.flatten() if valid is None else notes[valid]
        return notes

    def evict(self, kept: Tensor) -> None:
        """Free every entry outside the mask. Quantised entries are never quantised a second time."""
        valid = self.mask()
        kept = kept & valid
        if self.notes is not None:
            self.notes = self.notes[kept[valid]]
        masks = _by_slot(kept).split([part.num_slots for part in self._parts()])
        if not self.body:
            self.head = Packed.of(*close_gaps(Packed.join(self._parts()).dense(), _by_slot(kept)))
            self.tail = None
            return
        self.head = Packed.of(*close_gaps(self.head.dense(), masks[0]))
        pieces = zip(self.body, masks[1:], strict=False)
        self.body = tuple(Coded.of(piece.codes(), mask) for piece, mask in pieces if mask.any())
        if self.tail is not None:
            self.tail = Packed.of(*close_gaps(self.tail.dense(), masks[-1])) if masks[-1].any() else None

    def quantise(self, quantiser: Quantiser) -> None:
        """Quantise all exact entries but the sinks and the latest ones."""
        exact = self.tail if self.body else Packed.join(self._parts())
        if exact is None:
            return
        dense, valid = exact.dense(), exact.mask()
        ordinal = valid.cumsum(0)
        sinks = valid & (ordinal <= (0 if self.body else NUM_SINKS))
        latest = valid & ~sinks & (ordinal > ordinal[-1] - EXACT_TAIL)
        middle = valid & ~sinks & ~latest
        if not middle.any():
            return
        positions = self._positions(quantiser)
        if positions is not None:
            positions = close_gaps(positions[-len(valid) :, ..., None], middle)[0][..., 0]
        entries, held = close_gaps(dense, middle, quantiser.group_size)
        new = Coded.of(quantiser.encode(self.index, entries.float(), held, positions), held)
        if not self.body:
            self.head = Packed.of(*close_gaps(dense, sinks))
        # The first piece stays apart, since forks share it.
        self.body = (*self.body[:1], Coded.join((*self.body[1:], new)))
        self.tail = Packed.of(*close_gaps(dense, latest))

    def select_sequences(self, indices: Tensor) -> None:
        if self.notes is not None:
            valid = self.mask()
            self.notes = self.spread_notes(valid)[indices][valid[indices]]
        self.head = self.head.select_sequences(indices)
        self.body = tuple(piece.select_sequences(indices) for piece in self.body)
        self.tail = None if self.tail is None else self.tail.select_sequences(indices)

    def tensors(self) -> Iterator[Tensor]:
        parts = [*self._parts(), *(piece.groups for piece in self.body if piece.groups is not None)]
        held = [self.notes, *(tensor for part in parts for tensor in part)]
        return (tensor for tensor in held if tensor is not None)

    def _has_gaps(self) -> bool:
        return any(part.valid is not None for part in self._parts())

    def _parts(self) -> list[Packed]:
        return [self.head, *(piece.entries for piece in self.body), *([self.tail] if self.tail else [])]

    def _positions(self, quantiser: Quantiser) -> Tensor | None:
        """Each slot's position [S, B, G]. A quantiser that chains layers keeps them in layer 0's notes."""
        return (
            _by_slot(self.spread_notes(self.mask())) if quantiser.chains_layers and self.index == 0 else None
        )


def _entries(keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.permute(2, 0, 1, 3), values.permute(2, 0, 1, 3)], dim=-1).detach().contiguous()


def _by_slot(by_head: Tensor) -> Tensor:
    return by_head.permute(2, 0, 1)
