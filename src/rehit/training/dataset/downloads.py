"""Downloads remote files through fsspec, into a local LRU cache."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import msgspec
from filelock import FileLock

from rehit.core.errors import InputError
from rehit.core.units import parse_size
from rehit.stores.factory import default_folder
from rehit.training.dataset.folder import file_digest, key_of, read_checked, write_checked
from rehit.training.dataset.inputs import Input
from rehit.training.dataset.options import BuildOptions

log = logging.getLogger("rehit")

# The metadata fields, in fsspec's file systems, that change whenever a file's content does.
_VERSIONS = set("etag md5hash crc32c content-md5 digest generation blob_id sha versionid".split())
_TIMES = {"mtime", "last-modified", "lastmodified", "last_modified", "modify", "updated", "created"}
_public = partial(re.compile(r"(?<=://)[^/?\s]*@|\?[^\s']*").sub, "")  # without credentials and query
_KEPT_FILE = re.compile(r"[0-9a-f]{40}\.download")


class _Copy(msgspec.Struct):
    """A download's version and hash. It survives eviction, so an unchanged file is not fetched to hash it."""

    version: str | None
    digest: str


class Downloads:
    def __init__(self, options: BuildOptions) -> None:
        self._folder = Path(options.download_dir or default_folder() / "downloads").expanduser()
        self._max_bytes = parse_size(options.max_download_size)
        self._trusts_mtime = options.trust_mtime

    def find(self, url: str) -> list[Input]:
        with _fetching(url):
            system, path = fsspec.core.url_to_fs(url)
            is_pattern = "*" in path.partition("?")[0]
            paths = sorted(system.glob(path)) if is_pattern else [path]
            outer = url[url.index("::") :] if "::" in url else ""
            host = match[0] if (match := re.match(r"\w+://[^/]*", url)) and path.startswith("/") else ""
            urls = [(host + each if host else system.unstrip_protocol(each)) + outer for each in paths]
        if not paths:
            raise InputError(f"There is no file {_public(url)}")
        return [self._input(system, *pair) for pair in zip(paths, urls if is_pattern else [url], strict=True)]

    def _input(self, system: Any, path: str, url: str) -> Input:
        kept = self._folder / f"{key_of(url)}.download"
        copy = read_checked(kept.with_suffix(".json"), _Copy)
        version: str | None
        with _fetching(url):
            try:
                info = system.info(path)
            except OSError as error:
                if copy is None or not _is_outage(error):
                    raise
                log.warning("%s cannot be reached, so the copy from an earlier build stands in", _public(url))
                info, version = {}, copy.version or copy.digest
            else:
                version = self._version(info)
        if info.get("type") == "directory":
            raise InputError(f"{_public(url)} is a folder. Name its files, as in {_public(url)}/*.jsonl")
        fetch = partial(self._fetch, system, path, url, kept, version)
        return Input(_public(url), info.get("size") or 0, lambda: _digest_of(copy, version), fetch)

    def _version(self, info: Mapping[str, Any]) -> str | None:
        names = _VERSIONS | _TIMES if self._trusts_mtime else _VERSIONS
        marks = sorted(f"{name}={value}" for name, value in info.items() if value and name.lower() in names)
        return key_of(str(info.get("size")), *marks) if marks else None

    @contextmanager
    def _fetch(self, system: Any, path: str, url: str, kept: Path, version: str | None) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._remove_abandoned()
        # A private hard link keeps the file for this build, even if it is evicted or is too large to keep.
        with tempfile.TemporaryDirectory(".in-use", dir=self._folder) as private, FileLock(f"{private}/lock"):
            held = Path(private, "file")
            with FileLock(kept.with_suffix(".lock")):
                digest = _digest_of(read_checked(kept.with_suffix(".json"), _Copy), version)
                with suppress(FileNotFoundError):
                    _link(kept, held)
                if not held.exists() or file_digest(held) != digest:
                    held.unlink(missing_ok=True)
                    with _fetching(url):
                        system.get_file(path, str(held))
                    write_checked(kept.with_suffix(".json"), _Copy(version, file_digest(held)))
                    kept.unlink(missing_ok=True)
                    if held.stat().st_size <= self._max_bytes:
                        _link(held, kept)
                with suppress(FileNotFoundError):
                    os.utime(kept)
            self._evict()
            yield held

    def _evict(self) -> None:
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if _KEPT_FILE.fullmatch(path.name):
                    files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        excess = sum(size for _, size, _ in files) - self._max_bytes
        for _, size, path in sorted(files):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= size

    def _remove_abandoned(self) -> None:
        for file in self._folder.glob("*.in-use/file"):
            with suppress(OSError), FileLock(file.with_name("lock"), timeout=0):  # a timeout is an OSError
                shutil.rmtree(file.parent)


def _digest_of(copy: _Copy | None, version: str | None) -> str | None:
    return copy.digest if copy and version == (copy.version or copy.digest) else None


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copyfile(source, target)


def _is_outage(error: BaseException) -> bool:
    """fsspec's HTTP client reports every failure as a missing file, with the real one as its cause."""
    cause = error.__cause__ or error
    return isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError | PermissionError)


@contextmanager
def _fetching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system has errors of its own
        cause = error.__cause__ or error
        told = "there is no such file" if isinstance(cause, FileNotFoundError) else str(cause) or repr(cause)
        raise InputError(f"Cannot fetch {_public(url)}: {_public(told)}") from None
