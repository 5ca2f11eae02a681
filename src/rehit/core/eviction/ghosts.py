"""A small count for each of many keys that are no longer held, in four bytes a key."""

from array import array
from collections.abc import Hashable

MAX_COUNT = 255
HISTORY = 8  # how many caches' worth of keys are remembered

_MIN_SLOTS, _MAX_SLOTS = 1 << 10, 1 << 22


def scatter(key: Hashable) -> int:
    """64 bits that are evenly spread, even for keys that are small integers."""
    return hash((key,)) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF


class Ghosts:
    """A hash table of counts for evicted keys. A newer key overwrites an older one in the same slot."""

    def __init__(self) -> None:
        self._slots = array("I", bytes(4 * _MIN_SLOTS))

    def fit(self, num_held: float) -> None:
        """Grow to suit a cache of this many keys. A doubled table still finds all that it had."""
        while len(self._slots) < min(HISTORY * num_held, _MAX_SLOTS):
            self._slots *= 2

    def get(self, key: Hashable) -> int:
        """0 for a key that is not remembered."""
        bits = scatter(key)
        slot = self._slots[(bits >> 18) % len(self._slots)]
        return slot & MAX_COUNT if slot >> 8 == bits >> 40 else 0

    def set(self, key: Hashable, count: int) -> None:
        bits = scatter(key)
        self._slots[(bits >> 18) % len(self._slots)] = bits >> 40 << 8 | min(count, MAX_COUNT)
