"""The state of one run over one cassette."""

import asyncio
from collections import defaultdict
from pathlib import Path

from rehit.run.cassettes.folder import CassetteFolder


class Cassette:
    """One run over one folder: which samples it has had, and what went wrong."""

    def __init__(self, path: Path, is_offline: bool) -> None:
        self.folder, self.is_offline = CassetteFolder(path), is_offline
        self.refusals: list[str] = []
        self.problems: dict[str, None] = {}  # damaged files, and recordings that could not be written
        self.samples: defaultdict[str, set[int]] = defaultdict(set)
        self.recording: dict[str, asyncio.Event] = {}  # by key, the calls that are under way
