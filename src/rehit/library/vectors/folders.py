"""Keeps the vectors of a folder of documents or code up to date.

A manifest in the store lists the chunks of the last sync. The manifest is pinned, because a sync needs it to
report the chunks that were removed.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from rehit.core.errors import InputError
from rehit.files.text import read_text
from rehit.library.checks import checked_count
from rehit.library.fingerprint import value_digest
from rehit.library.section import write_through
from rehit.library.vectors.chunks import cut
from rehit.library.vectors.encoding import Matrix
from rehit.library.vectors.vector_cache import Steps, VectorCache

Folder = str | os.PathLike[str]

MAX_CHUNK_CHARS = 1000
MAX_FILE_BYTES = 10_000_000

_BATCH_SIZE = 256
_SKIPPED_FOLDERS = ("__pycache__", "node_modules")


@dataclass
class Chunk:
    id: str  # the same for as long as the file holds this text
    path: str  # within the folder, with forward slashes
    line: int
    text: str
    vector: Matrix = field(init=False, repr=False, compare=False)


@dataclass
class FolderSync:
    chunks: list[Chunk]  # all that the folder holds now
    added: list[Chunk]
    removed: list[str]  # ids of chunks that the last sync had and this one has not
    skipped: dict[str, str]  # why each file that could not be read was left out
    version: str  # changes when the chunks do; give it to a retriever
    is_first: bool  # no earlier sync is on record, so an index built earlier must be rebuilt


class _Manifest(msgspec.Struct, tag=1, tag_field="format"):
    ids: dict[str, list[str]]  # by path


def sync(
    vectors: VectorCache,
    embed: Callable[[list[str]], Steps[Matrix]],
    folder: Folder,
    include: Sequence[str],
    name: str | None,
    max_chars: int,
) -> Steps[FolderSync]:
    root, section = Path(folder).expanduser().resolve(), vectors.section
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder")
    max_chars = checked_count("max_chars", max_chars, 16)
    patterns = [pattern.lower() for pattern in ([include] if isinstance(include, str) else include)]
    began_at = section.clock()
    key = section.key(vectors.identity, "manifest", name or str(root), *sorted(patterns))
    manifest = section.read(key, _Manifest)
    before = manifest.ids if manifest else {}

    chunks: list[Chunk] = []
    skipped: dict[str, str] = {}
    for path in _files(root, patterns, skipped, section.store.folder):
        try:
            chunks += _chunks_of(path, read_text(root / path, max_bytes=MAX_FILE_BYTES), max_chars)
        except (InputError, OSError) as error:
            skipped[path] = str(error)
    for start in range(0, len(chunks), _BATCH_SIZE):
        batch = chunks[start : start + _BATCH_SIZE]
        for chunk, vector in zip(batch, (yield from embed([chunk.text for chunk in batch])), strict=True):
            chunk.vector = vector

    # A file that exists but cannot be read keeps its chunks.
    ids = {path: old for path, old in before.items() if _is_within(path, skipped)}
    for chunk in chunks:
        ids.setdefault(chunk.path, []).append(chunk.id)
    old_ids = dict.fromkeys(id for listed in before.values() for id in listed)
    new_ids = {id for listed in ids.values() for id in listed}
    if manifest is None or ids != before:
        section.store.put(
            section.entry(key, msgspec.msgpack.encode(_Manifest(ids)), began_at, 0, pinned=True)
        )
        write_through(section.store)
    return FolderSync(
        chunks=chunks,
        added=[chunk for chunk in chunks if chunk.id not in old_ids],
        removed=[id for id in old_ids if id not in new_ids],
        skipped=skipped,
        version=value_digest((vectors.identity, sorted(new_ids))),
        is_first=manifest is None,
    )


def _files(root: Path, patterns: list[str], skipped: dict[str, str], store: Path | None) -> Iterator[str]:
    def note(error: OSError) -> None:
        skipped[Path(error.filename).relative_to(root).as_posix()] = str(error)

    for parent, folders, names in os.walk(root, onerror=note):
        if (store and Path(parent) == store.resolve()) or "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _SKIPPED_FOLDERS)
        for name in sorted(names):
            path = Path(parent, name)
            relative = path.relative_to(root).as_posix()
            if name[0] != "." and _is_included(relative.lower(), patterns) and os.path.isfile(path):
                yield relative


def _is_included(path: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(path, spelling) for pattern in patterns for spelling in _spellings(pattern))


def _spellings(pattern: str) -> list[str]:
    """`**/` stands for any folders, or for none."""
    head, found, tail = pattern.partition("**/")
    return (
        [head + folders + rest for rest in _spellings(tail) for folders in ("", "*/")] if found else [pattern]
    )


def _is_within(path: str, skipped: dict[str, str]) -> bool:
    return path in skipped or any(parent.as_posix() in skipped for parent in Path(path).parents)


def _chunks_of(path: str, text: str, max_chars: int) -> Iterator[Chunk]:
    if any("\udc80" <= character <= "\udcff" for character in path):
        raise InputError(f"the name {path!a} is not UTF-8")
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    line, counted_to, repeats = 1, 0, Counter[str]()
    for offset, chunk in cut(text, max_chars):
        line, counted_to = line + text.count("\n", counted_to, offset), offset
        repeats[chunk] += 1
        yield Chunk(value_digest((path, chunk, repeats[chunk]))[:32], path, line, chunk)
