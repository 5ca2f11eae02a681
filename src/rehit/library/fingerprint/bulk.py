"""Keeps the hashes of captured arrays, tensors, tables, pictures and tokenizers up to date.

Nothing announces a write to such a value. A small one is read whole at every call. A large one is sampled at
every call, and is read whole as often as a twentieth of the time allows.
"""

import ctypes
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from xxhash import xxh3_128_digest

from rehit.library.fingerprint.foreign import describe_foreign, is_instance, tensor_bytes
from rehit.library.fingerprint.tables import describe_table

_SMALL = 262_144  # bytes
_SAMPLES = 256
_TIME_SHARE = 0.05
_BURST_SECONDS = 0.6  # unused time is saved up to this, so that a few calls in a row all read everything


class _Reader(NamedTuple):
    glance: Callable[[Any], Any]  # cheap signs of a change
    whole: Callable[[Any], Any]


class _All(tuple[Any, ...]):
    """A glance that takes in the whole value."""


class Bulk:
    """One value's hash, shared by every function that captures the value."""

    _all: "dict[int, Bulk]" = {}  # noqa: RUF012
    _total_seconds = 0.0  # what reading them all takes

    def __init__(self, value: Any, reader: _Reader, digest: Callable[[Any], bytes]) -> None:
        key, self._seconds = id(value), 0.0
        self._value = weakref.ref(value, lambda _: self._forget(key))
        self._reader, self._digest_of = reader, digest
        self._glance, self._digest, self._paid_until = None, b"", 0.0

    @classmethod
    def of(cls, value: Any, digest: Callable[[Any], bytes]) -> "Bulk | None":
        """None if the value is of no type known here. `digest` hashes plain data."""
        if id(value) not in cls._all and (reader := _reader_for(value)):
            cls._all[id(value)] = cls(value, reader, digest)
        return cls._all.get(id(value))

    def digest(self) -> bytes:
        """The same bytes object for as long as the content is the same."""
        value = self._value()
        glance = self._reader.glance(value)
        if glance is not None and glance == self._glance and (type(glance) is _All or not self._is_due()):
            return self._digest
        now, started = time.monotonic(), time.thread_time()
        digest = self._digest_of(self._reader.whole(value))
        if glance is not None and type(glance) is not _All:
            self._set_cost(time.thread_time() - started)
            paid_until = max(self._paid_until, now - _BURST_SECONDS) + Bulk._total_seconds / _TIME_SHARE
            self._paid_until = min(paid_until, time.monotonic())
        self._digest, self._glance = self._digest if digest == self._digest else digest, glance
        return self._digest

    def _is_due(self) -> bool:
        return self._paid_until + Bulk._total_seconds / _TIME_SHARE <= time.monotonic()

    def _set_cost(self, seconds: float) -> None:
        Bulk._total_seconds += seconds - self._seconds
        self._seconds = seconds

    def _forget(self, key: int) -> None:
        self._set_cost(0)
        self._all.pop(key, None)


def _reader_for(value: Any) -> _Reader | None:
    if is_instance(value, "numpy", "ndarray"):
        is_plain = type(value).__name__ in ("ndarray", "memmap") and value.dtype.kind not in "OT"
        return _Reader(_glance_at_array, _read_array) if is_plain else _Reader(_no_glance, describe_foreign)
    if is_instance(value, "torch", "Tensor") and not (value.is_meta or value.is_nested):
        is_plain = str(value.layout) == "torch.strided" and not value.is_quantized
        return _Reader(_glance_at_tensor, _read_tensor) if is_plain else _Reader(_no_glance, describe_foreign)
    if any(
        is_instance(value, package, kind)
        for package in ("pandas", "polars")
        for kind in ("DataFrame", "Series")
    ):
        return _Reader(_glance_at_table, describe_table)
    if is_instance(value, "PIL.Image", "Image"):
        return _Reader(_no_glance, describe_foreign)
    if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return _Reader(_tokenizer_settings, _read_tokenizer)
    return None


def _no_glance(value: Any) -> None:
    return None


def _glance_at_array(array: Any) -> Any:
    if array.nbytes <= _SMALL:
        return _All((array.dtype, array.shape, xxh3_128_digest(array.tobytes())))
    # A step that shares no factor with usual row lengths visits many columns.
    sample = array.flat[:: array.size // _SAMPLES // 30 * 30 + 1].tobytes()
    return array.dtype, array.shape, sample, array.flat[-1:].tobytes()


def _read_array(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    flat = numpy.ascontiguousarray(array).reshape(-1)
    return str(array.dtype), array.shape, xxh3_128_digest(flat.view(numpy.uint8) if flat.nbytes else b"")


def _memory_of(tensor: Any) -> memoryview | None:
    """A tensor's bytes in place. `Tensor.numpy` would make its storage unresizable for good."""
    is_plain = type(tensor).__name__ in ("Tensor", "Parameter") and not (tensor.is_conj() or tensor.is_neg())
    if not (is_plain and tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes):
        return None
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _glance_at_tensor(tensor: Any) -> Any:
    memory = _memory_of(tensor)
    if memory is not None and len(memory) <= _SMALL:
        return _All((tensor.dtype, tensor.shape, xxh3_128_digest(memory)))
    if memory is not None:
        sample = memory[:: len(memory) // _SAMPLES | 1].tobytes()  # an odd step visits each byte of a number
    else:
        torch, size = sys.modules["torch"], tensor.numel()
        places = torch.arange(0, size, size // _SAMPLES | 1, device=tensor.device)
        sample = bytes(tensor_bytes(tensor.detach().take(places)))
    writes = None if tensor.is_inference() else getattr(tensor, "_version", None)
    return tensor.dtype, tensor.shape, tensor.data_ptr(), writes, sample


def _read_tensor(tensor: Any) -> Any:
    content = xxh3_128_digest(_memory_of(tensor) or tensor_bytes(tensor))
    return str(tensor.dtype), tuple(tensor.shape), tensor.device.type, content


def _glance_at_table(table: Any) -> Any:
    if len(table) <= 4 * _SAMPLES:
        return None
    sample = getattr(table, "iloc", table)[:: len(table) // _SAMPLES]
    return len(table), repr(describe_table(sample))


def _tokenizer_settings(tokenizer: Any) -> Any:
    names = ("model_max_length", "padding_side", "truncation_side", "chat_template", "special_tokens_map")
    return len(tokenizer), [repr(getattr(tokenizer, name, None)) for name in names]


def _read_tokenizer(tokenizer: Any) -> Any:
    """Its padding and truncation are left out, since each call sets them."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = [
        getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "model", "post_processor")
    ]
    rules = [part.__getstate__() for part in parts if part is not None]
    return (
        _tokenizer_settings(tokenizer),
        rules or sorted(tokenizer.get_vocab().items()),
        tokenizer.get_added_vocab(),
    )
