"""Vectors as stored: a version byte, the stored and returned element types, a spare byte, the elements."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rehit.core.errors import InputError

Matrix = NDArray[Any]

_HEADER_BYTES = 4
_NAMES = ("<f2", "<f4", "<f8", "i1", "u1", "<i2", "<u2", "<i4", "<u4", "<i8", "<u8", "?")
_TYPES = {code: np.dtype(name) for code, name in zip(b"efdbBhHiIqQ?", _NAMES, strict=True)}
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


class MatrixBuilder:
    """Gathers stored vectors into one new array. Its element type is wide enough for all of them."""

    def __init__(self, num_rows: int) -> None:
        self.matrix: Matrix = np.empty((num_rows, 0), bool)
        self.is_ragged = False  # then `matrix` is incomplete

    def fill(self, values: Mapping[int, bytes]) -> None:
        """`values` are by row."""
        alike: defaultdict[tuple[bytes, int], list[int]] = defaultdict(list)
        for row, value in values.items():
            alike[value[:_HEADER_BYTES], len(value)].append(row)
        for (header, length), rows in alike.items():
            joined = np.frombuffer(b"".join([values[row] for row in rows]), np.uint8).reshape(-1, length)
            block, dtype = joined[:, _HEADER_BYTES:].view(_TYPES[header[1]]), _TYPES[header[2]]
            if not self.matrix.size:
                self.matrix = np.zeros((len(self.matrix), block.shape[1]), dtype)
            if block.shape[1] != self.matrix.shape[1]:
                self.is_ragged = True
                continue
            self.matrix = self.matrix.astype(np.result_type(self.matrix, dtype), copy=False)
            self.matrix[rows] = block


def unit_length(matrix: Matrix) -> Matrix:
    lengths = np.linalg.norm(matrix, axis=-1, keepdims=True)
    return np.asarray(matrix / np.where(lengths > 0, lengths, 1))
