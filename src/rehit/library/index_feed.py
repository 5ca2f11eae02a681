"""Keeps an index in memory in step with entries that any process writes."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError
from rehit.library.section import Section
from rehit.library.watching import watch_changes
from rehit.stores.base import Change, Lost, Removed, Written

_MAX_BACKLOG = 50_000


class News(NamedTuple):
    is_reset: bool  # forget everything first
    removed: list[str]
    entries: list[Entry]


class IndexFeed:
    """The index only proposes keys. The store has the last word, so a late update costs a miss at most."""

    def __init__(self, section: Section, layer: str) -> None:
        self._store = section.store
        self._selector = Selector(layer=layer, namespace=section.namespace, model=section.model)
        self._backlog: deque[Written | Removed] = deque()
        self._must_reload = True
        watch_changes(section.store, self)

    def notice(self, change: Change) -> None:
        """Called from any thread."""
        if isinstance(change, Written | Removed):
            if change.layer == self._selector.layer and not self._must_reload:
                self._backlog.append(change)
                self._must_reload = len(self._backlog) > _MAX_BACKLOG
        elif isinstance(change, Lost):
            self._must_reload = True

    def news(self, known: Container[str]) -> News | None:
        if self._must_reload:
            self._must_reload = False
            self._backlog.clear()
            try:
                return News(True, [], list(self._store.scan(self._selector)))
            except StoreError:
                return News(True, [], [])
        if not self._backlog:
            return None
        changes = [self._backlog.popleft() for _ in range(len(self._backlog))]
        latest = {change.key: change for change in changes}
        removed = [key for key, change in latest.items() if isinstance(change, Removed)]
        unknown = [key for key, change in latest.items() if isinstance(change, Written) and key not in known]
        entries = self._store.get_many(unknown) if unknown else []
        return News(False, removed, [entry for entry in entries if entry and self._selector.matches(entry)])
