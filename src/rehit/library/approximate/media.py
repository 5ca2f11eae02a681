"""The forms in which a picture or a sound reaches a function."""

import io
import pathlib
from typing import Any

from rehit.library.fingerprint.foreign import is_instance


def as_file(value: Any) -> Any:
    """A path or a copy of the bytes for a decoder to open, or None. The caller's file is not moved."""
    if isinstance(value, bytes | bytearray):
        return io.BytesIO(value)
    if isinstance(value, pathlib.Path):
        return value if value.is_file() else None
    if isinstance(value, io.BytesIO | io.BufferedReader) and not value.closed and value.seekable():
        position = value.tell()
        data = value.read()
        value.seek(position)
        return io.BytesIO(data)
    return None


def as_array(value: Any) -> Any:
    if is_instance(value, "torch", "Tensor"):
        return value.detach().cpu().numpy()
    return value if is_instance(value, "numpy", "ndarray") else None
