"""Splits a call's arguments into examples that can be hashed and selected one by one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor

from rehit.core.errors import ConfigError, InputError
from rehit.kv.tensors import raw_bytes
from rehit.library.fingerprint import UnstableValueError, value_digest

_Name = int | str  # a position or a keyword


class ExampleBatch:
    """A call's arguments as a batch.

    Tensors hold one example per row. A tensor with one row, and any other value, is shared by all examples.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], ignores_padding: bool) -> None:
        self._values: dict[_Name, Any] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        tensors = {name: value for name, value in self._values.items() if isinstance(value, Tensor)}
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
            raise ConfigError(
                "An input of the frozen module needs a gradient: something below it is being trained"
            )
        lengths = {len(tensor) for tensor in tensors.values() if tensor.ndim}
        if not lengths or len(lengths - {1}) > 1:
            raise InputError(
                f"A frozen module takes tensors with one row an example, not {sorted(lengths)} rows"
            )
        self.size = next(iter(lengths - {1}), 1)
        self._rows = {name: each for name, each in tensors.items() if each.shape[:1] == (self.size,)}
        # A list as long as the batch, or a tensor in a container, may hold something for each example.
        self.is_indivisible = self.size > 1 and any(
            _may_have_rows(value, self.size) for name, value in self._values.items() if name not in self._rows
        )
        self.device = next(iter(self._rows.values())).device
        self.padded_length: int | None = None
        self.lengths: list[int | None] = [None] * self.size
        self._per_token: set[_Name] = set()
        mask = self._rows.get("attention_mask")
        if ignores_padding and not self.is_indivisible and mask is not None and mask.ndim == 2:
            self.padded_length = mask.shape[1]
            positions = torch.arange(1, mask.shape[1] + 1, device=mask.device)
            self.lengths = ((mask != 0) * positions).amax(1).tolist()
            # Floats of two dimensions are one vector per example, even if as wide as the mask by chance.
            self._per_token = {
                name
                for name, each in self._rows.items()
                if each.shape[:2] == mask.shape
                and (each is mask or each.ndim > 2 or not each.is_floating_point())
            }

    def digests(self) -> list[bytes]:
        """A hash per example, of all the module's inputs for that example, without trailing padding."""
        shared = {name: value for name, value in self._values.items() if name not in self._rows}
        try:
            common = blake3(value_digest((shared, self.padded_length is None)).encode())
        except UnstableValueError as error:
            raise InputError(
                f"An argument of the frozen module has no stable key: it holds {error}"
            ) from None
        hashes = [common.copy() for _ in range(self.size)]
        for name, tensor in self._rows.items():
            data = raw_bytes(tensor.detach().cpu()).reshape(self.size, -1)
            is_cut = name in self._per_token
            label = f"{name!r} {tensor.dtype} {is_cut} {tuple(tensor.shape[1 + is_cut :])}".encode()
            for digest, row, length in zip(hashes, data, self.lengths, strict=True):
                used = row[: len(row) // tensor.shape[1] * length] if is_cut else row
                digest.update(b"%b %d:" % (label, len(used))).update(used.data)
        digests = [digest.digest() for digest in hashes]
        if self.is_indivisible:
            whole = blake3(b"".join(digests)).digest()
            return [b"%b %d" % (whole, row) for row in range(self.size)]
        return digests

    def select(self, rows: Sequence[int], is_lengthened: bool = False) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for these examples alone, with one more position of padding if asked."""
        values = dict(self._values)
        for name, tensor in self._rows.items():
            values[name] = tensor if len(rows) == self.size else tensor[list(rows)]
            if is_lengthened and name in self._per_token:
                padding = self._padding(name).expand_as(values[name][:, :1])
                values[name] = torch.cat([values[name], padding], 1)
        args = [value for name, value in values.items() if isinstance(name, int)]
        return args, {name: value for name, value in values.items() if isinstance(name, str)}

    def _padding(self, name: _Name) -> Tensor:
        """The value that this batch pads an argument with, or the usual value if no row is padded."""
        tensor = self._rows[name]
        for row, length in enumerate(self.lengths):
            if length != self.padded_length:
                return tensor[row, -1]
        return torch.full_like(tensor[0, -1], -100 if "labels" in str(name) else 0)


def _may_have_rows(value: Any, size: int) -> bool:
    if isinstance(value, Mapping):
        return any(_may_have_rows(item, size) for item in value.values())
    if isinstance(value, list | tuple):
        return len(value) == size or any(_may_have_rows(item, size) for item in value)
    return tuple(getattr(value, "shape", ()))[:1] == (size,)
