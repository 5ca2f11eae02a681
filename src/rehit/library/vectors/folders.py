"""Keeps the vectors of a folder of documents or code up to date.

A chunk's id covers its model, so an index's ids say exactly what it lacks. For callers who do not
pass those, a pinned manifest in the store lists the chunks of the last sync.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import msgspec

from rehit.core.entry import Layer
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
    id: str  # the same for as long as the file holds this text and the model is the same
    path: str  # within the folder, with forward slashes
    line: int
    text: str
    vector: Matrix = field(init=False, repr=False, compare=False)


@dataclass
class FolderSync:
    chunks: list[Chunk]  # all that the folder holds now
    added: list[Chunk]
    removed: list[str]  # ids that the index holds and the folder does not
    skipped: dict[str, str]  # why each file that could not be read was left out
    version: str  # changes when the chunks do; give it to a retriever
    is_first: bool  # what the index holds is unknown, so it must be emptied before `added` goes in


class _Manifest(msgspec.Struct, tag=1, tag_field="format"):
    ids: dict[str, list[str]]  # by path


class _Latest(msgspec.Struct, tag=1, tag_field="format"):
    manifest: str  # the key of the latest sync's manifest, whatever its model


def sync(
    vectors: VectorCache,
    embed: Callable[[list[str]], Steps[Matrix]],
    folder: Folder,
    include: Sequence[str],
    name: str | None,
    max_chars: int,
    have: Iterable[str] | None,
) -> Steps[FolderSync]:
    root, section = Path(folder).expanduser().resolve(), vectors.section
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder")
    max_chars = checked_count("max_chars", max_chars, 16)
    patterns = [pattern.lower() for pattern in ([include] if isinstance(include, str) else include)]
    held = None if have is None else _checked_ids(have)
    began_at = section.clock()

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

    # Where the model reads files or variables, only its vectors show that it has changed.
    by_vector = vectors.has_read_more([chunk.text for chunk in chunks[:1]])
    for chunk in chunks:
        chunk.id = value_digest((chunk.id, vectors.identity, by_vector and chunk.vector.tobytes()))[:32]

    place = ("manifest", name or str(root), *sorted(patterns))
    key, latest_key = section.key(vectors.identity, *place), section.key("latest", *place)
    manifest = None if vectors.is_off else section.read(key, _Manifest)
    before = manifest.ids if manifest else {}
    # A file that exists but cannot be read keeps its chunks.
    ids = {path: old for path, old in before.items() if _is_within(path, skipped)}
    for chunk in chunks:
        ids.setdefault(chunk.path, []).append(chunk.id)
    old_ids, new_ids, is_known = _ids_in(before), _ids_in(ids), manifest is not None
    if not vectors.is_off:
        latest = section.read(latest_key, _Latest)
        if latest and latest.manifest != key:  # another model has synced since, perhaps into the same index
            other = section.read(latest.manifest, _Manifest)
            old_ids, is_known = old_ids | _ids_in(other.ids if other else {}), False
        if not (is_known and latest) or ids != before:
            encode, entry = msgspec.msgpack.encode, partial(section.entry, pinned=True)
            section.store.put(entry(key, encode(_Manifest(ids)), began_at, 0))
            section.store.put(entry(latest_key, encode(_Latest(key)), began_at, 0, layer=Layer.READS))
            write_through(section.store)
    if held is not None:
        old_ids, is_known = held, True
    return FolderSync(
        chunks=chunks,
        added=[chunk for chunk in chunks if not is_known or chunk.id not in old_ids],
        removed=[id for id in old_ids if id not in new_ids],
        skipped=skipped,
        version=value_digest((vectors.identity, sorted(new_ids))),
        is_first=not is_known,
    )


def _ids_in(by_path: dict[str, list[str]]) -> dict[str, None]:
    return dict.fromkeys(id for listed in by_path.values() for id in listed)


def _checked_ids(have: Iterable[str]) -> dict[str, None]:
    ids = list(have) if isinstance(have, Iterable) and not isinstance(have, str) else [None]
    if not all(isinstance(id, str) for id in ids):
        raise InputError("have takes the ids that the index holds, as texts like those of `chunk.id`")
    return dict.fromkeys(map(str, ids))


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
