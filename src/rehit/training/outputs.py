"""Splits a module's output into one record per example, and reassembles a batch from records.

A record is a version byte and MessagePack: the output's outline, then each tensor's type, shape and bytes.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from rehit.core.errors import ConfigError
from rehit.kv.tensors import DTYPES, raw_bytes

_VERSION = b"\1"
_TENSOR = "tensor"


class _Piece(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    is_per_token: bool  # its first dimension is the example's length, without padding
    data: memoryview


class Record(msgspec.Struct, array_like=True):
    outline: Any
    pieces: list[_Piece]


class Flattened(NamedTuple):
    outline: Any
    tensors: list[Tensor]


_decode = msgspec.msgpack.Decoder(Record).decode


def flatten(output: Any, batch_size: int) -> Flattened:
    tensors: list[Tensor] = []

    def outline(value: Any, where: str) -> Any:
        if value is None:
            return None
        if isinstance(value, Tensor) and value.shape[:1] == (batch_size,):
            tensors.append(value)
            return _TENSOR
        kind = [type(value).__module__, type(value).__qualname__]
        if isinstance(value, dict) and all(isinstance(name, str) for name in value) and _class(*kind):
            items = {name: item for name, item in value.items() if not _is_kv_cache(name, item)}
            return [*kind, {name: outline(item, f"{where}[{name!r}]") for name, item in items.items()}]
        if isinstance(value, tuple | list):
            kind = kind if _class(*kind) else ["builtins", "tuple"]
            return [*kind, [outline(item, f"{where}[{at}]") for at, item in enumerate(value)]]
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {kind[1]}"
        raise ConfigError(
            f"The frozen module's {where} is {found}. Only tensors with one row an example can be cached, "
            "alone or in tuples and dicts"
        )

    return Flattened(outline(output, "output"), tensors)


def pack(flat: Flattened, per_token: Sequence[bool], lengths: Sequence[int | None]) -> list[bytes]:
    tensors, records = [tensor.detach().cpu() for tensor in flat.tensors], []
    for row, length in enumerate(lengths):
        pieces = []
        for tensor, is_per_token in zip(tensors, per_token, strict=True):
            part = tensor[row, :length] if is_per_token else tensor[row]
            pieces.append(_Piece(str(part.dtype), tuple(part.shape), is_per_token, raw_bytes(part).data))
        records.append(_VERSION + msgspec.msgpack.encode(Record(flat.outline, pieces)))
    return records


def unpack(value: bytes) -> Record | None:
    """None for anything that is not a whole record of this version."""
    try:
        record = _decode(memoryview(value)[1:]) if value[:1] == _VERSION else None
        if record is None or any(len(piece.data) != _size(piece) for piece in record.pieces):
            return None
        return record
    except (msgspec.DecodeError, KeyError):
        return None


def assemble(records: Sequence[Record], padded_length: int | None, device: torch.device) -> Any:
    """The batch's output, with zeros at padded positions."""
    tensors = []
    for pieces in zip(*(record.pieces for record in records), strict=True):
        first = pieces[0]
        if any(piece.shape[first.is_per_token :] != first.shape[first.is_per_token :] for piece in pieces):
            raise ConfigError("The frozen module's output has a shape that depends on the other examples")
        shape = (padded_length or 0, *first.shape[1:]) if first.is_per_token else first.shape
        batch = torch.zeros((len(pieces), *shape), dtype=DTYPES[first.dtype])
        target, row_bytes = raw_bytes(batch).data, batch[0].nbytes
        for row, piece in enumerate(pieces):
            target[row * row_bytes : row * row_bytes + len(piece.data)] = piece.data
        tensors.append(batch.to(device))
    return _filled(records[0].outline, iter(tensors))


def _is_kv_cache(name: str, value: Any) -> bool:
    return name == "past_key_values" or hasattr(value, "get_seq_length")


def _size(piece: _Piece) -> int:
    return int(torch.Size(piece.shape).numel() * DTYPES[piece.dtype].itemsize)


def _filled(outline: Any, tensors: Iterator[Tensor]) -> Any:
    if outline is None or outline == _TENSOR:
        return outline and next(tensors)
    module, name, parts = outline
    kind = _class(module, name)
    if isinstance(parts, dict):
        return (kind or dict)(**{key: _filled(part, tensors) for key, part in parts.items()})
    items = [_filled(part, tensors) for part in parts]
    return items if kind is list else tuple.__new__(kind or tuple, items)


def _class(module: str, name: str) -> Any:
    """The class with a stored name. Only plain containers from modules already imported are allowed."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(kind, type):
        return None
    is_model_output = issubclass(kind, dict) and is_dataclass(kind)
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return kind if is_model_output or is_named_tuple or kind in (dict, OrderedDict, list, tuple) else None
