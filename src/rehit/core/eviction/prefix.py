"""Any policy, applied to pages that form prefix chains. A page is no use without those before it."""

from collections.abc import Callable, Sequence
from typing import Generic

from rehit.core.eviction.base import Key, Policy
from rehit.core.eviction.ghosts import Ghosts
from rehit.core.eviction.queues import LEVELS
from rehit.core.eviction.registry import make_policy

_LAST, _FIRST_SHARED, _FIRST_OWN = 1, 2, 20


class PrefixPolicy(Generic[Key]):
    """Evicts only leaf pages. If the policy chooses an inner page, it goes right after its last child."""

    def __init__(self, name: str, capacity: int, is_busy: Callable[[Key], bool] | None = None) -> None:
        self._policy: Policy[Key] = make_policy(name, capacity)
        self._is_busy = is_busy or (lambda key: False)
        self._uses = Ghosts()
        self._parents: dict[Key, Key | None] = {}
        self._num_children: dict[Key, int] = {}
        self._given_up: set[Key] = set()
        self._due: dict[Key, None] = {}  # pages that the policy chose and that are now leaves

    def use(self, chain: Sequence[Key]) -> None:
        """Record that a request released these pages, listed from the root. Unknown pages are added."""
        parents, num_children = self._parents, self._num_children
        parent = None
        for key in chain:
            if key not in parents:
                parents[key] = parent
                if parent is not None:
                    num_children[parent] = num_children.get(parent, 0) + 1
            elif key in self._given_up:
                self._given_up.remove(key)
                self._due.pop(key, None)
            parent = key
        kinds = self._kinds(chain) if self._policy.reads_kinds else [0] * len(chain)
        for key, kind in zip(reversed(chain), reversed(kinds), strict=True):
            self._policy.add(key, 1, 0.0, kind)

    def evict(self) -> Key | None:
        """Forget and return a leaf that is not busy. None if there is none."""
        for key in self._due:
            if not self._is_busy(key):
                self._forget(key)
                return key
        while self._policy:
            key = self._policy.evict()
            if key not in self._num_children:
                if not self._is_busy(key):
                    self._forget(key)
                    return key
                self._due[key] = None
            self._given_up.add(key)
        return None

    def remove(self, key: Key) -> None:
        """The page has gone for another reason, such as a purge. An unknown key is ignored."""
        if key in self._parents:
            self._policy.remove(key)
            self._forget(key)

    def __contains__(self, key: Key) -> bool:
        return key in self._parents

    def __len__(self) -> int:
        return len(self._parents)

    def _kinds(self, chain: Sequence[Key]) -> list[int]:
        """The kind of a page, by which a learning policy groups pages that are reused in similar ways.

        A request's own pages are known by how many turns came before it and how much it added. Pages that
        are more widely shared are known by their uses. The last page stands apart: it is often cut short.
        """
        self._uses.fit(self._policy.capacity)
        uses = [self._uses.get(key) for key in chain]
        num_known = len(chain)
        while num_known and not uses[num_known - 1]:
            num_known -= 1
        turns = uses[num_known - 1] if num_known else 0
        added = min((len(chain) - num_known).bit_length() // 2, 3)
        own = _FIRST_OWN + 4 * min(LEVELS[turns], 6) + added
        most_own = min(2 * turns + 8, 30)
        kinds = [_FIRST_SHARED + LEVELS[count] if count > most_own else own for count in uses]
        if num_known < len(chain):
            kinds[-1] = _LAST
        for key, count in zip(chain, uses, strict=True):
            self._uses.set(key, count + 1)
        return kinds

    def _forget(self, key: Key) -> None:
        self._given_up.discard(key)
        self._due.pop(key, None)
        parent = self._parents.pop(key)
        if parent is not None:
            self._num_children[parent] -= 1
            if not self._num_children[parent]:
                del self._num_children[parent]
                if parent in self._given_up:
                    self._due[parent] = None
