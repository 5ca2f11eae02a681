"""What the gateway remembers of prompts. It keeps only hashes, each with an owner that purges can match."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Selector
from rehit.pipeline.exchange import Call
from rehit.stores.base import Purged
from rehit.stores.changes.listeners import on_purge
from rehit.stores.tiered.store import TieredStore

Value = TypeVar("Value")

_MAX_TAGS = 64
_MAX_WAITING = 100


class Owner(NamedTuple):
    tenant: str
    namespace: str
    model: str
    tags: frozenset[str] | None  # None when there were too many to keep, so any tag may be among them

    @classmethod
    def of(cls, call: Call) -> "Owner":
        scope, model = call.scope, call.query.model if call.query else ""
        return cls(scope.tenant, scope.namespace, model, frozenset(scope.tags))

    @property
    def root(self) -> int:
        """The start of a chain of prefix hashes. It differs between processes, as string hashes do."""
        return hash(self[:3])

    def joined(self, other: "Owner") -> "Owner":
        if self.tags is None or (other.tags is not None and other.tags <= self.tags):
            return self
        tags = None if other.tags is None else self.tags | other.tags
        return self._replace(tags=tags if tags and len(tags) <= _MAX_TAGS else None)

    def matches(self, selector: Selector) -> bool:
        return (
            selector.tenant in (None, self.tenant)
            and selector.namespace in (None, self.namespace)
            and selector.model in (None, self.model)
            and (self.tags is None or self.tags.issuperset(selector.tags))
        )


class Memory(Generic[Value]):
    """A bounded map whose items have owners, so that a purge can remove them."""

    def __init__(self, capacity: int) -> None:
        self._values: BoundedMap[Hashable, tuple[Owner, Value]] = BoundedMap(capacity)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable) -> Value | None:
        item = self._values.get(key)
        return None if item is None else item[1]

    def put(self, key: Hashable, owner: Owner, value: Value) -> None:
        held = self._values.get(key)
        self._values[key] = (owner if held is None else held[0].joined(owner), value)

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def clear(self) -> None:
        self._values.clear()

    def purge(self, selectors: Sequence[Selector]) -> None:
        owners = {owner for owner, _ in self._values.values()}
        if purged := {owner for owner in owners if any(map(owner.matches, selectors))}:
            for key in [key for key, (owner, _) in self._values.items() if owner in purged]:
                del self._values[key]


class Purges:
    """Queues purges, which arrive on any thread, until the thread that owns the memories applies them."""

    def __init__(self, store: TieredStore, forget: Callable[[Sequence[Selector]], None]) -> None:
        self._forget = forget
        self._waiting: deque[Selector] = deque(maxlen=_MAX_WAITING)
        self._last_at = float("-inf")
        self.close = on_purge(store, self._queue)

    def apply(self) -> None:
        if self._waiting:
            selectors = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._forget(selectors if len(selectors) < _MAX_WAITING else [Selector()])  # some were dropped

    def may_remember(self, call: Call) -> bool:
        """A call that began before a purge must not bring back what the purge erased."""
        return call.scope.may_store and call.began_at >= self._last_at

    def _queue(self, purge: Purged) -> None:
        # A purge by key concerns one answer, not the prefix that its prompt shares with others.
        if purge.selector.key is None:
            self._last_at = max(self._last_at, purge.at)
            self._waiting.append(purge.selector)
