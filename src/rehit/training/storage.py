"""Where a training cache keeps its entries: a `rehit.Cache`, or a store that it opens for itself."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from rehit.core.entry import Entry
from rehit.core.errors import ConfigError
from rehit.core.units import format_size, parse_size
from rehit.library.cache import Cache
from rehit.library.checks import checked_tags
from rehit.library.notices import warn
from rehit.library.reads import Reads
from rehit.library.section import Section
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

_Value = TypeVar("_Value")


class Counted:
    """A training cache's `hits` and `misses`, in examples."""

    _storage: "Storage"

    @property
    def hits(self) -> int:
        """The number of examples read."""
        return self._storage.hits

    @property
    def misses(self) -> int:
        """The number of examples computed."""
        return self._storage.misses


class Storage:
    """Reads and writes a training cache's entries, and counts hits and misses.

    A pickled copy, such as a DataLoader's worker gets, opens the store again.
    """

    def __init__(
        self, store: Any, max_size: str | int | None, layer: str, model: str, ttl: float, tags: Iterable[str]
    ) -> None:
        self.hits = self.misses = self._written_bytes = 0
        if store is not None and not isinstance(store, str | os.PathLike | Cache):
            raise ConfigError(
                f"store must be a folder, `memory`, a Redis URL or a rehit.Cache, not {store!r}"
            )
        if isinstance(store, Cache) and max_size is not None:
            raise ConfigError("A rehit.Cache has a max_size of its own, so give none here")
        self._store: Any = store
        self._options = (
            StoreOptions(uses_stored_limit=True)
            if max_size is None
            else StoreOptions(max_bytes=parse_size(max_size, "max_size"))
        )
        self._layer, self._model = layer, model
        self._ttl_seconds, self._tags = ttl, checked_tags(tags)
        self.now()  # opens the store, so that a wrong setting is reported here

    @cached_property
    def _section(self) -> Section:
        layer, model, seconds, tags = self._layer, self._model, self._ttl_seconds, self._tags
        if isinstance(self._store, Cache):
            return self._store._section(layer, model, seconds, tags)
        return Section(open_store(self._store, self._options), layer, "", model, seconds, tags)

    def key(self, *parts: bytes | str) -> str:
        return self._section.key(*parts)

    def now(self) -> float:
        return self._section.clock()

    def look_up(self, keys: Sequence[str], read: Callable[[Entry], _Value | None]) -> dict[str, _Value]:
        """The stored values by key, without those for which `read` returns None."""
        started, section = time.perf_counter(), self._section
        distinct = list(dict.fromkeys(keys))
        entries = {
            key: entry for key, entry in zip(distinct, section.get_many(distinct), strict=True) if entry
        }
        found = {key: value for key, entry in entries.items() if (value := read(entry)) is not None}
        if count := sum(key in found for key in keys):
            self.hits += count
            section.meter.hit(time.perf_counter() - started, count=count)
            section.meter.saved(sum(entries[key].seconds for key in found))
        return found

    def keep(
        self, values: Mapping[str, bytes | None], began_at: float, seconds: float, reads: Reads | None
    ) -> None:
        """Store what one call computed. None stands for a result that cannot be stored.

        `reads` is None if an input changed during the call, so that no key fits the results.
        """
        section, each = self._section, seconds / len(values)
        self.misses += len(values)
        section.meter.miss(seconds, count=len(values))
        if reads is None:
            return
        entries = [section.entry(key, value, began_at, each) for key, value in values.items() if value]
        # Written through, so that other ranks see them at their next step.
        section.put(section.traced(entries, reads), math.inf)
        before, limit = self._written_bytes, section.store.options.max_bytes
        self._written_bytes += sum(entry.size for entry in entries)
        if before <= limit < self._written_bytes:
            warn(
                f"The results of {self._model} have outgrown the store's {format_size(limit)}, so some "
                "will be computed again. Raise max_size."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_section"}

    def __deepcopy__(self, _: dict[int, Any]) -> "Storage":
        return self
