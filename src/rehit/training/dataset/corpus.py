"""A built data set as one long run of tokens, and the ways to cut it into rows."""

import os
from bisect import bisect_right
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rehit.core.errors import InputError
from rehit.training.dataset.folder import Folder
from rehit.training.dataset.shards import Shard, check_shard, read_ids

_MAX_MAPPED = 20_000  # Linux lets a process have about 65,000 mappings


class Corpus:
    """Reads runs of tokens from a data set's memory-mapped shards."""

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
        # Map the shards now, so that they stay readable if a rebuild deletes their files.
        self._shards: dict[int, Shard] = {}
        self.has_masks = False
        for number in range(len(paths)):
            self.has_masks |= self._shard(number).has_masks

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_shards": {}}

    def read(
        self, starts: Iterable[int], length: int, with_masks: bool
    ) -> tuple[NDArray[np.unsignedinteger], NDArray[np.bool_] | None]:
        """The `length` tokens from each start, end to end, and whether each counts in the loss."""
        bounds, shards = self._starts, self._shards
        pieces, widths, masks = [], [], []
        for start in starts:
            number, left = bisect_right(bounds, start) - 1, length
            start -= bounds[number]
            while left:
                shard = shards.get(number) or self._shard(number)
                room = bounds[number + 1] - bounds[number] - start
                stop = start + (left if left < room else room)
                pieces.append(shard.ids[start * shard.width : stop * shard.width])
                widths.append(shard.width)
                if with_masks:
                    masks.append(shard.in_loss(start, stop))
                number, start, left = number + 1, 0, left - (stop - start)
        if widths.count(widths[0]) == len(widths):
            ids = read_ids(pieces, widths[0])
        else:
            ids = np.concatenate(
                [read_ids([piece], width) for piece, width in zip(pieces, widths, strict=True)]
            )
        return ids, np.concatenate(masks) if with_masks else None

    def document_bounds(self) -> NDArray[np.int64]:
        """(documents + 1,): where each starts, and where the last ends."""
        ends = (
            self._shard(number).ends.astype(np.int64) + start
            for number, start in enumerate(self._starts[:-1])
        )
        return np.concatenate([np.zeros(1, np.int64), *ends])

    def has_label(self, start: int, length: int) -> bool:
        """Whether a row has anything to learn. Its first token is never predicted."""
        _, in_loss = self.read([start], length, with_masks=True)
        return in_loss is not None and bool(in_loss[1:].any())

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
