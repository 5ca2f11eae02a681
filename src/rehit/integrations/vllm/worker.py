"""The connector's half in each of vLLM's workers: copies blocks to and from the store, on its own threads."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from rehit.core.errors import ConfigError
from rehit.integrations.vllm.transfers import Load, Save
from rehit.kv.pages import Page, PageStore, key_beside
from rehit.kv.tensors import raw_bytes

log = logging.getLogger("rehit")

_COPY_BYTES = 32_000_000  # between the device and the host at a time


class Worker:
    """A page is one block of every layer that this rank holds. Its bytes are opaque, so any layout works."""

    def __init__(self, pages: PageStore, layers: Mapping[str, Tensor], num_blocks: int, rank: str) -> None:
        if any(len(tensor) % num_blocks for tensor in layers.values()):
            raise ConfigError(
                "RehitConnector needs vLLM 0.32 or later, whose KV tensors begin with the block"
            )
        distinct = {tensor.data_ptr(): tensor for _, tensor in sorted(layers.items())}  # layers may share
        # A kernel may split each block into several smaller ones.
        self._layers = [
            tensor.unflatten(0, (num_blocks, -1)).view(torch.uint8) for tensor in distinct.values()
        ]
        self._sizes = [layer[0].numel() for layer in self._layers]
        self._blocks_a_copy = max(_COPY_BYTES // sum(self._sizes), 1)
        layout = [(name, tensor.dtype, tensor.shape[1:]) for name, tensor in sorted(layers.items())]
        self._part = blake3(repr((rank, layout, self._sizes)).encode()).hexdigest()
        self._pages, self._device = pages, self._layers[0].device
        self._device_module = torch.get_device_module(self._device)
        # Loads have threads of their own, since a request waits for each.
        self._loaders, self._saver = ThreadPoolExecutor(2, "rehit-load"), ThreadPoolExecutor(1, "rehit-save")
        self._loaded: deque[tuple[str, list[int]]] = deque()  # a request, and the blocks that were not filled
        self._saved: deque[str] = deque()
        self._failed_blocks: set[int] = set()

    def start(self, transfers: Iterable[Load | Save]) -> None:
        # On the engine's stream, a copy follows the passes that used its blocks, and precedes later ones.
        stream = None if self._device.type == "cpu" else self._device_module.current_stream(self._device)
        for transfer in transfers:
            if isinstance(transfer, Load):
                self._loaders.submit(self._load, transfer, stream)
            else:
                self._saver.submit(self._save, transfer, stream)

    def take_finished(self) -> tuple[set[str], set[str]]:
        """The requests whose saves, and whose loads, have ended since the last call."""
        loaded = dict(self._loaded.popleft() for _ in range(len(self._loaded)))
        self._failed_blocks.update(*loaded.values())
        return {self._saved.popleft() for _ in range(len(self._saved))}, set(loaded)

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def close(self) -> None:
        self._loaders.shutdown()
        self._saver.shutdown()

    def _load(self, load: Load, stream: Any) -> None:
        done = 0
        try:
            entries = self._pages.load([key_beside(key, self._part) for key in load.keys])
            while batch := list(islice(entries, self._blocks_a_copy)):
                pages = torch.from_numpy(np.stack([np.frombuffer(entry.value, np.uint8) for entry in batch]))
                with torch.inference_mode(), self._device_module.stream(stream):
                    self._write(load.block_ids[done : done + len(batch)], pages.to(self._device))
                done += len(batch)
        except Exception:
            log.exception("rehit could not load pages, which vLLM will compute again")
        finally:
            self._loaded.append((load.request_id, load.block_ids[done:]))

    def _save(self, save: Save, stream: Any) -> None:
        try:
            keys = [key_beside(key, self._part) for key in save.keys]
            with torch.inference_mode(), self._device_module.stream(stream):
                self._pages.save(save.label, keys, save.num_stored, self._reader(save))
            if save.num_stored < len(keys):
                self._pages.store.flush()  # the scheduler's markers must not come before the pages
        except Exception:
            log.exception("rehit could not save pages")
        finally:
            self._saved.append(save.request_id)

    def _write(self, block_ids: list[int], pages: Tensor) -> None:
        index = torch.tensor(block_ids, device=self._device)
        for layer, part in zip(self._layers, pages.split(self._sizes, dim=1), strict=True):
            layer[index] = part.unflatten(1, layer.shape[1:])

    def _reader(self, save: Save) -> Callable[[int], Page]:
        """Pages are asked for from the last to the first, so each copy also brings those just before."""
        copied: dict[int, Tensor] = {}

        def read(last: int) -> Page:
            if last not in copied:
                first = max(last + 1 - self._blocks_a_copy, save.num_stored)
                index = torch.tensor(save.block_ids[first : last + 1], device=self._device)
                pages = torch.cat([layer[index].flatten(1) for layer in self._layers], dim=1).cpu()
                copied.update(enumerate(pages, start=first))
            return raw_bytes(copied.pop(last)).tobytes(), {}

        return read
