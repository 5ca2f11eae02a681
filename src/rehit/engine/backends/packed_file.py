"""Keeps packed weights on disk and maps them, so that later starts are quick and processes share the memory.

A file is the bytes of `packing.lay_out`, then a checksum of those and of its own name.
"""

import logging
import mmap
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from rehit.engine.backends.packing import PACKED_VERSION, lay_out, pack
from rehit.engine.kernels.step import Model
from rehit.engine.models import checkpoint
from rehit.engine.models.weights import Weights
from rehit.engine.pages.layout import Array
from rehit.engine.pages.memory import aligned_zeros

_UNUSED_SECONDS = 30 * 86_400  # a file that no start has used for this long is removed

_log = logging.getLogger("rehit")


def load_model(weights: Weights, bits: int) -> Model:
    """A missing or damaged file is made again. If it cannot be written, the model stays in memory."""
    config, name = weights.config, f"{weights.checkpoint.weights_digest}-{bits}bit-v{PACKED_VERSION}.bin"
    path, size = checkpoint.cache_folder() / name, lay_out(config, bits, None)[1]
    if (buffer := _mapped(path, size)) is None:
        buffer = aligned_zeros((size,), np.uint8)
        pack(weights, lay_out(config, bits, buffer)[0])
        buffer.flags.writeable = False  # as a mapped one is, so that the same compiled kernels run both
        if size >= checkpoint.LEAST_CACHED_BYTES and _save(path, buffer):
            mapped = _mapped(path, size, is_trusted=True)
            buffer = buffer if mapped is None else mapped
    return lay_out(config, bits, buffer)[0]


def _mapped(path: Path, size: int, is_trusted: bool = False) -> Array | None:
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # it is missing or empty
        return None
    with suppress(OSError):  # the folder may be read-only
        os.utime(path)
    with suppress(OSError, AttributeError):  # huge pages are quicker to stream, where the system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(mapping, np.uint8)[:size]
    return buffer if is_trusted or mapping[size:] == _checksum(path, buffer) else None


def _save(path: Path, buffer: Array) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for other in path.parent.glob("*.bin*"):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                    other.unlink()
        descriptor, unfinished = tempfile.mkstemp(prefix=path.name, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(buffer.data)
                file.write(_checksum(path, buffer))
            os.replace(unfinished, path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
    except OSError as error:
        _log.warning("The packed weights cannot be kept, so the next start will pack them again: %s", error)
        return False
    return True


def _checksum(path: Path, buffer: Array) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(buffer.data)
    return checksum.digest()
