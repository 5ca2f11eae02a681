"""`cache.retriever`: a search's documents, reused for the same or a nearby query vector.

An entry holds a version byte, its group, the query's length, the query as float32, and the documents.
A group is the corpus version and the call's other arguments, so neither is ever matched loosely.
"""

import asyncio
import math
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rehit.cache.library.identity import describe_argument
from rehit.cache.library.mirror import Mirror
from rehit.cache.library.notices import warn
from rehit.cache.library.proximity import Proximity, Vector
from rehit.cache.library.result_types import ResultTypes
from rehit.cache.library.results import MISSING, ResultCodec, UnstorableError
from rehit.cache.library.shelf import Shelf
from rehit.cache.library.watching import watch_forks
from rehit.core.entry import Entry
from rehit.core.errors import ConfigError, InputError
from rehit.core.fingerprint import UnstableValueError, value_digest

_VERSION = 1
_HEADER = struct.Struct("<B20sI")


class _Query(NamedTuple):
    key: str
    group: bytes
    vector: Vector
    began_at: float
    started: float


class BaseRetriever:
    """Set `version` when the corpus changes, or make it a function that returns the corpus's version."""

    def __init__(
        self,
        search: Callable[..., Any],
        shelf: Shelf,
        *,
        version: object,
        min_similarity: float,
        index: str,
        capacity: int,
        rerank: Callable[[Any, Any], Any] | None,
    ) -> None:
        if index not in ("flat", "lsh"):
            raise ConfigError(f"index must be 'flat' or 'lsh', not {index!r}")
        if not isinstance(min_similarity, int | float | np.floating) or not 0 < min_similarity <= 1:
            raise ConfigError(f"min_similarity is a cosine above 0 and up to 1, not {min_similarity!r}")
        if type(capacity) is not int or capacity < 1:
            raise ConfigError(f"capacity must be a whole number from 1, not {capacity!r}")
        self.version = version
        self._search = search
        self._key = shelf.keys_under("query")
        self._shelf = shelf
        self._mirror = Mirror(shelf, shelf.layer)
        self._min_similarity = min_similarity
        self._rerank = rerank
        self._codec = ResultCodec(ResultTypes.returned_by(search))
        self._proximity = Proximity(capacity, min_similarity, lsh=index == "lsh")
        self._lock = threading.Lock()
        self._last_group: tuple[object, bytes] = (MISSING, b"")
        watch_forks(self)

    def __cache_key__(self) -> object:
        return self._shelf.namespace, self._shelf.model, self._min_similarity, self._version(), self._rerank

    def _version(self) -> object:
        return self.version() if callable(self.version) else self.version

    def after_fork(self) -> None:
        if self._lock.locked():  # by a thread that is gone, perhaps halfway through a change
            self._lock = threading.Lock()
            self._proximity.clear()

    def _query(self, vector: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Query:
        started, began_at = time.perf_counter(), self._shelf.clock()
        vector, group = _as_vector(vector), self._group(args, kwargs)
        if vector.ndim == 2:  # a batch of one, as FAISS wants; its search answers with a batch too
            vector, group = vector[0], bytes.fromhex(value_digest(("batch", group)))
        return _Query(self._key(group + vector.tobytes()), group, vector, began_at, started)

    def _group(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        version = self._version()
        is_plain = not args and not kwargs and (version is None or type(version) in (str, int))
        last_version, group = self._last_group
        if is_plain and version == last_version:
            return group
        parts = []
        for name, value in (("version", version), *enumerate(args, start=2), *sorted(kwargs.items())):
            try:
                parts.append((name, value_digest(value, describe_argument)))
            except UnstableValueError as error:
                raise UnstableValueError(
                    f"argument {name!r} of the retriever {self._shelf.model} has no stable key: it holds "
                    f"{error}. Pass plain data, or give the class a __cache_key__() method."
                ) from None
        group = bytes.fromhex(value_digest((self._shelf.model, parts)))
        if is_plain:
            self._last_group = version, group
        return group

    def _look_up(self, query: _Query) -> Any:
        if (documents := self._served(query, self._shelf.get(query.key), "exact")) is not MISSING:
            return documents
        if self._min_similarity == 1 or (unit := _unit(query.vector)) is None:
            return MISSING
        while True:
            with self._lock:
                self._catch_up()
                key = self._proximity.nearest(query.group, unit)
            if key is None:
                return MISSING
            if (documents := self._served(query, self._shelf.get(key), "approximate")) is not MISSING:
                return documents
            with self._lock:
                self._proximity.remove(key)

    def _served(self, query: _Query, entry: Entry | None, match: str) -> Any:
        if entry is None or entry.value[:1] != b"\1":
            return MISSING
        documents = self._codec.decode(entry.value[_HEADER.size + query.vector.nbytes :])
        if documents is not MISSING:
            with self._lock:
                self._proximity.touch(entry.key)
            self._shelf.meter.hit(time.perf_counter() - query.started, match)
            self._shelf.meter.saved(entry.seconds)
        return documents

    def _catch_up(self) -> None:
        if (news := self._mirror.news(self._proximity.homes)) is None:
            return
        if news.is_reset:
            self._proximity.clear()
        for key in news.removed:
            self._proximity.remove(key)
        for entry in sorted(news.entries, key=lambda entry: entry.created_at):
            try:
                version, group, length = _HEADER.unpack_from(entry.value)
                unit = _unit(np.frombuffer(entry.value, "<f4", length, _HEADER.size))
            except (struct.error, ValueError):
                continue
            if version == _VERSION and unit is not None:
                self._proximity.add(entry.key, group, unit)

    def _entries(self, query: _Query, documents: Any) -> tuple[list[Entry], float]:
        seconds = time.perf_counter() - query.started
        self._shelf.meter.miss(seconds)
        try:
            encoded = self._codec.encode(documents)
        except UnstorableError as error:
            warn(f"The result of the retriever {self._shelf.model} was not cached: {error}.")
            return [], 0
        if self._min_similarity < 1 and (unit := _unit(query.vector)) is not None:
            with self._lock:
                self._proximity.add(query.key, query.group, unit)
        value = _HEADER.pack(_VERSION, query.group, len(query.vector)) + query.vector.tobytes() + encoded
        return [self._shelf.entry(query.key, value, query.began_at, seconds)], seconds


class Retriever(BaseRetriever):
    def __call__(self, vector: Any, /, *args: Any, **kwargs: Any) -> Any:
        query = self._query(vector, args, kwargs)
        if (documents := self._look_up(query)) is MISSING:
            documents = self._search(vector, *args, **kwargs)
            self._shelf.put(*self._entries(query, documents))
        return documents if self._rerank is None else self._rerank(vector, documents)


class AsyncRetriever(BaseRetriever):
    async def __call__(self, vector: Any, /, *args: Any, **kwargs: Any) -> Any:
        query = self._query(vector, args, kwargs)
        if (documents := await asyncio.to_thread(self._look_up, query)) is MISSING:
            documents = await self._search(vector, *args, **kwargs)
            await self._shelf.aput(*self._entries(query, documents))
        return documents if self._rerank is None else self._rerank(vector, documents)


def _as_vector(given: Any) -> Vector:
    """A copy, since the search or its caller may write to the original."""
    try:
        vector = np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, "<f4")
    except (TypeError, ValueError):
        raise InputError(f"a retriever takes a query's vector, not a {type(given).__name__}") from None
    if not vector.ndim or not vector.size or vector.shape[:-1] not in ((), (1,)):
        raise InputError(f"a retriever takes one query's vector, not an array of shape {vector.shape}")
    return vector.copy()


def _unit(vector: Vector) -> Vector | None:
    length = math.sqrt(vector @ vector)
    return vector / np.float32(length) if 0 < length < math.inf else None
