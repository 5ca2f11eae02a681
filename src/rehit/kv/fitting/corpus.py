"""Text to calibrate, train and evaluate on. The defaults come with Python, so nothing is downloaded."""

import os
import random
import sysconfig
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rehit.core.errors import InputError
from rehit.files.text import read_text
from rehit.kv.compression.decoder import Decoder

_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings", "pydoc_data"}


def python_prose(*, held_out: bool) -> list[str]:
    """The running text of Python's language reference, as one document. A third is held out."""
    from pydoc_data.topics import topics

    paragraphs = {
        " ".join(paragraph.split()): None
        for topic in topics.values()
        for paragraph in topic.split("\n\n")
        if len(paragraph) > 150
        and paragraph[0].isupper()
        and "  |" not in paragraph
        and "===" not in paragraph
    }
    split = len(paragraphs) // 3
    return ["\n\n".join(list(paragraphs)[:split] if held_out else list(paragraphs)[split:])]


def python_code(*, held_out: bool) -> Iterator[str]:
    """The standard library's modules, in a fixed shuffled order. A third is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = (folder for folder in root.iterdir() if folder.name not in _NOT_LIBRARY)
    paths = sorted([*root.glob("*.py"), *(path for folder in packages for path in folder.glob("*.py"))])
    random.Random(0).shuffle(paths)
    for path in paths:
        if (zlib.crc32(path.relative_to(root).as_posix().encode()) % 3 == 0) == held_out:
            yield path.read_text(encoding="utf-8", errors="replace")


def read_documents(paths: Sequence[Path], suffix: str) -> Iterator[str]:
    """Files, and those that end in `suffix` anywhere in folders. All are found now, and read when needed."""
    return map(read_text, [file for path in paths for file in _files_at(path, suffix)])


def _files_at(path: Path, suffix: str) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = filter(_is_own, subfolders)
        files += [Path(folder, name) for name in names if _is_own(name) and name.lower().endswith(suffix)]
    if found := sorted(filter(Path.is_file, files)):
        return found
    raise InputError(f"{path} holds no *{suffix} files")


def _is_own(name: str) -> bool:
    """False for hidden files and installed packages, which are not the user's text."""
    return not name.startswith(".") and name != "site-packages"


def take_samples(
    decoder: Decoder, documents: Iterable[str], length: int, count: int, per_document: int | None = None
) -> list[list[int]]:
    """Up to `count` runs of `length` tokens. Documents too short for one are joined."""
    samples: list[list[int]] = []
    short: list[int] = []
    for document in documents:
        ids = decoder.encode(document[: max(1_000_000, 20 * length * count)])  # The rest is never needed.
        if len(ids) < length:
            short += ids
            if len(short) < length:
                continue
            ids, short = short, []
        starts = range(len(ids) % length, len(ids), length)
        if per_document is not None and len(starts) > per_document:
            starts = random.Random(len(ids)).sample(starts, per_document)  # type: ignore[assignment]
        samples += [ids[start : start + length] for start in starts]
        if len(samples) >= count:
            break
    if not samples:
        raise InputError(f"The text has {len(short)} tokens, too few for one sample of {length}")
    return samples[:count]


def mixed_samples(decoder: Decoder, length: int, count: int, *, held_out: bool) -> list[list[int]]:
    """Samples of Python's prose and code, three to one until the prose runs out."""
    prose = take_samples(decoder, python_prose(held_out=held_out), length, count - count // 4)
    if len(prose) == count:
        return prose
    code = python_code(held_out=held_out)
    return prose + take_samples(decoder, code, length, count - len(prose), per_document=1 + count // 300)
