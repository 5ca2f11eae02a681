"""Retrieval results for fine-tuning: searched once per query, and never older than a stated limit."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

from rehit.core.entry import FOREVER, Entry, Layer
from rehit.core.errors import ConfigError, InputError
from rehit.core.units import parse_ttl
from rehit.library.checks import checked_count
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.training.storage import Counted, Storage


class RetrievalCache(Counted):
    """Caches `search(queries, ...)`, which returns one result per query. Only new queries are searched.

    `retriever` and `index` name the versions; assign to them when they change. For a retriever that is being
    trained, `max_stale_steps` bounds how many steps old a result may be; `ttl` bounds its age in time.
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
        self._search, self._max_stale_steps = search, max_stale_steps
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
        if step is None and self._max_stale_steps is not None:
            raise ConfigError("With max_stale_steps, pass the training step in each call: step=")
        now = int(step or 0)
        keys = self._keys(queries, args, kwargs, now)
        found = self._storage.look_up(keys, lambda entry: self._read(entry, now))
        if missing := {key: row for row, key in enumerate(keys) if key not in found}:
            began_at, started, rows = self._storage.now(), time.perf_counter(), list(missing.values())
            new = queries[rows] if hasattr(queries, "shape") else [queries[row] for row in rows]
            results = _by_position(self._search(new, *args, **kwargs))
            if (
                isinstance(results, tuple | dict)
                or not hasattr(results, "__len__")
                or len(results) != len(rows)
            ):
                raise InputError(
                    f"The search must return a list or an array with one result for each of its {len(rows)} "
                    "queries. For a pair such as (scores, ids), return list(zip(scores, ids))"
                )
            found |= {key: (result, now) for key, result in zip(missing, results, strict=True)}
            subject = f"A result of the retriever {self.retriever}"
            values = {key: self._codec.encode(found[key][0], subject) for key in missing}
            self._storage.keep(values, began_at, time.perf_counter() - started, step=now)
        self.staleness = [max(0, now - found[key][1]) for key in keys]
        return [found[key][0] for key in keys]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_codec"}

    def _keys(self, queries: Sequence[Any], args: Any, kwargs: dict[str, Any], step: int) -> list[str]:
        # Each window of steps has entries of its own, so that a rerun finds what the first run used.
        limit = self._max_stale_steps
        window = None if limit is None else (limit, step // (limit + 1))
        try:
            common = value_digest((self.retriever, self.index, window, args, sorted(kwargs.items())))
            return [self._storage.key("training", common, value_digest(query)) for query in queries]
        except UnstableValueError as error:
            raise InputError(
                f"A query or an argument of the search has no stable key: it holds {error}"
            ) from None

    def _read(self, entry: Entry, step: int) -> tuple[Any, int] | None:
        result, made_at = self._codec.decode(entry.value), entry.meta.get("step")
        if result is MISSING or not isinstance(made_at, int):
            return None
        is_from_later_weights = self._max_stale_steps is not None and made_at > step
        return None if is_from_later_weights else (result, made_at)


def _by_position(rows: Any) -> Any:
    """pandas indexes by label, and iterates over a table's column names."""
    if not hasattr(rows, "iloc"):
        return rows
    return rows.to_dict("records") if rows.ndim == 2 else rows.tolist()
