"""What a store or a pool asks of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

# What a store on disk knows of an entry: its key, size, cost, hits so far, and how long it has been idle.
Row = tuple[Key, int, float, int, float]

# ScoredPolicy.score
Score = Callable[[float, int, float, int], float]

_MONEY_PER_SECOND = 0.001  # about what a second of generation costs, rented or bought by the token


def worth(cost: float, seconds: float) -> float:
    """The cost to tell a policy: money where the price is known, else the time taken, as money."""
    return cost or seconds * _MONEY_PER_SECOND


class Policy(ABC, Generic[Key]):
    """Orders the keys that may be evicted. The owner holds the data, locks, and decides when to evict.

    `capacity` is in the unit of the sizes, bytes or pages, and the owner may change it.
    """

    reads_kinds: ClassVar[bool] = False  # whether `add` uses `kind`, so callers should compute it

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    @abstractmethod
    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        """The key has been stored. If it is held already, this is a use that also sets its size and cost.

        A cost of 0 is unknown. `kind` groups keys that are reused in similar ways, and 0 is no group.
        """

    @abstractmethod
    def touch(self, key: Key) -> None:
        """The key has been used. An unknown key is ignored."""

    @abstractmethod
    def remove(self, key: Key) -> None:
        """The key has gone for another reason than eviction. An unknown key is ignored."""

    @abstractmethod
    def evict(self) -> Key:
        """Forget and return the key that should go next. There must be one."""

    @abstractmethod
    def __len__(self) -> int: ...

    def observe(self, key: Key, size: int, cost: float, now: float) -> None:
        """Record a write or a hit. A store that evicts by sampling calls this, not `add` and `touch`."""

    def order(self, rows: Sequence[Row[Key]]) -> list[Row[Key]]:
        """Sort a sample of rows into eviction order. Times are in milliseconds.

        By default, an empty policy of this class is shown the rows' history and then emptied.
        """
        policy = type(self)(sum(row[1] for row in rows))
        for key, size, cost, hits, _ in sorted(rows, key=lambda row: -row[4]):
            policy.add(key, size, cost)
            for _ in range(min(hits, 16)):
                policy.touch(key)
        by_key = {row[0]: row for row in rows}
        return [by_key[policy.evict()] for _ in by_key]


class ScoredPolicy(Policy[Key]):
    """A policy that can also score a key. Scores order sampled rows, and let `auto` switch policies."""

    @abstractmethod
    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        """The lowest is evicted first. A score never rises with `idle` (> 0). `density` is cost ÷ size."""

    def order(self, rows: Sequence[Row[Key]]) -> list[Row[Key]]:
        costs = [row[2] for row in rows if row[2] > 0]
        typical, score = sum(costs) / len(costs) if costs else 1.0, self.score
        return sorted(rows, key=lambda row: score(row[4], row[3], (row[2] or typical) / (row[1] or 1), 0))


class CostScale:
    """Replaces an unknown cost with the mean of the known ones, so that it ranks as average."""

    def __init__(self) -> None:
        self.typical = 1.0
        self._count = 0

    def fill(self, cost: float) -> float:
        if cost > 0:
            self._count = min(self._count + 1, 1000)
            self.typical += (cost - self.typical) / self._count
            return cost
        return self.typical
