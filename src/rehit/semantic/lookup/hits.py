"""Recent semantic hits, for the dashboard, and so that feedback can tell which question was mismatched."""

import asyncio
import time
from functools import partial

import msgspec

from rehit.core.entry import FOREVER, Entry, Layer, Scope, Selector
from rehit.semantic.records import RECORD_PREFIX, Record, entry_of, name_of, value_of
from rehit.stores.base import Store

_ASKED_PREFIX = "asked-"
_SLOTS = [f"hit-{slot}" for slot in range(100)]
_REREAD_SECONDS = 1.0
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
        self._lock = asyncio.Lock()
        self._next_slots: list[str] = []  # the oldest is last
        self._reread_at = 0.0

    async def note(self, hit: Hit, asked: Record, scope: Scope, served: Entry) -> None:
        until = min(hit.time + _KEEP_SECONDS, FOREVER if served.pinned else served.keep_until)
        entry = partial(entry_of, scope=scope, model=hit.model, parent=hit.key, since=hit.time, until=until)
        asked_key = f"{_ASKED_PREFIX}{name_of(asked.key)}-{hit.key}"
        async with self._lock:
            await self._store.aput_many([entry(await self._oldest_slot(), hit), entry(asked_key, asked)])

    async def _oldest_slot(self) -> str:
        """Asks the store, since other workers and earlier runs fill the same slots."""
        if not self._next_slots or time.monotonic() >= self._reread_at:
            entries = zip(_SLOTS, await self._store.aget_many(_SLOTS), strict=True)
            times = {slot: entry.created_at if entry else 0.0 for slot, entry in entries}
            self._next_slots = sorted(_SLOTS, key=times.__getitem__, reverse=True)
            self._reread_at = time.monotonic() + _REREAD_SECONDS
        return self._next_slots.pop()


def recent_hits(store: Store, limit: int = 50) -> list[Hit]:
    """Newest first."""
    entries = store.get_many(_SLOTS)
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
