"""Brings batches from a DataLoader's worker through its queue, in the fewest bytes that hold them.

PyTorch would send each tensor as new shared memory, and pass its descriptor over a new authenticated
socket. For a batch of token ids, that takes far longer than reading it.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rehit.kv.torch_adapter import PLAIN_TORCH_FUNCTION, register_collate

Arrays = NDArray[Any] | dict[str, NDArray[Any]]


def as_tensors(arrays: Arrays) -> Any:
    if isinstance(arrays, dict):
        return {name: as_tensors(array) for name, array in arrays.items()}
    return torch.from_numpy(arrays.astype(np.int64))


class InTransit:
    """Holds arrays that turn into tensors when they are unpickled from the DataLoader's queue."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensors, (self._arrays,)


def sent_by_value(row: Any) -> Any:
    """A batch's first row, marked so that `default_collate` keeps the batch out of shared memory."""
    if isinstance(row, dict):
        return {name: sent_by_value(tensor) for name, tensor in row.items()}
    return row.as_subclass(_Ids)


class _Ids(torch.Tensor):
    """A tensor of token ids that is pickled by value, and arrives as a plain tensor."""

    __torch_function__ = PLAIN_TORCH_FUNCTION

    def __deepcopy__(self, _: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        values = self.numpy()
        for narrow in (np.uint16, np.int32):
            if np.array_equal(narrowed := values.astype(narrow), values):
                return as_tensors, (narrowed,)
        return as_tensors, (values,)


def _collate(rows: list[torch.Tensor], **_: Any) -> torch.Tensor:
    batch = torch.stack(rows)
    return batch.as_subclass(_Ids) if batch.dtype == torch.int64 else batch


register_collate(_Ids, _collate)
