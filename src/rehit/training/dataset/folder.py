"""A built data set's folder. Everything is named by what it was made from, and the manifest comes last.

manifest.json    the sources in order, each with its shards
shards/          tokens, named by the tokenizer and the documents in them
sources/         which shards a file gave, named by its content and the settings
tokenizers/      the tokenizer as transformers resolved it, named by its files
"""

import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec
from blake3 import blake3

from rehit.core.errors import InputError
from rehit.core.keys import derive_key
from rehit.training.dataset.shards import ShardInfo

FORMAT = "rehit-dataset"
FORMAT_VERSION = 1

_OWN_FILE = re.compile(r"[0-9a-f]{40}\.(tokens|json|tokenizer)(\.partial)?")

_Value = TypeVar("_Value")


class Skipped(msgspec.Struct, frozen=True):
    place: str  # such as "line 7"
    cause: str


class Source(msgspec.Struct, kw_only=True):
    name: str = ""
    digest: str = ""  # of the file's content
    shards: list[ShardInfo] = []
    num_empty: int = 0
    num_skipped: int = 0
    first_skipped: list[Skipped] = []
    reads: tuple[str, ...] = ()  # the files and variables that the map function read
    reads_digest: str = ""
    follows: str | None = None  # the files before this one, if the map function keeps state between rows


class Manifest(msgspec.Struct, kw_only=True):
    format: str
    version: int
    fingerprint: str  # of the tokens, in order
    tokenizer: str
    pad_id: int
    sources: list[Source]

    @property
    def shards(self) -> list[ShardInfo]:
        return [shard for source in self.sources for shard in source.shards]


class _Stamp(msgspec.Struct):
    format: str = ""
    version: int = 0


class _Checked(msgspec.Struct):
    checksum: str
    value: msgspec.Raw


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = self.path / "manifest.json"

    def shard(self, name: str) -> Path:
        return self.path / "shards" / f"{name}.tokens"

    def source(self, key: str) -> Path:
        return self.path / "sources" / f"{key}.json"

    def tokenizer(self, key: str) -> Path:
        return self.path / "tokenizers" / f"{key}.tokenizer"

    def read_manifest(self) -> Manifest:
        try:
            data = self.manifest.read_bytes()
            self._check_stamp(msgspec.json.decode(data, type=_Stamp))
            return msgspec.json.decode(data, type=Manifest)
        except OSError:
            raise InputError(f"{self.path} holds no finished data set. Run `rehit dataset build`") from None
        except msgspec.DecodeError:
            raise InputError(f"{self.manifest} is damaged. Run `rehit dataset build` again") from None

    def check_writable(self) -> None:
        """Refuse to replace a manifest that another program, or a later rehit, wrote."""
        if not self.manifest.exists():
            return
        try:
            self._check_stamp(msgspec.json.decode(self.manifest.read_bytes(), type=_Stamp))
        except msgspec.DecodeError:
            if not (self.path / "sources").is_dir():
                self._check_stamp(_Stamp())

    def remove_all_but(self, keep: Collection[Path]) -> None:
        for part in ("shards", "sources", "tokenizers"):
            for path in (self.path / part).glob("*"):
                if path not in keep and _OWN_FILE.fullmatch(path.name):
                    path.unlink(missing_ok=True)

    def _check_stamp(self, stamp: _Stamp) -> None:
        if stamp.format != FORMAT:
            raise InputError(f"{self.manifest} was not written by rehit. Choose another folder")
        if stamp.version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} was built by a later rehit (format {stamp.version}). Upgrade rehit"
            )


def write_atomically(path: Path, data: bytes) -> None:
    """Write and rename, under the build lock. There is no fsync: checksums catch damage by a power cut."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def write_checked(path: Path, value: msgspec.Struct) -> None:
    body = msgspec.json.encode(value)
    write_atomically(path, b'{"checksum":"%s","value":%s}' % (key_of(path.name, body).encode(), body))


def read_checked(path: Path, kind: type[_Value]) -> _Value | None:
    """What `write_checked` wrote, or None if it is missing or damaged."""
    try:
        checked = msgspec.json.decode(path.read_bytes(), type=_Checked)
        is_whole = checked.checksum == key_of(path.name, bytes(checked.value))
        return msgspec.json.decode(checked.value, type=kind) if is_whole else None
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def key_of(*parts: bytes | str) -> str:
    return derive_key("dataset", "", str(FORMAT_VERSION), *parts)


def file_digest(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]
