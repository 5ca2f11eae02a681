"""Opens a file, decompresses it, and turns any failure to read it into an InputError."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from xopen import xopen

from rehit.core.errors import InputError, RehitError

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # bytes read and the file's size, both as stored on disk

_BUFFER_BYTES = 1 << 18
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst")


class Source(NamedTuple):
    """An open file, as the reader of each format gets it."""

    name: str  # for messages
    stream: "io.BufferedReader[Any]"  # decompressed
    head: bytes  # the first bytes of `stream`, not yet consumed
    is_seekable: bool  # false for a pipe or a compressed file
    report_progress: Callable[[], None]


def suffix_of(name: str) -> str:
    """`.csv` for `Log.CSV.gz`."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in _COMPRESSED_SUFFIXES else suffix


@contextmanager
def open_source(path: StrPath, name: str | None = None, progress: Progress | None = None) -> Iterator[Source]:
    name = name or os.fspath(path)
    if os.path.isdir(path):
        raise InputError(f"{name} is a folder, not a file")

    def report_progress() -> None:
        if progress and stored.seekable():
            progress(stored.tell(), os.fstat(stored.fileno()).st_size)

    try:
        # Given a file without a name, xopen goes by content. Browsers often decompress a file but keep `.gz`.
        with (
            open(path, "rb", buffering=0) as named,
            open(named.fileno(), "rb", closefd=False) as stored,
            xopen(stored, "rb", threads=0) as plain,
        ):
            stream: io.BufferedReader[Any] = io.BufferedReader(plain, _BUFFER_BYTES)
            is_seekable = plain is stored and stored.seekable()
            yield Source(name, stream, stream.peek()[:4096], is_seekable, report_progress)
    except RehitError:
        raise
    except EOFError as error:
        raise InputError(f"{name} is cut short: its compressed data ends early") from error
    except Exception as error:  # each of xopen's decompressors has its own exception type
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
