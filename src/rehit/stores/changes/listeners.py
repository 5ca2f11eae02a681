"""Subscriptions to a store's change feed that end when the listener is garbage collected."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from rehit.core.entry import Entry, Selector
from rehit.stores.base import Change, Lost, Purged

Unsubscribe = Callable[[], object]


class FollowedStore(Protocol):
    """What listeners and followers need of a `TieredStore`, whose package imports this one."""

    clock: Callable[[], float]

    @property
    def problem(self) -> str | None: ...
    def subscribe(self, listener: Callable[[Change], None]) -> Unsubscribe: ...
    def get_many(self, keys: Sequence[str]) -> list[Entry | None]: ...
    def put(self, entry: Entry) -> bool: ...
    def scan(self, selector: Selector) -> Iterator[Entry]: ...


def on_change(
    store: FollowedStore,
    method: Callable[..., None],
    convert: Callable[[Change], Change | None] = lambda change: change,
) -> Unsubscribe:
    """Call a bound method with every change, from any thread, without keeping its object alive."""
    reference = weakref.WeakMethod(method, lambda _: unsubscribe())

    def relay(change: Change) -> None:
        if (converted := convert(change)) is not None and (alive := reference()):
            alive(converted)

    unsubscribe = store.subscribe(relay)
    return unsubscribe


def on_purge(store: FollowedStore, method: Callable[[Purged], None]) -> Unsubscribe:
    """As `on_change`, for purges only. A gap in the feed may hide any purge, so it counts as a full one."""
    clock = store.clock

    def as_purge(change: Change) -> Purged | None:
        if isinstance(change, Lost):
            return Purged(Selector(), clock())
        return change if isinstance(change, Purged) else None

    return on_change(store, method, as_purge)
