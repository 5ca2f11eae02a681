"""Opens a file, unpacks it if it is compressed, and names what went wrong when that fails."""

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rehit.core.errors import InputError

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # bytes read and the file's size, both as stored on disk

_BUFFER_BYTES = 1 << 18
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with Zstandard. Unpack it, or compress it with gzip",
    b"%PDF-": "is a PDF, which rehit does not read",
    b"ARROW1": "is an Arrow file. Save it as Parquet or JSON Lines",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Source(NamedTuple):
    name: str  # what messages call it
    stream: "io.BufferedReader[Any]"  # unpacked
    head: bytes  # the first bytes of `stream`, which are still to be read
    is_packed: bool


def suffix_of(name: str) -> str:
    """`.csv` for `Log.CSV.gz`."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in _PACKED_SUFFIXES else suffix


@contextmanager
def open_source(path: StrPath, name: str | None = None, progress: Progress | None = None) -> Iterator[Source]:
    """Compression is told by content, never by name. A failure to read becomes an InputError."""
    name = name or os.fspath(path)
    if os.path.isdir(path):
        raise InputError(f"{name} is a folder, not a file")
    try:
        with io.BufferedReader(_Metered(path, progress), _BUFFER_BYTES) as stored:
            magic = stored.peek()
            unpack = next((opener for start, opener in _UNPACKERS.items() if magic.startswith(start)), None)
            stream: io.BufferedReader[Any] = (
                io.BufferedReader(unpack(stored), _BUFFER_BYTES) if unpack else stored
            )
            head = stream.peek()[:4096]
            for start, complaint in _UNREADABLE.items():
                if head.startswith(start):
                    raise InputError(f"{name} {complaint}")
            yield Source(name, stream, head, unpack is not None)
    except EOFError as error:
        raise InputError(f"{name} is cut short: its compressed data ends early") from error
    except (gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name} is damaged and cannot be unpacked: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}") from error


class _Metered(io.FileIO):
    def __init__(self, path: StrPath, progress: Progress | None) -> None:
        super().__init__(path)
        self._progress, self._done, self._size = progress, 0, os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if self._progress and count:
            self._done += count
            self._progress(min(self._done, self._size), self._size)  # a pipe's size is 0
        return count
