"""The files of a build, local or remote, each known by a digest of its content."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from rehit.core.errors import InputError
from rehit.training.dataset.folder import file_digest


class Input(NamedTuple):
    name: str  # safe to show and to store: a URL's credentials and query are left out
    size: int
    known_digest: Callable[[], str | None]  # None if only fetching the file would tell
    fetch: Callable[[], AbstractContextManager[Path]]


def local_inputs(pattern: str) -> Iterator[Input]:
    if os.path.isdir(pattern):
        raise InputError(f"{pattern} is a folder. Name its files, as in {os.path.join(pattern, '*.jsonl')}")
    if os.path.exists(pattern) and not os.path.isfile(pattern):
        raise InputError(f"{pattern} is a pipe or a device. A build reads each file twice, so save it first")
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    names = [name for name in names if os.path.isfile(name)]
    if not names:
        raise InputError(f"There is no file {pattern}")
    return map(_local_input, names)


def _local_input(name: str) -> Input:
    def digest() -> str:
        try:
            return file_digest(name)
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}") from error

    shown = name.encode(errors="surrogateescape").decode(errors="replace")
    return Input(shown, os.path.getsize(name), digest, lambda: nullcontext(Path(name)))
