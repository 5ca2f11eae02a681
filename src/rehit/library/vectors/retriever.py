"""`cache.retriever`: a search's documents, reused for the same or a nearby query vector.

An entry holds a version byte, its group, the query's length, the query as float32, and the documents.
A group is the search, the corpus version and the call's other arguments, which are never matched loosely.
"""

import asyncio
import math
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from rehit.core.disabling import is_disabled
from rehit.core.entry import Entry, Selector
from rehit.core.errors import ConfigError, InputError
from rehit.library import reads
from rehit.library.checks import checked_count
from rehit.library.fingerprint import value_digest
from rehit.library.fingerprint.arguments import argument_digest
from rehit.library.fingerprint.graph import Rules
from rehit.library.fingerprint.identity import FunctionIdentity, Run
from rehit.library.fingerprint.origins import calling_package
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.section import Section
from rehit.library.vectors.proximity import Proximity, Vector
from rehit.stores.changes.follower import Follower
from rehit.stores.lifecycle import on_fork

_VERSION = b"\1"
_PLAIN = frozenset({str, int, float, bool, type(None)})
_SLOW_SEARCH_SECONDS = 0.05  # a quicker search is written in a batch, since a write takes about as long
_HEADER = struct.Struct("<c20sI")


class _Query(NamedTuple):
    key: str
    group: bytes
    vector: Vector
    began_at: float
    started: float
    identity: str


class _KnownQueries:
    """The queries that any process has stored, for any thread."""

    def __init__(self, section: Section, proximity: Proximity) -> None:
        queries = Selector(layer=section.layer, namespace=section.namespace, model=section.model)
        self._follower = Follower(section.store, weakref.proxy(self), queries)
        self.proximity = proximity
        self.lock = threading.Lock()
        on_fork(child=self._reset_in_child)

    def _reset_in_child(self) -> None:
        if self.lock.locked():  # by a thread that is gone, perhaps halfway through a change
            self.lock = threading.Lock()
            self.proximity.clear()

    def nearest(self, group: bytes, unit: Vector) -> str | None:
        with self.lock:
            self._follower.catch_up(known=self.proximity.bucket_of)
            return self.proximity.nearest(group, unit)

    def reset(self, entries: Iterable[Entry]) -> None:
        self.proximity.clear()
        self.take(list(entries))

    def drop(self, keys: list[str], is_purge: bool) -> None:
        for key in keys:
            self.proximity.remove(key)

    def take(self, entries: list[Entry]) -> None:
        for entry in sorted(entries, key=lambda entry: entry.created_at):
            try:
                version, group, length = _HEADER.unpack_from(entry.value)
                unit = _unit(np.frombuffer(entry.value, "<f4", length, _HEADER.size))
            except (struct.error, ValueError):
                continue
            if version == _VERSION and unit is not None:
                self.proximity.add(entry.parent or entry.key, group, unit)


class BaseRetriever:
    """Caches a search by its query vector.

    Set `version` when the corpus changes, or make it a function that returns the corpus's version.
    """

    def __init__(
        self,
        search: Callable[..., Any],
        section: Section,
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
        if rerank is not None and not callable(rerank):
            raise ConfigError(f"rerank must be a function of a vector and its documents, not {rerank!r}")
        self.version = version
        self._search = search
        self._key = section.keys_under("query")
        self._section = section
        self._min_similarity = min_similarity
        self._rerank = rerank
        self._codec = ResultCodec(ResultTypes.returned_by(search))
        proximity = Proximity(checked_count("capacity", capacity), min_similarity, lsh=index == "lsh")
        self._known = _KnownQueries(section, proximity) if min_similarity < 1 else None
        # The corpus's version stands for the index, which has no hash. The search's code still counts.
        self._identity = FunctionIdentity(
            search, rules=Rules(unhashable=version is None), home=calling_package()
        )
        self._last_group: tuple[object, bytes] = (MISSING, b"")

    def __cache_key__(self) -> object:
        settings = self._section.namespace, self._section.model, self._min_similarity
        return settings, self._identity.subject, self._version(), self._rerank

    def _version(self) -> object:
        return self.version() if callable(self.version) else self.version

    def _query(self, vector: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Query:
        started, began_at = time.perf_counter(), self._section.clock()
        identity = self._identity.digest()
        vector, group = _as_vector(vector), self._group(identity, args, kwargs)
        if vector.ndim == 2:  # a batch of one, as FAISS wants; its search answers with a batch too
            vector, group = vector[0], bytes.fromhex(value_digest(("batch", group)))
        return _Query(self._key(group + vector.tobytes()), group, vector, began_at, started, identity)

    def _group(self, identity: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        version = self._version()
        given = identity, version, *args, *kwargs, *kwargs.values()
        # The printed form tells 1 from 1.0 and True.
        printed = f"{len(args)}{given}" if _PLAIN.issuperset(map(type, given)) else None
        last_printed, group = self._last_group
        if printed == last_printed:
            return group
        parts = [
            (name, argument_digest(value, f"argument {name!r} of the retriever {self._section.model}"))
            for name, value in (("version", version), *enumerate(args, start=2), *sorted(kwargs.items()))
        ]
        group = bytes.fromhex(value_digest((self._section.model, identity, parts)))
        if printed:
            self._last_group = printed, group
        return group

    def _look_up(self, query: _Query) -> Any:
        if (documents := self._served(query, self._section.get(query.key), "exact")) is not MISSING:
            return documents
        if self._known is None or (unit := _unit(query.vector)) is None:
            return MISSING
        while (key := self._known.nearest(query.group, unit)) is not None:
            if (documents := self._served(query, self._section.get(key), "approximate")) is not MISSING:
                return documents
            with self._known.lock:
                self._known.proximity.remove(key)
        return MISSING

    def _served(self, query: _Query, entry: Entry | None, match: str) -> Any:
        if entry is None or entry.value[:1] != _VERSION:
            return MISSING
        documents = self._codec.decode(entry.value[_HEADER.size + query.vector.nbytes :])
        if documents is not MISSING:
            if self._known is not None:
                with self._known.lock:
                    self._known.proximity.touch(entry.parent or entry.key)
            self._section.meter.hit(time.perf_counter() - query.started, match, 1, entry.seconds)
        return documents

    def _start(self, query: _Query, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        return Run([(self._identity, query.identity)], reads.texts_in((args, kwargs))[0])

    def _entries(self, query: _Query, run: Run, documents: Any) -> tuple[list[Entry], float]:
        seconds = time.perf_counter() - query.started
        self._section.meter.miss(seconds)
        encoded = self._codec.encode(documents, f"The result of the retriever {self._section.model}")
        if encoded is None or (found := run.finish()) is None:
            return [], 0
        if self._known is not None and (unit := _unit(query.vector)) is not None:
            with self._known.lock:
                self._known.proximity.add(query.key, query.group, unit)
        value = _HEADER.pack(_VERSION, query.group, len(query.vector)) + query.vector.tobytes() + encoded
        entry = self._section.entry(query.key, value, query.began_at, seconds)
        return self._section.traced([entry], found), seconds if seconds > _SLOW_SEARCH_SECONDS else 0


class Retriever(BaseRetriever):
    def __call__(self, vector: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_disabled():
            documents = self._search(vector, *args, **kwargs)
        elif (documents := self._look_up(query := self._query(vector, args, kwargs))) is MISSING:
            run = self._start(query, args, kwargs)
            with run:
                documents = self._search(vector, *args, **kwargs)
            self._section.put(*self._entries(query, run, documents))
        return documents if self._rerank is None else self._rerank(vector, documents)


class AsyncRetriever(BaseRetriever):
    async def __call__(self, vector: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_disabled():
            documents = await self._search(vector, *args, **kwargs)
        elif (
            documents := await asyncio.to_thread(self._look_up, query := self._query(vector, args, kwargs))
        ) is MISSING:
            run = self._start(query, args, kwargs)
            with run:
                documents = await self._search(vector, *args, **kwargs)
            await self._section.aput(*self._entries(query, run, documents))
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
