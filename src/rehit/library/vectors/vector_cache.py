"""The decisions behind `cache.embedder`, written once for sync and async.

Each operation is a generator. It yields the items that must be embedded, and is sent their vectors.
"""

import functools
import os
import re
import time
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rehit.core.disabling import is_disabled
from rehit.core.entry import Entry, Layer
from rehit.core.errors import InputError
from rehit.library.fingerprint.arguments import argument_digest, describe_argument
from rehit.library.notices import warn
from rehit.library.reads import Reads
from rehit.library.section import Section
from rehit.library.vectors.encoders import Encoder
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

_HARMLESS_OPTIONS = ("batch_size", "show_progress_bar")
_BLOCK_ROWS = 256  # rows per read, so that the bytes are copied while they are still in the CPU cache
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")


class Work(NamedTuple):
    """Items for the model, which is to be called inside `running`."""

    items: list[Any]
    running: AbstractContextManager[None]


Steps = Generator[Work, Any, T]


@dataclass
class VectorCache:
    """Caches the vectors of one model under one set of options, as they are now."""

    section: Section
    encoder: Encoder
    role: str
    options: dict[str, Any]
    lookalikes: "LookAlikes | None"

    def __post_init__(self) -> None:
        self.is_off = is_disabled()
        if not self.is_off and self.encoder.depends_on_the_batch(self.options):
            self.is_off = True
            warn(
                f"The vectors of {self.section.model} were not cached: with an 8-bit precision, each depends "
                "on the rest of its batch. Cache float vectors, and quantise them afterwards."
            )

    @functools.cached_property
    def identity(self) -> str:
        return self._identity_now()

    def _identity_now(self) -> str:
        counted = {name: self.options[name] for name in sorted(self.options) if name not in _HARMLESS_OPTIONS}
        subject = f"one of the options {', '.join(counted)}"
        return argument_digest((self.encoder.identity(), self.role, counted), subject)

    def has_read_more(self, items: Sequence[Any]) -> bool:
        """Whether the vectors depend on files or environment variables, which `identity` leaves out."""
        found = [] if self.is_off else self.section.store.get_many(self.keys(items))
        return any(entry and entry.layer == Layer.READS for entry in found)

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
        if self.is_off:
            return as_matrix((yield Work(list(items), nullcontext())), len(items))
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
        run = self.encoder.start(list(items.values()))
        matrix = as_matrix((yield Work(list(items.values()), run)), len(items))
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
        if (found := run.finish()) is not None and self._identity_now() == self.identity:
            stored = self._traced(entries, items, found)
            if (lookalikes := self.lookalikes) is not None:
                stored += [
                    lookalikes.add(probe, entry) for entry in entries if (probe := probes.get(entry.key))
                ]
            section.put(stored, seconds)
        return values

    def _traced(self, entries: list[Entry], items: dict[str, Any], found: Reads) -> list[Entry]:
        """A file that an item names matters to that item alone. A path's content is in its key already."""
        files = found.files()
        own = (
            {
                key: str(item)
                for key, item in items.items()
                if isinstance(item, str | Path) and str(item) in files
            }
            if files
            else {}
        )
        shared = found.without(set(own.values()))
        named = [entry for entry in entries if entry.key in own and isinstance(items[entry.key], str)]
        keys = {entry.key for entry in named}
        stored = self.section.traced([entry for entry in entries if entry.key not in keys], shared)
        for entry in named:
            stored += self.section.traced([entry], shared.with_file(own[entry.key]))
        return stored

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
