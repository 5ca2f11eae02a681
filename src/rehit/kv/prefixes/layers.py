"""Turns a transformers `DynamicCache` into pages and snapshots, and back.

A page holds the keys and values of 16 tokens for every attention layer. Sliding layers are recorded before
they forget, so any prefix can be restored. A recurrent layer has only its state after a token: a snapshot.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from rehit.core.entry import Entry
from rehit.kv.pages import Page
from rehit.kv.prefixes.identity import Unsupported
from rehit.kv.tensors import DTYPES, raw_bytes

PAGE_TOKENS = 16

_WITHOUT_STATE = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")

Columns = dict[int, Tensor]  # [batch, heads, tokens, width]; at 2 × layer the keys, and next the values


class _Group(NamedTuple):
    """Tensors of one shape, which lie together in a page as [slots, heads, tokens, width]."""

    dtype: str
    device: str
    heads: int
    width: int
    slots: list[int]


def recurrent_layers(cache: DynamicCache) -> list[Any]:
    """The layers that need snapshots. Raises for a cache that holds anything else."""
    if getattr(cache, "offloading", False):
        raise Unsupported("the cache is offloaded")
    layers = [layer for layer in cache.layers if type(layer).__name__ not in _WITHOUT_STATE]
    for name in {type(layer).__name__ for layer in layers}:
        if not name.startswith("LinearAttention"):
            raise Unsupported(f"the cache has a {name}")
    return layers


def held_tensors(cache: Any) -> Iterator[Tensor]:
    for layer in getattr(cache, "layers", ()):
        for value in vars(layer).values():
            for item in value.values() if isinstance(value, dict) else (value,):
                if isinstance(item, Tensor):
                    yield item


class Recorder:
    """Stands in for a cache's `update`, and keeps what the model passes to it."""

    def __init__(self, cache: DynamicCache) -> None:
        self._update = cache.update
        self._parts: defaultdict[int, list[Tensor]] = defaultdict(list)

    def __call__(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._parts[2 * layer_idx].append(key_states)
        self._parts[2 * layer_idx + 1].append(value_states)
        return self._update(key_states, value_states, layer_idx, *args, **kwargs)

    def take(self, num_columns: int, leave: int = 0) -> Columns:
        """All that was recorded. The last `leave` columns also stay for the next call."""
        parts, self._parts = self._parts, defaultdict(list)
        columns = {slot: each[0] if len(each) == 1 else torch.cat(each, -2) for slot, each in parts.items()}
        if any(tensor.ndim != 4 or tensor.shape[2] != num_columns for tensor in columns.values()):
            raise Unsupported("the model does not cache one key and value a token")
        for slot, tensor in columns.items() if leave else ():
            self._parts[slot].append(tensor[:, :, -leave:].clone())
        return columns


class PagePacker:
    """Cuts one row of recorded columns into pages. Page 0 would begin at the column `offset`."""

    def __init__(self, columns: Columns, row: int, offset: int) -> None:
        slots = defaultdict(list)
        for slot, tensor in sorted(columns.items()):
            slots[str(tensor.dtype), str(tensor.device), tensor.shape[1], tensor.shape[3]].append(slot)
        self._groups = [_Group(*shape, each) for shape, each in slots.items()]
        self._columns, self._row, self._offset = columns, row, offset

    def __call__(self, index: int) -> Page:
        start = self._offset + index * PAGE_TOKENS
        stacks = (
            torch.stack(
                [self._columns[slot][self._row, :, start : start + PAGE_TOKENS] for slot in group.slots]
            )
            for group in self._groups
        )
        return b"".join(raw_bytes(stack.detach().cpu()).data for stack in stacks), {"groups": self._groups}


class PageUnpacker:
    """Gathers the pages of a batch's rows into columns, with zeros for padding."""

    def __init__(self, num_rows: int, num_columns: int) -> None:
        self._shape = num_rows, num_columns
        self._groups: list[_Group] = []
        self._buffers: list[Any] = []  # bytes, as [slots, rows, heads, columns, bytes of a width]

    def add(self, entry: Entry, row: int, column: int) -> None:
        if not self._groups:
            self._groups = [_Group(*each) for each in entry.meta["groups"]]
            rows, columns = self._shape
            self._buffers = [
                np.zeros((len(slots), rows, heads, columns, width * DTYPES[dtype].itemsize), np.uint8)
                for dtype, _, heads, width, slots in self._groups
            ]
        start = 0
        for buffer in self._buffers:
            shape = (buffer.shape[0], buffer.shape[2], PAGE_TOKENS, buffer.shape[4])
            page = np.frombuffer(entry.value, np.uint8, math.prod(shape), start).reshape(shape)
            buffer[:, row, :, column : column + PAGE_TOKENS] = page
            start += page.size

    def fill(
        self, cache: DynamicCache, rows: list[int], num_columns: int, device: torch.device | None
    ) -> None:
        """`rows` says which row each of the cache's sequences takes. `device` replaces the recorded ones."""
        columns: Columns = {}
        for group, buffer in zip(self._groups, self._buffers, strict=True):
            stack = torch.from_numpy(buffer).view(DTYPES[group.dtype])[:, :, :, :num_columns]
            stack = stack.to(device or group.device)
            columns |= zip(group.slots, stack if len(rows) == stack.shape[1] else stack[:, rows], strict=True)
        for index in sorted({slot // 2 for slot in columns}):
            keys, values = columns[2 * index], columns[2 * index + 1]
            if index < len(cache.layers) and type(cache.layers[index]).__name__ == "DynamicLayer":
                cache.update(keys[:, :, :1], values[:, :, :1], index)  # `update` would copy them all
                cache.layers[index].keys, cache.layers[index].values = keys, values
            else:
                cache.update(keys, values, index)


def take_snapshot(cache: DynamicCache) -> bytes:
    """The recurrent state of the batch's first sequence."""

    def packed(value: Any) -> Any:
        if isinstance(value, Tensor):
            row = (value[:1] if value.ndim else value).detach()
            return "tensor", str(row.dtype), str(row.device), tuple(row.shape), raw_bytes(row.cpu()).data
        if isinstance(value, dict):
            return "dict", [
                (key, packed(item)) for key, item in value.items() if key not in ("keys", "values")
            ]
        if isinstance(value, torch.dtype | torch.device):
            return type(value).__name__, str(value)
        return "plain", value

    return msgspec.msgpack.encode([packed(vars(layer)) for layer in recurrent_layers(cache)])


def restore_snapshot(
    cache: DynamicCache, snapshot: bytes, batch_size: int, device: torch.device | None
) -> None:
    def unpacked(kind: str, value: Any, *rest: Any) -> Any:
        if kind == "tensor":
            place, shape, data = rest
            row = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(DTYPES[value]).view(shape)
            row = row.to(device or place)
            return row.repeat_interleave(batch_size, 0) if shape else row
        if kind == "dict":
            return {key: unpacked(*item) for key, item in value}
        if kind == "device":
            return device or torch.device(value)
        return DTYPES[value] if kind == "dtype" else value

    for layer, state in zip(recurrent_layers(cache), msgspec.msgpack.decode(snapshot), strict=True):
        vars(layer).update(unpacked(*state))
