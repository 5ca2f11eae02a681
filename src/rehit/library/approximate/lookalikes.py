"""Finds the entry of a similar earlier input: a short hash finds candidates, and a sketch confirms.

Each sketch is stored as a child entry of its result, so a purge removes both. Results are stored only
under their own exact keys.
"""

import importlib
import io
import pathlib
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from rehit.core.entry import Entry, Layer, Selector
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.fingerprint.arguments import describe_argument
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.section import Section
from rehit.stores.changes.follower import Follower
from rehit.stores.lifecycle import on_fork

_MODULES = {"near-duplicate": "text", "image": "images", "audio": "audio"}
_MAX_CANDIDATES = 16


class Sketch(NamedTuple):
    kind: Any  # what must be equal, such as a text's numbers
    code: int  # 64 bits, near in Hamming distance for inputs that are alike
    detail: bytes


class Likeness(Protocol):
    MAX_DISTANCE: int

    def sketches(self, value: Any) -> list[Sketch] | None:
        """One for each frame; None, or any error, if the value is not of this medium."""

    def are_alike(self, first: bytes, second: bytes) -> bool: ...


class Probe(msgspec.Struct, tag=1, tag_field="format"):
    group: str  # everything about the input that is not matched loosely
    code: int
    details: list[bytes]


class _Group(NamedTuple):
    keys: list[str]
    codes: "array[int]"


class LookAlikes:
    """An index of the sketches of stored inputs, searched by Hamming distance."""

    def __init__(self, match: str, section: Section) -> None:
        self._match = match
        self._likeness: Likeness = importlib.import_module(f"{__package__}.{_MODULES[match]}")
        self._section = section
        sketches = Selector(layer=Layer.SKETCH, namespace=section.namespace, model=section.model)
        self._follower = Follower(section.store, weakref.proxy(self), sketches)
        self._groups: dict[str, _Group] = {}
        self._group_of: dict[str, str] = {}
        self._lock = threading.Lock()
        on_fork(child=self._reset_in_child)

    def _reset_in_child(self) -> None:
        if self._lock.locked():  # by a thread that is gone, perhaps halfway through a change
            self._lock, self._groups, self._group_of = threading.Lock(), {}, {}

    def probe(self, identity: str, value: Any, digest_of: Callable[..., str] | None = None) -> Probe | None:
        """The sketches to search with, or None if the value holds nothing of this medium.

        `digest_of(value, describe)` hashes a value that holds code or objects, and is empty for plain data.
        """
        found: list[Sketch] = []

        def describe(item: Any) -> Any:
            try:
                sketches = self._likeness.sketches(item)
            except Exception:  # a decoder may raise anything; what it cannot read is matched exactly
                sketches = None
            if not sketches:
                return describe_argument(item)
            found.extend(sketches)
            return "sketched", [sketch.kind for sketch in sketches]

        outline = describe(value) if isinstance(value, str) else value
        try:
            if digest_of is not None and (digest := digest_of(value, describe)):
                outline = digest
            elif digest_of is not None:
                found.clear()
            group = value_digest((self._match, identity, outline), describe)
        except UnstableValueError:
            return None
        middle = len(found) // 2  # a clip's first frame is often blank
        return Probe(group, found[middle].code, [sketch.detail for sketch in found]) if found else None

    def find(self, probe: Probe | None) -> Entry | None:
        if probe is None:
            return None
        for key in self._candidates(probe):
            sketch = self._section.store.get(key)
            if sketch is None or (known := _read(sketch)) is None:
                with self._lock:
                    self._forget(key)
            elif self._are_alike(probe, known) and (entry := self._section.get(sketch.parent)):
                return entry
        return None

    def add(self, probe: Probe, entry: Entry) -> Entry:
        """The sketch to store beside the entry."""
        key, value = self._section.key("sketch", self._match, entry.key), msgspec.msgpack.encode(probe)
        with self._lock:
            self._remember(key, probe)
        return self._section.entry(key, value, entry.created_at, 0, layer=Layer.SKETCH, parent=entry.key)

    def _are_alike(self, probe: Probe, known: Probe) -> bool:
        try:
            pairs = zip(probe.details, known.details, strict=True)
            return probe.group == known.group and all(self._likeness.are_alike(*pair) for pair in pairs)
        except ValueError:  # a damaged sketch
            return False

    def _candidates(self, probe: Probe) -> list[str]:
        with self._lock:
            self._follower.catch_up(known=self._group_of)
            if (group := self._groups.get(probe.group)) is None:
                return []
            distances = np.bitwise_count(np.array(group.codes, np.uint64) ^ np.uint64(probe.code))
            rows = np.flatnonzero(distances <= self._likeness.MAX_DISTANCE)[::-1]
            nearest = rows[np.argsort(distances[rows], kind="stable")[:_MAX_CANDIDATES]]
            return [group.keys[row] for row in nearest]

    def reset(self, entries: Iterable[Entry]) -> None:
        self._groups, self._group_of = {}, {}
        self.take(entries)

    def drop(self, keys: list[str], is_purge: bool) -> None:
        for key in keys:
            self._forget(key)

    def take(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if probe := _read(entry):
                self._remember(entry.key, probe)

    def _remember(self, key: str, probe: Probe) -> None:
        if key not in self._group_of:
            self._group_of[key] = probe.group
            group = self._groups.setdefault(probe.group, _Group([], array("Q")))
            group.keys.append(key)
            group.codes.append(probe.code)

    def _forget(self, key: str) -> None:
        if (name := self._group_of.pop(key, None)) is not None:
            group = self._groups[name]
            row = group.keys.index(key)
            del group.keys[row], group.codes[row]
            if not group.keys:
                del self._groups[name]


def _read(entry: Entry) -> Probe | None:
    try:
        probe = msgspec.msgpack.decode(entry.value, type=Probe)
    except msgspec.DecodeError:
        return None
    return probe if 0 <= probe.code < 2**64 else None


def code_of(bits: Any) -> int:
    """64 truth values as one number."""
    return int.from_bytes(np.packbits(bits).tobytes(), "big")


def as_file(value: Any) -> Any:
    """A path or a copy of the bytes for a decoder to open, or None. The caller's file is not moved."""
    if isinstance(value, bytes | bytearray):
        return io.BytesIO(value)
    if isinstance(value, pathlib.Path):
        return value if value.is_file() else None
    if isinstance(value, io.BytesIO | io.BufferedReader) and not value.closed and value.seekable():
        position = value.tell()
        data = value.read()
        value.seek(position)
        return io.BytesIO(data)
    return None


def as_array(value: Any) -> Any:
    if is_instance(value, "torch", "Tensor"):
        return value.detach().cpu().numpy()
    return value if is_instance(value, "numpy", "ndarray") else None
