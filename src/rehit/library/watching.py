"""Ties a helper to its store's changes and to forks, for as long as something else holds the helper."""

import os
import weakref
from typing import Protocol

from rehit.stores.base import Change
from rehit.stores.tiered.store import TieredStore


class Listener(Protocol):
    def notice(self, change: Change) -> None: ...


class Forked(Protocol):
    def after_fork(self) -> None:
        """Called in the child, where the parent's other threads are gone."""


_forked: weakref.WeakSet[Forked] = weakref.WeakSet()


def watch_changes(store: TieredStore, listener: Listener) -> None:
    reference = weakref.ref(listener)

    def relay(change: Change) -> None:
        if (alive := reference()) is not None:
            alive.notice(change)

    weakref.finalize(listener, store.subscribe(relay)).atexit = False


def watch_forks(subject: Forked) -> None:
    _forked.add(subject)


def _after_fork() -> None:
    for subject in list(_forked):
        subject.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
