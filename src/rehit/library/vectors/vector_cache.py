"""The decisions behind `cache.embedder`, written once for sync and async.

Each operation is a generator. It yields the items that must be embedded and is sent their vectors.
"""

import os
import re
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rehit.core.errors import InputError
from rehit.library.fingerprint.identity import argument_digest, describe_argument
from rehit.library.notices import warn
from rehit.library.section import Section
from rehit.library.vectors.encoding import (
    Matrix,
    MatrixBuilder,
    as_matrix,
    encode_rows,
    is_vector,
    unit_length,
)

if TYPE_CHECKING:
    from rehit.library.approximate.lookalikes import LookAlikes, Probe

T = TypeVar("T")
Steps = Generator[list[Any], Any, T]

_BLOCK_ROWS = 256  # rows per read, so that the bytes are copied while they are still in the CPU cache
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")


class VectorCache(NamedTuple):
    """Caches the vectors of one model under one set of options, which `identity` names."""

    section: Section
    identity: str
    lookalikes: "LookAlikes | None"

    def keys(self, items: Sequence[Any]) -> list[str]:
        of_text, of_data = (self.section.keys_under(self.identity, kind) for kind in ("text", "data"))
        return [
            of_text(item.encode("utf-8", "surrogatepass"))
            if isinstance(item, str)
            else of_data(argument_digest(item, f"item {index}", _describe_item).encode())
            for index, item in enumerate(items)
        ]

    def embed(self, items: Sequence[Any]) -> Steps[Matrix]:
        if not items:
            return np.empty((0, 0), np.float32)
        started = time.perf_counter()
        keys = self.keys(items)
        distinct = dict(zip(keys, items, strict=True))
        table = MatrixBuilder(len(distinct))
        missing = self._read(list(distinct), table)
        self._count_hits(started, "exact", len(keys) - len(missing))
        probes = self._reuse_similar(missing, distinct, table)
        if missing:
            values = yield from self._compute({key: distinct[key] for key in missing}, probes)
            table.fill(dict(zip(missing.values(), values, strict=True)))
        if table.is_ragged:
            warn(
                f"The stored vectors of {self.section.model} differ in length from its new ones, so the "
                "batch was embedded again. Give each model a name of its own."
            )
            table = MatrixBuilder(len(distinct))
            table.fill(dict(enumerate((yield from self._compute(distinct, probes)))))
        if len(distinct) == len(keys):
            return table.matrix
        rows = {key: row for row, key in enumerate(distinct)}
        return table.matrix[[rows[key] for key in keys]]

    def _read(self, keys: list[str], table: MatrixBuilder) -> dict[str, int]:
        """Fills in the stored vectors, and returns the rows of the others by key."""
        missing, seconds = {}, 0.0
        for start in range(0, len(keys), _BLOCK_ROWS):
            values = {}
            for row, entry in enumerate(self.section.get_many(keys[start : start + _BLOCK_ROWS]), start):
                if entry is not None and is_vector(entry.value):
                    values[row] = entry.value
                    seconds += entry.seconds
                else:
                    missing[keys[row]] = row
            table.fill(values)
        self.section.meter.saved(seconds)
        return missing

    def _reuse_similar(
        self, missing: dict[str, int], items: dict[str, Any], table: MatrixBuilder
    ) -> "dict[str, Probe | None]":
        """Fills in the vectors of look-alikes, and takes their items out of `missing`."""
        if self.lookalikes is None:
            return {}
        started, values = time.perf_counter(), {}
        probes = {key: self.lookalikes.probe(self.identity, items[key]) for key in missing}
        for key, probe in probes.items():
            if (entry := self.lookalikes.find(probe)) and is_vector(entry.value):
                values[missing.pop(key)] = entry.value
        table.fill(values)
        self._count_hits(started, "approximate", len(values))
        return probes

    def _compute(self, items: dict[str, Any], probes: "dict[str, Probe | None]") -> Steps[list[bytes]]:
        section = self.section
        began_at, started = section.clock(), time.perf_counter()
        matrix = as_matrix((yield list(items.values())), len(items))
        seconds = time.perf_counter() - started
        section.meter.miss(seconds, count=len(items))
        values = encode_rows(matrix)
        is_finite: Any = np.isfinite(matrix).all(axis=1).tolist()
        if not all(is_finite):
            warn(f"{section.model} returned vectors that hold NaN or infinity. They were not cached.")
        entries = [
            section.entry(key, value, began_at, seconds / len(items))
            for key, value, is_sound in zip(items, values, is_finite, strict=True)
            if is_sound and not self._has_changed(items[key], key)
        ]
        if (lookalikes := self.lookalikes) is not None:
            entries += [lookalikes.add(probe, entry) for entry in entries if (probe := probes.get(entry.key))]
        section.put(entries, seconds)
        return values

    def _has_changed(self, item: Any, key: str) -> bool:
        """Whether a file was edited while the model ran, so that its vector may not match its key."""
        return isinstance(item, Path) and os.path.isfile(item) and self.keys([item]) != [key]

    def _count_hits(self, started: float, match: str, count: int) -> None:
        if count:
            self.section.meter.hit(time.perf_counter() - started, match, count)


def compose(vectors: VectorCache, texts: Sequence[Any]) -> Steps[Matrix]:
    """A text's vector as the mean of its sentences' cached vectors, weighted by their lengths in words.

    Only the sentences' own vectors are stored, so no composed vector can answer an exact look-up.
    """
    if not all(isinstance(text, str) for text in texts):
        raise InputError("match='sentences' takes only text")
    parts = [
        [part.strip() for part in _BETWEEN_SENTENCES.split(text) if part.strip()] or [text] for text in texts
    ]
    sentences = [sentence for listed in parts for sentence in listed]
    matrix = yield from vectors.embed(sentences)
    if not texts:
        return matrix
    weights = np.array([max(1, len(_WORD.findall(sentence))) for sentence in sentences], np.float32)
    starts = np.cumsum([0, *map(len, parts[:-1])])
    return unit_length(np.add.reduceat(matrix * weights[:, None], starts))


def _describe_item(value: Any) -> Any:
    """A file's vector follows its content, whatever it is called."""
    described = describe_argument(value)
    return ("content", value.suffix, described[2]) if described and described[0] == "path" else described
