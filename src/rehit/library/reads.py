"""Notes the files, folders and environment variables that a cached function reads, and hashes them.

Files show through Python's audit events. Compiled code opens files unseen, so a file also counts if a text
that the function holds names it. `os.environ` raises no event, so it is given a subclass that reports.
"""

import contextlib
import glob
import hashlib
import os
import re
import stat
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from blake3 import blake3

_FILE, _FOLDER, _VARIABLE, _WORKING_FOLDER = "file:", "folder:", "env:", "cwd:"
_TREE = "tree:"  # every file under a folder, or that fits a pattern
_LARGE_FILE = 256_000_000  # a larger file counts by its size, times and inode
_ARGUMENT_DEPTH = 5
_MAX_KNOWN_FILES = 16_384
_FILE_NAME = re.compile(r"[^\n\0]{1,1000}\.(?!pyc?$)\w{1,12}")
_PATH = re.compile(r"(?=.*\w)[^\s\0]{1,255}")
_MAX_TESTED_PATHS = 32  # more texts than this are data, such as a batch to embed
_FILE_TESTS = ("exists", "is_file", "isfile", "is_dir", "isdir", "getsize", "st_size")
# pandas, polars and Arrow read a partitioned table in compiled code, which raises no event.
_TABLE_READERS = re.compile(r"(read|scan)_(parquet|table|csv|ipc|ndjson|delta)|dataset|ParquetDataset")
_VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9_]+")
_SERVICE_VARIABLE = re.compile(r"_(BASE_URL|API_BASE|ENDPOINT)$")  # SDKs read these for the program
_SYSTEM_FOLDERS = ("/etc/", "/usr/", "/run/", os.path.join(os.path.expanduser("~"), "."))
_PYTHONS_OWN = ("importlib._bootstrap", "importlib.metadata", "zipimport", "linecache", "zoneinfo")
_CALLERS = tuple(
    f"rehit.{name}" for name in ("library.functions", "library.vectors", "files", "training", "integrations")
)
_WRITE_EVENTS = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "os.mkdir": 1, "shutil.rmtree": 1}
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "os.putenv", *_WRITE_EVENTS})

IsOwn = Callable[[Mapping[str, Any]], bool]  # whether a module's globals are of the program's own code

_recorders: ContextVar[tuple["Recorder", ...] | None] = ContextVar("recorders", default=None)
_active: list["Recorder"] = []  # in any thread
_contents: dict[str, tuple[Any, bytes]] = {}


class Reads(NamedTuple):
    """What a computation read. Its result holds while `digest_of(names)` equals `digest`."""

    names: tuple[str, ...]
    digest: str

    def without(self, paths: Collection[str]) -> "Reads":
        """Leave out files that count in the key already."""
        names = tuple(name for name in self.names if name.removeprefix(_FILE) not in paths)
        return self if names == self.names else Reads(names, digest_of(names))

    def with_file(self, path: str) -> "Reads":
        names = (*self.names, _FILE + path)
        return Reads(names, digest_of(names))

    def files(self) -> set[str]:
        return {name.removeprefix(_FILE) for name in self.names if name.startswith(_FILE)}


def digest_of(names: Iterable[str]) -> str:
    return _digest((name, _state(name)) for name in names)


def _digest(states: Iterable[tuple[str, Any]]) -> str:
    return blake3(ascii(list(states)).encode()).hexdigest(20)


def texts_in(value: Any) -> tuple[list[str], list[str]]:
    """The texts and the paths in some arguments, which may name files."""
    texts, paths, level = [], [], [value]
    for _ in range(_ARGUMENT_DEPTH):
        texts += [item for item in level if isinstance(item, str)]
        paths += [str(item) for item in level if isinstance(item, Path)]
        inner = (
            item.values() if type(item) is dict else item
            for item in level
            if type(item) in (dict, list, tuple)
        )
        level = [item for items in inner for item in items]
    return texts + paths, paths


def inherit(names: Iterable[str]) -> None:
    """A hit inside another cached function stands for reads that the outer function depends on."""
    for recorder in _recorders.get() or ():
        for name in names:
            recorder.read(name)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    token = _recorders.set(())
    try:
        yield
    finally:
        _recorders.reset(token)


def content_digest(path: str, max_bytes: float = float("inf")) -> Any:
    """A file's hash, or None if it is no readable file. It is read again only if its status has changed."""
    try:
        status = os.stat(path)
        signature = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev
        if (known := _contents.get(path)) and known[0] == signature and status.st_size <= max_bytes:
            return known[1]
        if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
            return signature if stat.S_ISREG(status.st_mode) else None
        age = time.time() - status.st_ctime
        with unrecorded(), open(path, "rb") as file:
            digest = hashlib.file_digest(file, blake3).digest()  # type: ignore[type-var]
    except (OSError, ValueError):
        return None
    # A second write within one tick of the file system's clock would leave the status as it is.
    # On Windows, the time of the last change of status is not kept at all.
    if age > (0.03 if status.st_ctime_ns % 10**9 else 2) and os.name != "nt":
        if len(_contents) >= _MAX_KNOWN_FILES:
            _contents.clear()
        _contents[path] = signature, digest
    return digest


def _state(name: str) -> Any:
    kind, _, subject = name.partition(":")
    if kind == "file":
        return content_digest(subject, _LARGE_FILE)
    if kind == "env":
        return _variable(subject)
    try:
        with unrecorded():
            if kind == "tree":
                pattern = os.path.join(glob.escape(subject), "**") if os.path.isdir(subject) else subject
                return [
                    (path, content_digest(path, 0)) for path in sorted(glob.glob(pattern, recursive=True))
                ]
            return sorted(os.listdir(subject)) if kind == "folder" else os.getcwd()
    except (OSError, ValueError):
        return None


def _is_table_path(text: str) -> bool:
    is_pattern = "*" in text and _FILE_NAME.fullmatch(text) is not None
    return is_pattern or (bool(text.strip("./\\")) and os.path.isdir(text))


class Recorder:
    """Gathers the reads of one computation. `words` are the texts and names that its function holds."""

    def __init__(self, words: set[str], is_own: IsOwn, arguments: Collection[str] = ()) -> None:
        self.is_own = is_own
        self._seen: dict[str, Any] = {}  # each state when it was first read
        self._written: set[str] = set()  # absolute paths
        self._writable: set[str] = set()  # the files that it opened to both read and write
        self._replaced: dict[str, Any] = {}  # each variable's state before the function set it
        self._threads: Collection[threading.Thread] = ()
        self._resolves_paths = not words.isdisjoint(("cwd", "getcwd", "abspath", "resolve", "absolute"))
        asks_for_files = not words.isdisjoint(_FILE_TESTS)
        named = {
            name: _state(name) for name in (_FILE + word for word in words if _FILE_NAME.fullmatch(word))
        }
        self._named = {name: state for name, state in named.items() if state or asks_for_files}
        if asks_for_files:  # such a test raises no event, so whatever it may be about counts
            tested = filter(_PATH.fullmatch, arguments if len(arguments) <= _MAX_TESTED_PATHS else ())
            names = [kind + path for path in tested for kind in (_FILE, _FOLDER)]
            names += [_FOLDER + word for word in words if _PATH.fullmatch(word) and os.path.isdir(word)]
            self._named |= {name: _state(name) for name in names}
        if any(map(_TABLE_READERS.fullmatch, words)):
            trees = (word for word in words if _is_table_path(word))
            self._named |= {_TREE + tree: _state(_TREE + tree) for tree in trees}
        if not words.isdisjoint(("cwd", "getcwd")):
            self._named[_WORKING_FOLDER] = _state(_WORKING_FOLDER)
        if not words.isdisjoint(("environ", "getenv")):  # a helper may have read them earlier, and kept them
            self._named |= {
                _VARIABLE + word: _variable(word) for word in words if _VARIABLE_NAME.fullmatch(word)
            }
        _listen()

    def start(self) -> None:
        self._outer, self._threads = _recorders.get(), threading.enumerate()
        _recorders.set((*(self._outer or ()), self))
        _active.append(self)

    def stop(self) -> None:
        _active.remove(self)
        _recorders.set(self._outer)

    def may_be_served_by(self, thread: threading.Thread) -> bool:
        """A worker thread does not say whose work it does, so its reads count for every computation."""
        return thread not in self._threads or thread.name.startswith(("ThreadPoolExecutor", "asyncio_"))

    def read(self, name: str) -> None:
        if name not in self._seen:
            self._seen[name] = self._replaced[name] if name in self._replaced else _state(name)

    def update(self, name: str) -> None:
        self.read(name)
        self._writable.add(name)

    def write(self, name: str) -> None:
        if name.startswith(_VARIABLE):
            self._replaced.setdefault(name, _state(name))
        else:
            self._written.add(os.path.abspath(name.removeprefix(_FILE)))

    def finish(self, also: Iterable[str]) -> Reads | None:
        """None if something changed after it was read, and the function did not change it."""
        for name in also:
            self.read(name)
        for name in self._writable.copy():
            if _state(name) != self._seen[name]:
                self.write(name)
        states = {name: state for name, state in self._named.items() if _state(name) == state}
        for name, state in self._seen.copy().items():
            if name in self._replaced or _state(name) == state:
                states[name] = state
            elif not self._is_written(name) and not name.endswith("-wal") and f"{name}-wal" not in self._seen:
                return None
        states = {name: state for name, state in states.items() if not self._is_written(name)}
        if self._resolves_paths and any(not name.startswith(_VARIABLE) for name in states):
            states[_WORKING_FOLDER] = _state(_WORKING_FOLDER)
        return Reads(tuple(sorted(states)), _digest(sorted(states.items())))

    def _is_written(self, name: str) -> bool:
        if name.startswith(_VARIABLE) or not self._written:
            return False
        path = os.path.abspath(name.partition(":")[2])
        if name.startswith(_FOLDER) and any(os.path.dirname(each) == path for each in self._written):
            return True
        # What lay in a folder that the function has removed was temporary.
        return path in self._written or (
            not os.path.lexists(path) and any(path.startswith(each + os.sep) for each in self._written)
        )


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and _active:
        with contextlib.suppress(Exception):  # an error here would fail the program's own call
            _note(event, args, sys._getframe(1))


def _note(event: str, args: tuple[Any, ...], frame: FrameType) -> None:
    paths = [os.fsdecode(arg or ".") for arg in args[: _WRITE_EVENTS.get(event, 1)] if type(arg) is not int]
    if event == "os.putenv":
        _tell("write", [_VARIABLE + paths[0]], frame)
    elif event in _WRITE_EVENTS or (event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)):
        _tell("write", [_FILE + path for path in paths], frame)
    elif event == "sqlite3.connect":  # compiled code writes a database, so a change may be the function's
        path = paths[0]
        if path.startswith("file:"):
            path = urllib.parse.unquote(urllib.parse.urlsplit(path).path)
        _tell("read", [_FILE + path, f"{_FILE}{path}-wal"], frame)
    elif event == "open" and args[2] & os.O_RDWR:
        _tell("update", [_FILE + path for path in paths], frame)
    else:
        _tell("read", [(_FILE if event == "open" else _FOLDER) + path for path in paths], frame)


def _tell(action: str, names: list[str], frame: FrameType) -> None:
    recorders = _recorders.get()
    if recorders is None and action == "read":
        thread = threading.current_thread()
        recorders = tuple(recorder for recorder in _active.copy() if recorder.may_be_served_by(thread))
    for recorder in recorders or ():
        for name in names:
            if action == "write" or _is_an_input(name, frame, recorder.is_own):
                getattr(recorder, action)(name)


def _is_an_input(name: str, frame: FrameType | None, is_own: IsOwn) -> bool:
    """Whether the program reads this, itself or through a package, and not Python or rehit."""
    is_direct, has_own_caller = True, False
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith(_PYTHONS_OWN):
            return False
        if module.startswith("rehit."):
            if not has_own_caller and not module.startswith(_CALLERS):
                return False
            break
        if is_own(frame.f_globals):
            has_own_caller = True
        elif not has_own_caller and module.partition(".")[0] not in sys.stdlib_module_names:
            is_direct = False
        frame = frame.f_back
    is_direct &= has_own_caller
    if name.startswith(_VARIABLE):
        return name != "env:REHIT_RUN_ID" and (is_direct or bool(_SERVICE_VARIABLE.search(name)))
    path = os.path.abspath(name.partition(":")[2])
    is_packages_own = not is_own({"__file__": path}) or (
        path.startswith(_SYSTEM_FOLDERS) and not path.startswith(os.getcwd() + os.sep)
    )
    return not path.startswith(("/proc/", "/sys/", "/dev/")) and (is_direct or not is_packages_own)


_Environment: Any = type(os.environ)


class _ReportingEnvironment(_Environment):
    def __getitem__(self, name: str) -> Any:
        if _active and isinstance(name, str):
            _tell("read", [_VARIABLE + name], sys._getframe(1))
        return super().__getitem__(name)


def _variable(name: str) -> str | None:
    if not _active:
        return os.environ.get(name)
    with unrecorded():
        return os.environ.get(name)


_is_listening = False


def _listen() -> None:
    global _is_listening
    if not _is_listening:
        _is_listening = True
        sys.addaudithook(_audit)
    if type(os.environ) is _Environment:
        os.environ.__class__ = _ReportingEnvironment
