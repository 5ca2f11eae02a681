"""Tombstones: a request that started before a purge cannot store an entry that the purge matches."""

from bisect import bisect_right, insort
from collections.abc import Iterable
from operator import attrgetter

import msgspec

from rehit.core.entry import Entry
from rehit.stores.base import Purged

REMEMBER_SECONDS = 86_400.0

_time_of = attrgetter("at")


class Tombstones:
    """The purges of the last day, in order of time."""

    def __init__(self, purges: Iterable[Purged] = ()) -> None:
        self._purges = sorted(purges, key=_time_of)

    def add(self, purge: Purged) -> None:
        # A new list each time, so that readers need no lock.
        purges = self._since(purge.at - REMEMBER_SECONDS)
        insort(purges, purge, key=_time_of)
        self._purges = purges

    def any_since(self, when: float) -> bool:
        return bool(self._purges) and self._purges[-1].at > when

    def matches(self, entry: Entry, since: float) -> bool:
        """Whether a purge after `since` matches the entry."""
        return self.any_since(since) and any(purge.selector.matches(entry) for purge in self._since(since))

    def match_any_tag(self, tags: Iterable[str], since: float) -> bool:
        """Whether a purge after `since` names one of the tags."""
        return any(tag in purge.selector.tags for purge in self._since(since) for tag in tags)

    def _since(self, when: float) -> list[Purged]:
        purges = self._purges
        return purges[bisect_right(purges, when, key=_time_of) :]


def with_tags(entry: Entry, tags: Iterable[str]) -> Entry:
    """The entry with the tags added. It is the same object if it has them all already."""
    added = [tag for tag in dict.fromkeys(tags) if tag not in entry.tags]
    return msgspec.structs.replace(entry, tags=(*entry.tags, *added)) if added else entry
