"""Vectors as stored: a version byte, the stored and returned element types, a spare byte, the elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rehit.core.errors import InputError

Matrix = NDArray[Any]

_HEADER_BYTES = 4
_TYPES = {
    ord(code): np.dtype(name)
    for code, name in zip(
        "efdbBhiq?", ("<f2", "<f4", "<f8", "i1", "u1", "<i2", "<i4", "<i8", "?"), strict=True
    )
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def as_matrix(result: Any, num_items: int) -> Matrix:
    """What an embedding function returned, checked to hold one row for each item."""
    if isinstance(result, list | tuple) and result and hasattr(result[0], "detach"):
        result = [_from_tensor(row) for row in result]
    try:
        matrix = np.asarray(_from_tensor(result) if hasattr(result, "detach") else result)
    except ValueError:
        raise InputError("the embedding function returned vectors of different lengths") from None
    if matrix.dtype not in _CODES:
        raise InputError(f"the embedding function returned {type(result).__name__}, not an array of numbers")
    if matrix.ndim != 2 or len(matrix) != num_items or not matrix.size:
        raise InputError(
            f"the embedding function was given {num_items} items and returned shape {matrix.shape}; "
            "it must return one vector for each"
        )
    return matrix


def _from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def encode_rows(matrix: Matrix) -> list[bytes]:
    stored = matrix
    if matrix.dtype == np.float64:  # lists of Python floats often began as float32
        with np.errstate(over="ignore"):
            narrow = matrix.astype(np.float32)
        stored = narrow if np.array_equal(narrow, matrix) else matrix
    header = bytes((1, _CODES[stored.dtype], _CODES[matrix.dtype], 0))
    return [header + row.tobytes() for row in stored]


def is_vector(value: bytes) -> bool:
    size = len(value) - _HEADER_BYTES
    if size <= 0 or value[0] != 1 or value[1] not in _TYPES or value[2] not in _TYPES:
        return False
    return size % _TYPES[value[1]].itemsize == 0


def decode_rows(values: Sequence[bytes]) -> Matrix | None:
    """One new array; None if the vectors differ in length."""
    first = values[0]
    if len(set(map(len, values))) == 1:
        table = np.frombuffer(b"".join(values), np.uint8).reshape(len(values), -1)
        if (table[:, :_HEADER_BYTES] == table[0, :_HEADER_BYTES]).all():
            return table[:, _HEADER_BYTES:].view(_TYPES[first[1]]).astype(_TYPES[first[2]])
    rows = [np.frombuffer(row, _TYPES[row[1]], offset=_HEADER_BYTES).astype(_TYPES[row[2]]) for row in values]
    return np.stack(rows) if len(set(map(len, rows))) == 1 else None


def unit_length(matrix: Matrix) -> Matrix:
    lengths = np.linalg.norm(matrix, axis=-1, keepdims=True)
    return np.asarray(matrix / np.where(lengths > 0, lengths, 1))
