"""Retrieval results for fine-tuning: searched once per query, and never older than a stated limit."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any

from rehit.core.disabling import is_disabled
from rehit.core.entry import FOREVER, Entry, Layer
from rehit.core.errors import ConfigError, InputError
from rehit.core.units import parse_ttl
from rehit.library.checks import checked_count
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.training.code import Code
from rehit.training.storage import Counted, Storage


class RetrievalCache(Counted):
    """Caches `search(queries, ...)`, which returns one result per query. Only new queries are searched.

    The key covers the search's code and all that it captures. `retriever` and `index` name what cannot be
    hashed, such as a server's index; assign to them when it changes. For a retriever that is being trained,
    `max_stale_steps` lets a run reuse its own results for that many steps. `ttl` bounds their age in time.
    """

    def __init__(
        self,
        search: Callable[..., Any],
        store: Any = None,
        *,
        retriever: str | int,
        index: str | int,
        max_stale_steps: int | None = None,
        ttl: str | float | None = None,
        max_size: str | int | None = None,
        tags: Iterable[str] = (),
    ) -> None:
        if not callable(search):
            raise ConfigError(f"RetrievalCache takes a function of a list of queries, not {search!r}")
        if max_stale_steps is not None:
            max_stale_steps = checked_count("max_stale_steps", max_stale_steps, 0)
        self.retriever, self.index = retriever, index
        self.staleness: list[int] = []  # of each result of the last call, in steps
        self._search, self._code = search, Code(search, has_version=True)
        self._window = None if max_stale_steps is None else _Window(max_stale_steps + 1)
        seconds = FOREVER if ttl is None else parse_ttl(ttl)
        self._storage = Storage(store, max_size, Layer.RETRIEVAL, str(retriever), seconds, tags)

    @cached_property
    def _codec(self) -> ResultCodec:
        return ResultCodec(ResultTypes.returned_by(self._search))

    def __call__(self, queries: Any, *args: Any, step: int | None = None, **kwargs: Any) -> list[Any]:
        """`queries` is a list, or an array of one row per query. Other arguments count in the key."""
        queries = _by_position(queries)
        if isinstance(queries, str | bytes | Mapping | Set) or not hasattr(queries, "__len__"):
            raise InputError(f"A RetrievalCache takes a list of queries, not one {type(queries).__name__}")
        if step is None and self._window is not None:
            raise ConfigError("With max_stale_steps, pass the training step in each call: step=")
        if is_disabled():
            self.staleness = [0] * len(queries)
            return self._results(queries, list(range(len(queries))), args, kwargs)
        now, names = int(step or 0), self._names(queries, args, kwargs)
        earlier = {} if self._window is None else self._window.searched_before(now)
        state = cache(partial(self._state, now))  # it reads the retriever's weights, so only if needed
        places = [earlier.get(name) or (self._storage.key("training", state(), name), now) for name in names]
        found = self._storage.look_up([key for key, _ in places], self._read)
        if rows := {names[row]: row for row, (key, _) in enumerate(places) if key not in found}:
            keys = {name: self._storage.key("training", state(), name) for name in rows}
            found |= self._search_and_keep(list(keys.values()), queries, list(rows.values()), args, kwargs)
            places = [
                (keys[name], now) if name in keys else at for name, at in zip(names, places, strict=True)
            ]
        earlier.update(zip(names, places, strict=True))
        self.staleness = [now - made_at for _, made_at in places]
        return [found[key][0] for key, _ in places]

    def _search_and_keep(
        self, keys: list[str], queries: Any, rows: list[int], args: Any, kwargs: dict[str, Any]
    ) -> dict[str, tuple[Any]]:
        began_at, started, run = self._storage.now(), time.perf_counter(), self._code.identity.start()
        with run:
            results = dict(zip(keys, self._results(queries, rows, args, kwargs), strict=True))
        subject = f"A result of the retriever {self.retriever}"
        values = {key: self._codec.encode(result, subject) for key, result in results.items()}
        self._storage.keep(values, began_at, time.perf_counter() - started, run.finish())
        return {key: (result,) for key, result in results.items()}

    def _results(self, queries: Any, rows: list[int], args: Any, kwargs: dict[str, Any]) -> list[Any]:
        new = queries[rows] if hasattr(queries, "shape") else [queries[row] for row in rows]
        results = _by_position(self._search(new, *args, **kwargs))
        if isinstance(results, tuple | dict) or not hasattr(results, "__len__") or len(results) != len(rows):
            raise InputError(
                f"The search must return a list or an array with one result for each of its {len(rows)} "
                "queries. For a pair such as (scores, ids), return list(zip(scores, ids))"
            )
        return list(results)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_codec"}

    def _state(self, step: int) -> str:
        digest = self._code.identity.digest()
        return digest if self._window is None else self._window.state(digest, step)

    def _names(self, queries: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> list[str]:
        try:
            common = value_digest((self.retriever, self.index, args, sorted(kwargs.items())))
            return [common + value_digest(query) for query in queries]
        except UnstableValueError as error:
            raise InputError(
                f"A query or an argument of the search has no stable key: it holds {error}"
            ) from None

    def _read(self, entry: Entry) -> tuple[Any] | None:
        """The result in a tuple, since a result may be None."""
        result = self._codec.decode(entry.value)
        return None if result is MISSING else (result,)


@dataclass
class _Window:
    """Remembers what this run has searched in the current window of steps.

    The store keys a result by the retriever that made it, so another run finds it only with the same weights.
    """

    size: int
    _step: int = 0
    _places: dict[str, tuple[str, int]] = field(default_factory=dict)  # each query's key, and its step
    _first: tuple[str, int] | None = None  # the search's digest at this run's first step
    _run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def searched_before(self, step: int) -> dict[str, tuple[str, int]]:
        if step < self._step or step // self.size != self._step // self.size:
            self._places = {}
        self._step = step
        return self._places

    def state(self, digest: str, step: int) -> str:
        self._first = self._first or (digest, step)
        # Training that does not show in the digest, as on a server, may differ in another run.
        is_unseen = digest == self._first[0] and step != self._first[1]
        return f"{digest} {step} {self._run if is_unseen else ''}"


def _by_position(rows: Any) -> Any:
    """pandas indexes by label, and iterates over a table's column names."""
    if not hasattr(rows, "iloc"):
        return rows
    return rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
