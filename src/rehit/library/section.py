"""Store access for one memoised function, embedder, retriever or training cache."""

import asyncio
import functools
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import ANONYMOUS, INTERNAL_TAG, Entry, Layer, Scope
from rehit.core.keys import KEY_BYTES, derive_key
from rehit.library import reads
from rehit.library.reads import Reads
from rehit.stores.tiered.store import TieredStore

_Record = TypeVar("_Record", bound=msgspec.Struct)

# Set during a refresh or a retry: results and answers from before this time count as misses.
refreshing_since: ContextVar[float] = ContextVar("refreshing_since", default=-1.0)

# Work that took longer is written through, so that even a killed process keeps it.
WORTH_A_WRITE_SECONDS = 0.002

_READS_VERSION = b"\1"
_MAX_READ_SETS = 8


def write_through(store: TieredStore) -> None:
    if store.is_shared and store.problem is None:
        store.flush()


@dataclass(eq=False)
class Section:
    """Reads and writes entries under one layer, namespace, model, TTL and set of tags."""

    store: TieredStore
    layer: str
    namespace: str
    model: str
    ttl_seconds: float
    tags: tuple[str, ...]

    def __post_init__(self) -> None:
        self.clock = self.store.clock
        scope = Scope(namespace=self.namespace, tags=self.tags)
        self.meter = self.store.counters.labelled_meter(self.layer, self.model, scope)
        self._obeys_refresh = self.layer in (Layer.FUNCTION, Layer.ANSWER)

    def key(self, *parts: bytes | str) -> str:
        return derive_key(self.layer, ANONYMOUS, self.namespace, *parts)

    def keys_under(self, *parts: bytes | str) -> Callable[[bytes], str]:
        """A fast key function for keys that differ only in their last part."""
        seed = blake3(self.key(*parts).encode()).digest()
        return lambda last: blake3(last, key=seed).hexdigest(KEY_BYTES)

    def get(self, key: str) -> Entry | None:
        entry = self._used(self.store.peek(key) or self.store.get(key))
        if entry is None or entry.layer == self.layer or not _is_pointer(entry):
            return entry
        for names in _read_sets(entry):
            key = self._traced_key(entry.key, reads.digest_of(names))
            if result := self._used(self.store.peek(key) or self.store.get(key)):
                reads.inherit(names)
                return result
        return None

    async def aget(self, key: str) -> Entry | None:
        entry = self._used(self.store.peek(key) or (await self.store.aget_many((key,)))[0])
        if entry is None or not _is_pointer(entry):
            return entry
        return await asyncio.to_thread(self.get, key)

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        found = self._fresh(keys)
        if rows := [
            row
            for row, entry in enumerate(found)
            if entry and entry.layer != self.layer and _is_pointer(entry)
        ]:
            for row, entry in zip(rows, self._follow([found[row] for row in rows]), strict=True):
                found[row] = entry
        return found

    def traced(self, entries: Sequence[Entry], found: Reads) -> list[Entry]:
        """The entries to store, so that the results are served only while what was read is unchanged.

        Each result moves to a key that covers what was read. Its own key gets the names of those reads.
        """
        if not found.names:
            return list(entries)
        moved, pointers = [], []
        for entry, old in zip(entries, self.store.get_many([entry.key for entry in entries]), strict=True):
            known = [names for names in _read_sets(old) if names != found.names][: _MAX_READ_SETS - 1]
            value = _READS_VERSION + json.dumps([found.names, *known]).encode()
            moved.append(replace(entry, key=self._traced_key(entry.key, found.digest), parent=entry.key))
            pointers.append(replace(entry, layer=Layer.READS, value=value, request=None, meta={}))
        return moved + pointers

    def own_tags(self) -> tuple[str, ...]:
        return tuple(tag for tag in self.tags if tag.startswith(INTERNAL_TAG))

    def _traced_key(self, key: str, digest: str) -> str:
        return blake3(f"{key} {digest}".encode()).hexdigest(KEY_BYTES)

    def _follow(self, pointers: Sequence[Any]) -> list[Entry | None]:
        """For each list of reads, the result that was stored for their present state."""
        digest_of = functools.cache(reads.digest_of)
        choices = [(row, names) for row, pointer in enumerate(pointers) for names in _read_sets(pointer)]
        keys = [self._traced_key(pointers[row].key, digest_of(names)) for row, names in choices]
        results: list[Entry | None] = [None] * len(pointers)
        for (row, names), entry in zip(choices, self._fresh(keys), strict=True):
            if entry and results[row] is None:
                results[row] = entry
                reads.inherit(names)
        return results

    def _fresh(self, keys: Sequence[str]) -> list[Entry | None]:
        now = self.clock()
        found = [
            entry if entry and self._is_fresh(entry, now) else None for entry in self.store.get_many(keys)
        ]
        if self.tags and (untagged := [entry.key for entry in found if entry and self._lacks_tags(entry)]):
            self.store.add_tags(untagged, self.tags)
        return found

    def read(self, key: str, kind: type[_Record]) -> _Record | None:
        """Decode an entry's MessagePack value. None if the entry is absent or has another shape."""
        entry = self.get(key)
        try:
            return None if entry is None else msgspec.msgpack.decode(entry.value, type=kind)
        except msgspec.DecodeError:
            return None

    def entry(self, key: str, value: bytes, began_at: float, seconds: float, **fields: Any) -> Entry:
        until = self.clock() + self.ttl_seconds
        return Entry(
            key=key,
            layer=fields.pop("layer", self.layer),
            value=value,
            created_at=began_at,
            fresh_until=until,
            keep_until=until,
            namespace=self.namespace,
            model=self.model,
            tags=self.tags,
            seconds=seconds,
            **fields,
        )

    def put(self, entries: Sequence[Entry], seconds: float) -> None:
        if entries and self.ttl_seconds:
            self.store.put_many(entries)
            if seconds > WORTH_A_WRITE_SECONDS:
                write_through(self.store)

    async def aput(self, entries: Sequence[Entry], seconds: float) -> None:
        if entries and self.ttl_seconds:
            await self.store.aput_many(entries)
            if seconds > WORTH_A_WRITE_SECONDS:
                await asyncio.to_thread(write_through, self.store)

    def _used(self, entry: Entry | None) -> Entry | None:
        if entry is None or not self._is_fresh(entry, self.clock()):
            return None
        if entry.tags != self.tags and self._lacks_tags(entry):
            self.store.add_tags((entry.key,), self.tags)
        return entry

    def _is_fresh(self, entry: Entry, now: float) -> bool:
        if self._obeys_refresh and entry.created_at <= refreshing_since.get():
            return False
        # The entry may come from a run with a longer TTL than this one's.
        return entry.pinned or (
            now < entry.fresh_until and now < entry.created_at + entry.seconds + self.ttl_seconds
        )

    def _lacks_tags(self, entry: Entry) -> bool:
        return any(tag not in entry.tags for tag in self.tags)


def _is_pointer(entry: Entry) -> bool:
    return entry.layer == Layer.READS and entry.value[:1] == _READS_VERSION


def _read_sets(entry: Entry | None) -> list[tuple[str, ...]]:
    """The lists of reads in an entry, latest first. A function may read other files in another state."""
    return _decoded_read_sets(entry.value) if entry and _is_pointer(entry) else []


@functools.lru_cache(maxsize=256)
def _decoded_read_sets(value: bytes) -> list[tuple[str, ...]]:
    try:
        return [tuple(map(str, names)) for names in json.loads(value[1:])]
    except (ValueError, TypeError):
        return []
