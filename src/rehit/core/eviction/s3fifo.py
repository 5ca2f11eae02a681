"""S3-FIFO (Yang et al., SOSP 2023): new keys wait in a small queue, and most leave it without a hit.

The small queue has a tenth of the room. A key that is hit there moves on to the main queue, as does one
that returns soon after its eviction. The main queue gives a key one more round for each hit, up to three.
One hit earns the move, where the paper asks for two: an answer is seldom asked for often.
"""

from collections import OrderedDict

from rehit.core.eviction.base import Key, ScoredPolicy

_SMALL_SHARE = 0.1
_MAX_HITS = 3


class S3Fifo(ScoredPolicy[Key]):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._small: OrderedDict[Key, int] = OrderedDict()  # the values are sizes
        self._main: OrderedDict[Key, int] = OrderedDict()
        self._ghosts: OrderedDict[Key, None] = OrderedDict()
        self._hits: dict[Key, int] = {}
        self._small_size = 0

    def add(self, key: Key, size: int = 1, cost: float = 0.0, kind: int = 0) -> None:
        if key in self._ghosts or key in self._main:
            self._ghosts.pop(key, None)
            self._main[key] = size
        else:
            self._small_size += size - self._small.get(key, 0)
            self._small[key] = size
        self._hits[key] = min(self._hits.get(key, -1) + 1, _MAX_HITS)

    def touch(self, key: Key) -> None:
        hits = self._hits.get(key, _MAX_HITS)
        if hits < _MAX_HITS:
            self._hits[key] = hits + 1

    def remove(self, key: Key) -> None:
        self._hits.pop(key, None)
        self._main.pop(key, None)
        self._small_size -= self._small.pop(key, 0)

    def evict(self) -> Key:
        hits = self._hits
        while True:
            if self._small and (self._small_size > _SMALL_SHARE * self.capacity or not self._main):
                key, size = self._small.popitem(last=False)
                self._small_size -= size
                if not hits[key]:
                    self._remember(key)
                    break
                hits[key] = 0
            else:
                key, size = self._main.popitem(last=False)
                if not hits[key]:
                    break
                hits[key] -= 1
            self._main[key] = size
        del hits[key]
        return key

    def __len__(self) -> int:
        return len(self._hits)

    def score(self, idle: float, hits: int, density: float, kind: int) -> float:
        # A key lasts for the small queue's length, or for a round of the main one for each hit.
        return (min(hits, _MAX_HITS) or _SMALL_SHARE) / idle

    def _remember(self, key: Key) -> None:
        self._ghosts[key] = None
        while len(self._ghosts) > len(self._hits):
            self._ghosts.popitem(last=False)
