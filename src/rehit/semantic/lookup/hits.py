"""Recent semantic hits, for the dashboard, and so that feedback can tell which question was mismatched."""

import itertools
import os
from functools import partial

import msgspec

from rehit.core.entry import FOREVER, Entry, Layer, Scope, Selector
from rehit.semantic.records import RECORD_PREFIX, Record, entry_of, name_of, value_of
from rehit.stores.base import Store

_ASKED_PREFIX = "asked-"
_RECENT = 100
_KEEP_SECONDS = 86_400


class Hit(msgspec.Struct, frozen=True):
    time: float
    tenant: str
    namespace: str
    model: str
    key: str  # of the entry that was served
    question: str
    matched: str  # the stored question
    similarity: float
    detail: str  # semantic or pinned


class HitLog:
    """Stores recent hits in a fixed number of slots, so that the newest overwrite the oldest."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._slots = itertools.count(os.getpid())  # workers start at different slots

    async def note(self, hit: Hit, asked: Record, scope: Scope, served: Entry) -> None:
        until = min(hit.time + _KEEP_SECONDS, FOREVER if served.pinned else served.keep_until)
        entry = partial(entry_of, scope=scope, model=hit.model, parent=hit.key, since=hit.time, until=until)
        hit_key = f"hit-{next(self._slots) % _RECENT}"
        asked_key = f"{_ASKED_PREFIX}{name_of(asked.key)}-{hit.key}"
        await self._store.aput_many([entry(hit_key, hit), entry(asked_key, asked)])


def recent_hits(store: Store, limit: int = 50) -> list[Hit]:
    """Newest first."""
    entries = store.get_many([f"hit-{slot}" for slot in range(_RECENT)])
    hits = [hit for entry in entries if (hit := value_of(entry, Hit))]
    return sorted(hits, key=lambda hit: -hit.time)[:limit]


def questions_given(store: Store, answer_key: str) -> list[tuple[Entry, Record]]:
    """Returns the questions that lead to this answer or got it within a day, newest first."""
    entries = store.scan(Selector(key=answer_key, layer=Layer.SEMANTIC))
    found = {
        record.key: (entry, record)
        for entry in entries
        if entry.key.startswith((_ASKED_PREFIX, RECORD_PREFIX)) and (record := value_of(entry, Record))
    }
    return sorted(found.values(), key=lambda pair: -pair[1].time)
