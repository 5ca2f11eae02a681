"""The files that the model answers from, watched for edits."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from rehit.core.errors import InputError
from rehit.files.text import read_text

_MAX_FILE_BYTES = 8_000_000  # far more than any model's context


class Reading(NamedTuple):
    text: str
    complaint: str  # why the files cannot be read, or empty
    digest: str = "unreadable"


class Documents:
    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = [Path(path).expanduser().absolute() for path in paths]
        self._last: tuple[object, Reading] = (None, Reading("", ""))

    def read(self) -> Reading:
        """What the files hold now. It costs one `stat` a file unless they have changed."""
        try:
            stats = [os.stat(path) for path in self._paths]
        except OSError as error:
            return Reading("", f"cannot read the context file {error.filename}: {error.strerror}")
        signature = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        known, reading = self._last
        if signature != known:
            now = time.time()
            reading = self._read_files()
            self._last = (signature if all(_is_settled(stat, now) for stat in stats) else None, reading)
        return reading

    def _read_files(self) -> Reading:
        try:
            texts = [read_text(path, max_bytes=_MAX_FILE_BYTES).strip() for path in self._paths]
        except InputError as error:
            return Reading("", str(error))
        text = "\n\n".join(filter(None, texts))
        return Reading(text, "", blake3(text.encode(errors="replace")).hexdigest(16))


def _is_settled(stat: os.stat_result, now: float) -> bool:
    """A file that changed within the last tick of its file system's clock can change again unseen."""
    tick_seconds = 0.05 if stat.st_ctime_ns % 10**9 else 2
    return abs(now - stat.st_ctime) > tick_seconds
