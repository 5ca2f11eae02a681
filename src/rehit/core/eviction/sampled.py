"""A policy for a store that several processes share, and that is too large for each to mirror."""

from collections.abc import Sequence

from rehit.core.eviction.base import Policy, Row
from rehit.core.eviction.ghosts import Ghosts
from rehit.core.eviction.registry import make_policy

ROWS_PER_VICTIM = 10


class SampledPolicy:
    """Chooses rows to evict from a sample. Each row keeps its own hits and time of last use."""

    def __init__(self, name: str, capacity: int) -> None:
        self._policy: Policy[str] = make_policy(name, capacity)
        self._ghosts = Ghosts()

    def resize(self, capacity: int) -> None:
        self._policy.capacity = capacity

    def added(self, key: str, size: int, cost: float, now: float) -> int:
        """A row is being written. Returns its initial hits, remembered if it was evicted before."""
        self._policy.observe(key, size, cost, now * 1000)
        return self._ghosts.get(key)

    def used(self, key: str, size: int, cost: float, now: float) -> None:
        self._policy.observe(key, size, cost, now * 1000)

    def victims(self, rows: Sequence[Row[str]], num_bytes: int, now: float) -> list[str]:
        """The keys to delete: enough to free `num_bytes`, but at most a tenth of the rows, and at least one.

        A row is (key, size, cost, hits, time of last use in seconds).
        """
        if not rows:
            return []
        self._ghosts.fit(self._policy.capacity * len(rows) / max(sum(row[1] for row in rows), 1))
        idle = [(key, size, cost, hits, max(now - at, 0) * 1000 + 1) for key, size, cost, hits, at in rows]
        keys = []
        for key, size, _, hits, _ in self._policy.order(idle)[: max(1, len(rows) // ROWS_PER_VICTIM)]:
            keys.append(key)
            self._ghosts.set(key, hits + 1)
            num_bytes -= size
            if num_bytes <= 0:
                break
        return keys
