"""A built data set as one long run of tokens, and the ways to cut it into rows."""

import os
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rehit.core.errors import InputError
from rehit.training.dataset.folder import Folder
from rehit.training.dataset.shards import Shard, check_shard

IGNORED = -100  # the label that PyTorch's losses leave out

_MAX_MAPPED = 20_000  # Linux lets a process have about 65,000 mappings


class Corpus:
    def __init__(self, path: str | os.PathLike[str], verify: bool) -> None:
        self._folder = Folder(path)
        manifest = self._folder.read_manifest()
        self.fingerprint, self.pad_id = manifest.fingerprint, manifest.pad_id
        self._infos = [info for info in manifest.shards if info.tokens]
        self._starts = [0, *accumulate(info.tokens for info in self._infos)]
        self.num_tokens = self._starts[-1]
        paths = [self._folder.shard(info.name) for info in self._infos]
        with ThreadPoolExecutor() as pool:
            found = list(pool.map(partial(check_shard, read_all=verify), paths))
        for number, info in enumerate(self._infos):
            if found[number] != info:
                raise self._damaged(number)
        # Mapped at once, they outlast a rebuild that deletes them.
        self._shards: dict[int, Shard] = {}
        for number in range(min(len(paths), _MAX_MAPPED)):
            self._shard(number)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_shards": {}}

    def copy(self, start: int, stop: int, ids: NDArray[np.int64], labels: NDArray[np.int64] | None) -> None:
        """Write a run of tokens, and their labels, into the start of the arrays."""
        number, at = bisect_right(self._starts, start) - 1, 0
        while start < stop:
            first, shard = self._starts[number], self._shard(number)
            count = min(stop, self._starts[number + 1]) - start
            shard.copy_ids(start - first, start - first + count, ids[at : at + count])
            if labels is not None:
                in_loss, piece = shard.in_loss(start - first, start - first + count), ids[at : at + count]
                labels[at : at + count] = piece if in_loss is None else np.where(in_loss, piece, IGNORED)
            start, at, number = start + count, at + count, number + 1

    def document_bounds(self) -> NDArray[np.int64]:
        """(documents + 1,): where each starts, and where the last ends."""
        ends = (
            self._shard(number).ends.astype(np.int64) + start
            for number, start in enumerate(self._starts[:-1])
        )
        return np.concatenate([np.zeros(1, np.int64), *ends])

    def _shard(self, number: int) -> Shard:
        shard = self._shards.get(number)
        if shard is None:
            if len(self._shards) >= _MAX_MAPPED:
                self._shards.popitem()
            path = self._folder.shard(self._infos[number].name)
            try:
                # Unlike mmap.mmap, this keeps no file descriptor open, and a corpus may have thousands.
                data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
            except (OSError, RuntimeError) as error:
                raise self._damaged(number) from error
            shard = self._shards[number] = Shard(data.numpy())
        return shard

    def _damaged(self, number: int) -> InputError:
        return InputError(
            f"The shard {self._folder.shard(self._infos[number].name)} is damaged or missing. "
            "Run the same `rehit dataset build` again, and it will rebuild only that shard"
        )


def whole_document_rows(bounds: NDArray[np.int64], seq_len: int) -> NDArray[np.int64]:
    """(rows + 1,): each row's first document, when a row takes the next documents for as long as they fit."""
    count = len(bounds) - 1
    following = np.maximum(
        np.searchsorted(bounds, bounds[:-1] + seq_len, "right") - 1, np.arange(1, count + 1)
    )
    firsts = [0]
    while firsts[-1] < count:
        firsts.append(following.item(firsts[-1]))
    return np.array(firsts, np.int64)
