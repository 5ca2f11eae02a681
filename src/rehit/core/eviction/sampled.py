"""A policy for a store that several processes share, and that is too large for each to mirror."""

from collections.abc import Sequence

from rehit.core.eviction.base import Row
from rehit.core.eviction.registry import make_policy

ROWS_PER_VICTIM = 10


class SampledPolicy:
    """Each row keeps its own hits and time of last use; this picks the victims from a sample of rows."""

    def __init__(self, name: str, capacity: int) -> None:
        self._policy = make_policy(name, capacity)

    def added(self, key: str, size: int, cost: float, now: float) -> int:
        """A row is being written. Returns the hits to start it with: it may have been here before."""
        return 0

    def used(self, key: str, size: int, cost: float, now: float) -> None:
        """A row has been hit."""

    def victims(self, rows: Sequence[Row[str]], num_bytes: int, now: float) -> list[str]:
        """The keys to delete: enough to free `num_bytes`, but at most a tenth of the rows, and at least one.

        A row is (key, size, cost, hits, time of last use).
        """
        idle = [
            (key, size, cost, hits, max(now - used_at, 0) + 1e-3) for key, size, cost, hits, used_at in rows
        ]
        keys = []
        for key, size, *_ in self._policy.order(idle)[: max(1, len(rows) // ROWS_PER_VICTIM)] if rows else ():
            keys.append(key)
            num_bytes -= size
            if num_bytes <= 0:
                break
        return keys
