"""A folder of cassette files, found by their names."""

import difflib
import os
import re
from collections import defaultdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from blake3 import blake3

from rehit.core.errors import InputError
from rehit.run.cassettes.recording import as_yaml, read_recording

KEY_CHARS = 20

_NAME = re.compile(rf"([0-9a-f]{{{KEY_CHARS}}})-[0-9a-f]{{6}}\.yaml$")
_MAX_COMPARED = 2000
_MAX_DIFF_LINES = 40
_MAX_LINE_CHARS = 300


class CassetteFolder:
    """Names each file `WORDS-KEY-CONTENT.yaml`, and keeps no index.

    Two branches that record the same call therefore add two files, and merge without a conflict.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._by_key: defaultdict[str, list[Path]] = defaultdict(list)
        self._used: set[Path] = set()
        self._files = sorted(path.glob("*.yaml"))
        for file in self._files:
            if named := _NAME.search(file.name):
                self._by_key[named[1]].append(file)

    def files_for(self, key: str) -> list[Path]:
        return self._by_key.get(key[:KEY_CHARS], [])

    def mark_used(self, file: Path) -> None:
        self._used.add(file)

    def unused(self) -> list[Path]:
        return [file for file in self._files if file not in self._used and file.exists()]

    def add(self, key: str, words: str, text: str, replacing: list[Path]) -> None:
        """The file appears whole or not at all. Raises OSError."""
        slug = "-".join(re.findall(r"[a-z0-9]+", words[:200].lower()))[:32].strip("-") or "call"
        file = self.path / f"{slug}-{key[:KEY_CHARS]}-{blake3(text.encode()).hexdigest(3)}.yaml"
        self.path.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.tmp")
        try:
            partial.write_bytes(text.encode())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        for old in set(replacing) - {file}:
            old.unlink(missing_ok=True)
        self._by_key[key[:KEY_CHARS]] = [
            file,
            *(old for old in self.files_for(key) if old not in (file, *replacing)),
        ]
        self.mark_used(file)

    def difference_from_nearest(self, request: dict[str, Any]) -> str:
        """A diff against the recording that shares most words with this request. Unused ones come first."""
        asked = as_yaml(request)
        words, nearest, problems = set(asked.split()), (0.0, "", Path()), []
        for file in sorted(self._files, key=self._used.__contains__)[:_MAX_COMPARED]:
            try:
                recorded = as_yaml(read_recording(file).request)
            except InputError as error:
                problems.append(f"Also, {error}.")
                continue
            others = set(recorded.split())
            nearest = max(
                nearest, (len(words & others) / len(words | others), recorded, file), key=lambda item: item[0]
            )
        _, recorded, file = nearest
        if not recorded:
            return " ".join([f"There is no recording in {self.path}.", *problems[:3]])
        diff = difflib.unified_diff(
            recorded.splitlines(), asked.splitlines(), "recorded", "asked", lineterm="", n=1
        )
        lines = _excerpts(list(diff)[:_MAX_DIFF_LINES]) or ["(the order of fields, or a header's value)"]
        return "\n".join([f"It differs from the nearest recording, {file}:", *lines, *problems[:3]])


def _excerpts(diff: list[str]) -> list[str]:
    """Cuts long lines down to the place where the first changed pair of them differs."""
    old, new = (next((line[1:] for line in diff[2:] if line[0] == sign), "") for sign in "-+")
    num_equal = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(old, new, strict=False)))
    start = max(0, num_equal - _MAX_LINE_CHARS // 3)
    return [
        line
        if len(line) <= _MAX_LINE_CHARS
        else f"{line[0]}…{line[1:][start if line[0] in '-+' else 0 :][:_MAX_LINE_CHARS]}…"
        for line in diff
    ]
