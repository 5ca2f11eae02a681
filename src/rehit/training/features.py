"""The outputs of a frozen module, computed once per example and kept in the store."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from rehit.core.disabling import is_disabled
from rehit.core.entry import FOREVER, Layer
from rehit.core.errors import ConfigError
from rehit.kv.torch_adapter import is_compile_wrapper
from rehit.training import outputs
from rehit.training.batches import ExampleBatch
from rehit.training.randomness import RandomState, devices_of, is_close
from rehit.training.storage import Counted, Storage
from rehit.training.weights import Members, ModuleFingerprint


class FrozenFeatures(nn.Module, Counted):
    """Caches a frozen module's outputs. The module runs only on examples that are not stored.

    Tensor arguments and outputs have one row per example. With `ignore_padding`, an example is the same
    however much padding its `attention_mask` shows on the right, and outputs there are zero.
    `version` identifies anything in the module that has no stable hash.
    """

    def __init__(
        self,
        module: nn.Module,
        store: Any = None,
        *,
        max_size: str | int | None = None,
        ignore_padding: bool = False,
        version: str | None = None,
        tags: Iterable[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"FrozenFeatures wraps an nn.Module, not a {type(module).__name__}")
        self.module = module
        weights = ModuleFingerprint(partial(_members, self._modules), version)
        self._storage = Storage(store, max_size, Layer.FEATURE, type(module).__name__, FOREVER, tags)
        self._features = FeatureCache(weights, self._storage, ignore_padding)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._features.call(self.module, args, kwargs)

    def train(self, mode: bool = True) -> "FrozenFeatures":
        """The frozen module keeps its mode when the model around it starts to train."""
        self.training = mode
        return self


class FeatureCache:
    """Looks up each example of a call, computes the missing ones and reassembles the batch."""

    def __init__(self, weights: ModuleFingerprint, storage: Storage, ignores_padding: bool) -> None:
        self.storage, self._weights, self._ignores_padding = storage, weights, ignores_padding
        self._per_token: dict[str, list[bool]] = {}
        self._batch_first: set[str] = set()  # digests of modules whose rows proved independent

    def call(self, compute: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_disabled():
            return compute(*args, **kwargs)
        batch = ExampleBatch(args, kwargs, self._ignores_padding)
        weights = self._weights.digest()
        if not batch.size:
            return compute(*args, **kwargs)
        # The device's type counts, since kernels round differently.
        kind = batch.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        keys = [self.storage.key(weights, f"{kind} {precision}", digest) for digest in batch.digests()]
        records = self.storage.look_up(keys, lambda entry: outputs.unpack(entry.value))
        missing = {key: row for row, key in enumerate(keys) if key not in records}
        if missing:
            if batch.is_indivisible:
                missing = {key: row for row, key in enumerate(keys)}
            began_at, started = self.storage.now(), time.perf_counter()
            run = self._weights.code.start()
            with run:
                packed = self._compute(compute, batch, weights, [*missing.values()])
            values = dict(zip(missing, packed, strict=True))
            self.storage.keep(values, began_at, time.perf_counter() - started, run.finish())
            # Decode misses just like hits, so that the first epoch and later ones are bit-identical.
            records |= {key: record for key, value in values.items() if (record := outputs.unpack(value))}
        return outputs.assemble([records[key] for key in keys], batch.padded_length, batch.device)

    def _compute(
        self, compute: Callable[..., Any], batch: ExampleBatch, weights: str, rows: list[int]
    ) -> list[bytes]:
        def run(rows: list[int], is_lengthened: bool = False) -> outputs.Flattened:
            args, kwargs = batch.select(rows, is_lengthened)
            return outputs.flatten(compute(*args, **kwargs), len(rows))

        random_state = RandomState(devices_of(self._weights.tensors()))
        with torch.no_grad():
            flat = run(rows)
            if len(rows) > 1 and not batch.is_indivisible and weights not in self._batch_first:
                if self._weights.may_be_time_major() and not random_state.has_moved():
                    _check_apart(flat, run(rows[-1:]))
                self._batch_first.add(weights)
            per_token = [False] * len(flat.tensors)
            if batch.padded_length is not None:
                form = repr((weights, flat.outline))
                if form not in self._per_token:
                    self._per_token[form] = _per_token(flat, run(rows[:1], True), batch.lengths[rows[0]])
                per_token = self._per_token[form]
        if random_state.has_moved():
            raise ConfigError(
                "The frozen module drew random numbers, as dropout and augmentation do, and a cache would "
                "repeat one draw for ever. Call .eval() on it, or move what is random after it"
            )
        self._weights.accept_attributes()
        return outputs.pack(flat, per_token, [batch.lengths[row] for row in rows])


def _members(children: dict[str, Any]) -> Members:
    """The wrapped module's submodules, without torch.compile's wrappers, which hold compiler state."""
    return [pair for pair in children["module"].named_modules() if not is_compile_wrapper(pair[1])]


def _check_apart(batch: outputs.Flattened, last_alone: outputs.Flattened) -> None:
    for together, alone in zip(batch.tensors, last_alone.tensors, strict=True):
        if together.shape[1:] != alone.shape[1:] or not is_close(together[-1], alone[0]):
            raise ConfigError(
                "The rows of the frozen module's input affect each other, so they are not examples. "
                "Put the batch first: build its layers with batch_first=True"
            )


def _per_token(batch: outputs.Flattened, longer: outputs.Flattened, length: int | None) -> list[bool]:
    """Which outputs grow when the first example gets one more pad. Raises if any value changes."""
    grows = []
    for before, after in zip(batch.tensors, longer.tensors, strict=True):
        grows.append(before.shape[1:] != after.shape[1:])
        if before.shape[2:] != after.shape[2:] or (grows[-1] and after.shape[1] != before.shape[1] + 1):
            raise ConfigError(
                f"ignore_padding cannot tell the padding in an output of shape {tuple(before.shape)}"
            )
        cut = (0, slice(length)) if grows[-1] else (0,)
        if not is_close(before[cut], after[cut]):
            raise ConfigError(
                "The frozen module's output changes with padding, so ignore_padding would be wrong"
            )
    return grows
