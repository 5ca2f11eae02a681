"""A DataLoader that reads several batches in one call, and brings them from a worker together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from rehit.training.dataset.transport import Arrays, InTransit, as_tensors

_TOKENS_A_READ = 1 << 18


class Rows(NamedTuple):
    read: Callable[[Sequence[int]], Arrays]
    size: Callable[[], int]  # it changes when an epoch is resumed
    length: int


class BatchLoader(DataLoader):
    def __init__(self, rows: Rows, batch_size: int, drop_last: bool, **options: Any) -> None:
        self._groups = _Groups(rows, batch_size, drop_last)
        super().__init__(self._groups, None, collate_fn=_delivered, **options)

    def __len__(self) -> int:
        return -(-self._groups.num_rows() // self._groups.batch_size)

    def __iter__(self) -> Iterator[Any]:
        size = self._groups.batch_size
        for group in super().__iter__():
            yield from split(group, lambda tensor: tensor.split(size))


def split(batch: Any, cut: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> list[Any]:
    """The parts of a tensor, or of a dict of tensors."""
    if not isinstance(batch, dict):
        return list(cut(batch))
    return [dict(zip(batch, part, strict=True)) for part in zip(*map(cut, batch.values()), strict=True)]


class _Groups(Dataset):
    def __init__(self, rows: Rows, batch_size: int, drop_last: bool) -> None:
        self._rows, self.batch_size, self._drop_last = rows, batch_size, drop_last
        self._size = batch_size * max(1, _TOKENS_A_READ // (batch_size * rows.length))

    def num_rows(self) -> int:
        count = self._rows.size()
        return count - count % self.batch_size if self._drop_last else count

    def __len__(self) -> int:
        return -(-self.num_rows() // self._size)

    def __getitem__(self, index: int) -> Arrays:
        return self._rows.read(range(index * self._size, min((index + 1) * self._size, self.num_rows())))


def _delivered(arrays: Arrays) -> Any:
    return InTransit(arrays) if get_worker_info() else as_tensors(arrays)
