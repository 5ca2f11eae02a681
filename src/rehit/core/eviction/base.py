"""What a store or a pool asks of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Policy(ABC, Generic[Key]):
    """Orders the keys that may be evicted. The owner holds the data and decides when to evict."""

    @abstractmethod
    def add(self, key: Key, size: int = 1, cost: float = 0.0) -> None:
        """The key has been stored."""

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
