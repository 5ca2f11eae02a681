"""The decisions behind `cache.embedder`, written once for sync and async.

Each job is a generator. It yields the items that must be embedded and is sent their vectors.
"""

import time
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rehit.cache.library.identity import describe_argument
from rehit.cache.library.notices import warn
from rehit.cache.library.shelf import Shelf
from rehit.cache.library.vectors import Matrix, as_matrix, decode_rows, encode_rows, is_vector
from rehit.core.fingerprint import UnstableValueError, value_digest

if TYPE_CHECKING:
    from rehit.cache.library.approximate.lookalikes import LookAlikes, Probe

T = TypeVar("T")
Steps = Generator[list[Any], Any, T]


class VectorCache:
    """The vectors of one model under one set of options, which `identity` names."""

    def __init__(self, shelf: Shelf, identity: str, lookalikes: "LookAlikes | None") -> None:
        self.shelf = shelf
        self.identity = identity
        self._lookalikes = lookalikes

    def keys(self, items: Sequence[Any]) -> list[str]:
        key, identity = self.shelf.key, self.identity
        return [
            key(identity, "text", item)
            if isinstance(item, str)
            else key(identity, "data", _digest(item, index))
            for index, item in enumerate(items)
        ]

    def embed(self, items: Sequence[Any]) -> Steps[Matrix]:
        if not items:
            return np.empty((0, 0), np.float32)
        started = time.perf_counter()
        keys = self.keys(items)
        distinct = dict(zip(keys, items, strict=True))
        found = [entry for entry in self.shelf.get_many(list(distinct)) if entry and is_vector(entry.value)]
        values = {entry.key: entry.value for entry in found}
        probes: dict[str, Probe | None] = {}
        if self._lookalikes is not None:
            for key in [key for key in distinct if key not in values]:
                probes[key] = self._lookalikes.probe(self.identity, distinct[key])
                if (entry := self._lookalikes.find(probes[key])) and is_vector(entry.value):
                    values[key] = entry.value
        missing = {key: item for key, item in distinct.items() if key not in values}
        num_approximate = len(values) - len(found)
        self._count_hits(started, "exact", len(keys) - len(missing) - num_approximate)
        self._count_hits(started, "approximate", num_approximate)
        self.shelf.meter.saved(sum(entry.seconds for entry in found))
        if missing:
            values |= yield from self._compute(missing, probes)
        matrix = decode_rows([values[key] for key in keys])
        if matrix is None:
            warn(
                f"The stored vectors of {self.shelf.model} differ in length from its new ones, so the batch "
                "was embedded again. Give each model a name of its own."
            )
            values = yield from self._compute(distinct, probes)
            matrix = decode_rows([values[key] for key in keys])
        assert matrix is not None
        return matrix

    def _compute(self, items: dict[str, Any], probes: "dict[str, Probe | None]") -> Steps[dict[str, bytes]]:
        shelf = self.shelf
        began_at, started = shelf.clock(), time.perf_counter()
        matrix = as_matrix((yield list(items.values())), len(items))
        seconds = time.perf_counter() - started
        shelf.meter.miss(seconds, count=len(items))
        values = dict(zip(items, encode_rows(matrix), strict=True))
        is_finite: Any = np.isfinite(matrix).all(axis=1).tolist()
        if not all(is_finite):
            warn(f"{shelf.model} returned vectors that hold NaN or infinity. They were not cached.")
        entries = [
            shelf.entry(key, value, began_at, seconds / len(items))
            for (key, value), is_sound in zip(values.items(), is_finite, strict=True)
            if is_sound
        ]
        if (lookalikes := self._lookalikes) is not None:
            entries += [lookalikes.add(probe, entry) for entry in entries if (probe := probes.get(entry.key))]
        shelf.put(entries, seconds)
        return values

    def _count_hits(self, started: float, match: str, count: int) -> None:
        if count:
            self.shelf.meter.hit(time.perf_counter() - started, match, count)


def _digest(item: Any, index: int) -> str:
    try:
        return value_digest(item, _describe_item)
    except UnstableValueError as error:
        raise UnstableValueError(
            f"item {index} has no stable key: it holds {error}. Pass text, bytes, paths, pictures or arrays, "
            "or give the class a __cache_key__() method."
        ) from None


def _describe_item(value: Any) -> Any:
    """A file's vector follows its content, whatever it is called."""
    described = describe_argument(value)
    return ("content", value.suffix, described[2]) if described and described[0] == "path" else described
