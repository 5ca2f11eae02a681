"""Recent semantic hits, for the dashboard, and so that feedback can tell which question was mismatched."""

import itertools
import os
from functools import partial

import msgspec

from rehit.core.entry import FOREVER, Entry, Scope
from rehit.semantic.records import Record, entry_of, name_of, value_of
from rehit.stores.base import Store

_RECENT = 100
_PER_ANSWER = 4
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
        asked_key = asked_keys(hit.key)[int(name_of(asked.key), 16) % _PER_ANSWER]
        await self._store.aput_many([entry(hit_key, hit), entry(asked_key, asked)])


def recent_hits(store: Store, limit: int = 50) -> list[Hit]:
    """Newest first."""
    entries = store.get_many([f"hit-{slot}" for slot in range(_RECENT)])
    hits = [hit for entry in entries if (hit := value_of(entry, Hit))]
    return sorted(hits, key=lambda hit: -hit.time)[:limit]


def asked_keys(answer_key: str) -> list[str]:
    """Returns the keys that may hold the records of the latest questions that were given this answer."""
    return [f"asked-{slot}-{answer_key}" for slot in range(_PER_ANSWER)]
