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


class Snapshot(NamedTuple):
    text: str
    problem: str  # why the files cannot be read, or empty
    digest: str = "unreadable"


class Documents:
    """Reads the context files, and reads them again when one changes."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = [Path(path).expanduser().absolute() for path in paths]
        self._last: tuple[object, Snapshot] = (None, Snapshot("", ""))

    def read(self) -> Snapshot:
        """The files' current text. Unchanged files cost one `stat` each."""
        try:
            stats = [os.stat(path) for path in self._paths]
        except OSError as error:
            return Snapshot("", f"cannot read the context file {error.filename}: {error.strerror}")
        signature = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        known, snapshot = self._last
        if signature != known:
            now = time.time()
            snapshot = self._read_files()
            self._last = (signature if all(_is_settled(stat, now) for stat in stats) else None, snapshot)
        return snapshot

    def _read_files(self) -> Snapshot:
        try:
            texts = [read_text(path, max_bytes=_MAX_FILE_BYTES).strip() for path in self._paths]
        except InputError as error:
            return Snapshot("", str(error))
        text = "\n\n".join(filter(None, texts))
        return Snapshot(text, "", blake3(text.encode(errors="replace")).hexdigest(16))


def _is_settled(stat: os.stat_result, now: float) -> bool:
    """Whether a further edit would change the file's timestamp. Within one clock tick, it might not."""
    tick_seconds = 0.05 if stat.st_ctime_ns % 10**9 else 2
    return abs(now - stat.st_ctime) > tick_seconds
