"""TokenDataset: rows of tokens for PyTorch's DataLoader and the transformers Trainer."""

import operator
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from rehit.core.errors import ConfigError
from rehit.kv.torch_adapter import is_accelerate_running
from rehit.library.checks import checked_count
from rehit.training.dataset.corpus import Corpus, whole_document_rows
from rehit.training.dataset.loader import BatchLoader, Rows, split
from rehit.training.dataset.order import shuffled
from rehit.training.dataset.transport import Arrays, as_tensors, sent_by_value

_IGNORED = -100  # the label that PyTorch's losses leave out
_PACKINGS = ("concat", "whole", "none")
_TOO_LONG = ("refuse", "drop", "truncate")
_BLOCK = 4096  # positions that are shuffled at a time


class TokenDataset(torch.utils.data.Dataset):
    """Serves the output of `rehit dataset build` to PyTorch.

    An item is a tensor of ids or, with `labels`, a model's inputs. Conversations have labels by default.

    `packing` fills rows of `seq_len`: "concat", the default for text, cuts the corpus into them and drops the
    remainder; "whole" takes as many whole documents as fit; "none", the default for conversations, takes one.
    The last two pad a row. With no `seq_len`, an item is one document, however long.

    `too_long` says what to do with documents longer than a row, which `num_too_long` counts. By default,
    text is truncated and conversations are refused.

    With `shuffle`, the order depends only on `seed` and the epoch, and each rank sees its own share of it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        seq_len: int | None = None,
        *,
        packing: Literal["concat", "whole", "none"] | None = None,
        labels: bool | None = None,
        too_long: Literal["refuse", "drop", "truncate"] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        verify: bool = True,
    ) -> None:
        if seq_len is not None:
            seq_len = checked_count("seq_len", seq_len)
        for name, given, choices in (("packing", packing, _PACKINGS), ("too_long", too_long, _TOO_LONG)):
            if given not in (None, *choices):
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {given!r}")
        if not hasattr(seed, "__index__"):
            raise ConfigError(f"seed must be a whole number, the same on every rank, not {seed!r}")
        if (rank, world_size) != (None, None) and (rank is None or not 0 <= rank < (world_size or 0)):
            raise ConfigError(f"rank must be 0 or more and below world_size, not {rank} of {world_size}")
        self._corpus = Corpus(path, verify)
        self.fingerprint, self.num_tokens = self._corpus.fingerprint, self._corpus.num_tokens
        self.seq_len, self._labels = seq_len, self._corpus.has_masks if labels is None else labels
        is_masked = self._labels and self._corpus.has_masks
        self._packing = (packing or ("none" if is_masked else "concat")) if seq_len else "none"
        self._seed = seed if shuffle else None
        self._given_share = None if rank is None or world_size is None else (rank, world_size)
        self._parents_share: tuple[int, int] | None = None  # for a spawned worker, which is in no group
        self._cursor = torch.zeros(2, dtype=torch.int64).share_memory_()  # persistent workers see it change
        self._block: tuple[int, int, list[int]] = (0, 0, [])  # an epoch, a position, and the rows from there
        if seq_len and self._packing == "concat":
            self._num_rows = self.num_tokens // seq_len
            if not self._num_rows:
                raise ConfigError(
                    f"{path} holds {self.num_tokens} tokens, fewer than one seq_len of {seq_len}"
                )
        else:
            self._bounds = self._corpus.document_bounds()
            self._firsts = (
                whole_document_rows(self._bounds, seq_len) if seq_len and packing == "whole" else None
            )
            self._num_rows = len(self._bounds if self._firsts is None else self._firsts) - 1
        self.num_too_long = 0
        self._kept: NDArray[np.int64] | None = None  # the rows that are served, if some are left out
        if seq_len and (is_masked or too_long or self._packing != "concat"):
            self._handle_too_long(seq_len, too_long or ("refuse" if is_masked else "truncate"), is_masked)

    def _handle_too_long(self, seq_len: int, action: str, is_masked: bool) -> None:
        is_concat = self._packing == "concat"
        if is_concat and action == "drop":
            raise ConfigError(
                'too_long="drop" leaves out whole documents, so it needs packing "whole" or "none"'
            )
        bounds = self._corpus.document_bounds() if is_concat else self._bounds
        lengths = np.diff(bounds)
        self.num_too_long = int((lengths > seq_len).sum())
        found = (
            f"{self.num_too_long:,} of {len(lengths):,} {'conversations' if is_masked else 'documents'} are "
            f"longer than seq_len={seq_len}; the longest has {lengths.max():,} tokens"
        )
        if self.num_too_long and action == "refuse":
            raise ConfigError(f'{found}. Raise seq_len, or pass too_long="drop" or "truncate"')
        if not self.num_too_long or (action == "truncate" and not is_masked):
            return
        if is_concat:
            starts, is_cut = np.arange(self._num_rows) * seq_len, np.ones(self._num_rows, bool)
        else:
            edges = bounds if self._firsts is None else bounds[self._firsts]
            starts, is_cut = edges[:-1], np.diff(edges) > seq_len
        is_kept = ~is_cut
        if action == "truncate":  # the loss of a row without a label is NaN
            is_kept[is_cut] = [self._corpus.has_label(start, seq_len) for start in starts[is_cut].tolist()]
        self._kept = np.flatnonzero(is_kept)
        self._num_rows = len(self._kept)
        if not self._num_rows:
            raise ConfigError(f"{found}, and no row is left to learn from. Raise seq_len")

    def set_epoch(self, epoch: int, consumed: int = 0) -> None:
        """Set the order of the next epoch. To resume, pass how many of its rows all ranks have consumed."""
        if epoch < 0 or not 0 <= consumed <= self._num_rows:
            raise ConfigError(f"An epoch has {self._num_rows} rows: cannot start epoch {epoch} at {consumed}")
        self._cursor.copy_(torch.tensor([epoch, consumed]))

    def __len__(self) -> int:
        """Every rank gets the same number of rows, so an epoch leaves out up to world_size - 1 rows."""
        return (self._num_rows - int(self._cursor[1])) // self._share()[1]

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if self.seq_len is None and len(indices) != 1:
            return [self[index] for index in indices]
        rows = split(as_tensors(self._batch(indices)), torch.unbind)
        if len(rows) > 1 and torch.utils.data.get_worker_info():
            rows[0] = sent_by_value(rows[0])
        return rows

    def loader(self, batch_size: int, *, drop_last: bool = False, **options: Any) -> BatchLoader:
        """Return a faster `DataLoader`. It gives the same batches, read in bulk instead of row by row."""
        if self.seq_len is None:
            raise ConfigError("loader() needs a seq_len")
        batch_size = checked_count("batch_size", batch_size)
        if unfit := options.keys() & {"shuffle", "sampler", "batch_sampler", "collate_fn"}:
            raise ConfigError(
                f"loader() takes no {min(unfit)}. Set shuffle on the data set, or use a DataLoader"
            )
        return BatchLoader(Rows(self._batch, self.__len__, self.seq_len), batch_size, drop_last, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_parents_share": self._share()}

    def _share(self) -> tuple[int, int]:
        """The rank and world size.

        Read late, since a script may join its process group after loading data.
        """
        if self._given_share or self._seed is None:
            return self._given_share or (0, 1)
        if self._parents_share and torch.utils.data.get_worker_info():
            return self._parents_share
        if is_accelerate_running():
            return 0, 1  # the Trainer and Accelerate split what they get; a second split would lose rows
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    def _rows_at(self, indices: Sequence[int]) -> list[int]:
        (rank, world_size), (epoch, consumed) = self._share(), self._cursor.tolist()
        count = (self._num_rows - consumed) // world_size
        if not -count <= min(indices) <= max(indices) < count:
            raise IndexError(f"index {max(indices, key=abs)} is outside a data set of {count} rows")
        positions = [consumed + rank + operator.index(index) % count * world_size for index in indices]
        if self._seed is None:
            return positions
        block_epoch, first, block = self._block
        if block_epoch != epoch or not first <= min(positions) <= max(positions) < first + len(block):
            first = min(positions)
            if max(positions) - first >= _BLOCK:  # as when a sampler shuffles again
                return shuffled(positions, self._num_rows, self._seed, epoch)
            block = shuffled(
                range(first, min(first + _BLOCK, self._num_rows)), self._num_rows, self._seed, epoch
            )
            self._block = epoch, first, block
        return [block[position - first] for position in positions]

    def _batch(self, indices: Sequence[int]) -> Arrays:
        rows, length = self._rows_at(indices), self.seq_len
        if self._kept is not None:
            rows = self._kept[rows].tolist()
        if self._packing != "concat" or not length:
            items = [self._documents(row) for row in rows]
            arrays = {name: np.stack([item[name] for item in items]) for name in items[0]}
            return arrays if self._labels else arrays["input_ids"]
        ids, in_loss = self._corpus.read([row * length for row in rows], length, self._labels)
        ids = ids.reshape(len(rows), length)
        if in_loss is None:
            return ids
        return {
            "input_ids": ids,
            "labels": np.where(in_loss.reshape(ids.shape), ids.astype(np.int32), _IGNORED),
        }

    def _documents(self, row: int) -> dict[str, Any]:
        first, end = (row, row + 1) if self._firsts is None else self._firsts[row : row + 2].tolist()
        start, stop = self._bounds.item(first), self._bounds.item(end)
        length = self.seq_len or stop - start
        filled = min(length, stop - start)
        ids, labels = np.full(length, self._corpus.pad_id, np.int32), np.full(length, _IGNORED, np.int32)
        ids[:filled], in_loss = self._corpus.read([start], filled, self._labels)
        if in_loss is None:
            return {"input_ids": ids}
        np.copyto(labels[:filled], ids[:filled], where=in_loss)
        if self._firsts is None:
            return {"input_ids": ids, "labels": labels, "attention_mask": np.arange(length) < filled}
        # Positions that start again tell transformers to keep attention inside each document.
        starts = self._bounds[first:end] - start
        labels[starts] = _IGNORED
        positions = np.arange(length) - np.repeat(starts, np.diff(starts, append=length))
        return {"input_ids": ids, "labels": labels, "position_ids": positions}
