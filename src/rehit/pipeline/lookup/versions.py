"""Hides a model's entries when its name has begun to answer as another version."""

from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import msgspec

from rehit.core.bounded import BoundedMap
from rehit.core.entry import FOREVER, INTERNAL_TAG, Entry, Layer
from rehit.core.keys import derive_key
from rehit.pipeline.lookup.version_history import VersionHistory
from rehit.stores.changes.listeners import on_purge
from rehit.stores.tiered.store import TieredStore

HISTORY_VERSION = "1"  # part of the key under which a history is stored

_MAX_REMEMBERED = 8192
_RELOAD_SECONDS = 1.0

_Alias = tuple[str, str, str]  # the tenant, the model's name and where it is served


@dataclass(slots=True)
class _Loaded:
    history: VersionHistory
    until: float = 0.0


class Versions:
    """Keeps a `VersionHistory` for each tenant's model. It is stored once a second version has answered."""

    def __init__(self, store: TieredStore, is_on: bool) -> None:
        self._store, self._is_on = store, is_on
        self._loaded: BoundedMap[_Alias, _Loaded] = BoundedMap(_MAX_REMEMBERED)
        on_purge(store, self._forget_all)

    def known(self, entry: Entry) -> bool | None:
        """Whether the entry's version may be served. None if that needs a read of the store."""
        if (alias := self._alias(entry)) is None:
            return True
        loaded = self._loaded.get(alias)
        if loaded is None or monotonic() > loaded.until:
            return None
        return loaded.history.is_served(entry.meta["version"])

    async def is_current(self, entry: Entry) -> bool:
        alias = self._alias(entry)
        return alias is None or (await self._history(alias)).is_served(entry.meta["version"])

    async def note_answer(self, entry: Entry) -> None:
        """Takes the entry of a new answer, before it is stored."""
        if (alias := self._alias(entry)) is None:
            return
        history, version = await self._history(alias), entry.meta["version"]
        if version == history.established and all(name == version for name in history.recent):
            return
        history.note_answer(version, entry.created_at)
        if history.hidden or {*history.recent} != {history.established}:
            stored = Entry(
                key=_key(alias),
                layer=Layer.ROUTE,
                value=msgspec.json.encode(history),
                created_at=self._store.clock(),
                fresh_until=FOREVER,
                keep_until=FOREVER,
                tenant=entry.tenant,
                model=entry.model,
                tags=tuple(tag for tag in entry.tags if tag.startswith(f"{INTERNAL_TAG}credential:")),
            )
            await self._store.aput_many((stored,))

    def _alias(self, entry: Entry) -> _Alias | None:
        source = entry.meta.get("source")
        is_tracked = self._is_on and source and entry.meta.get("version") and not entry.pinned
        return (entry.tenant, entry.model, source) if is_tracked else None  # type: ignore[return-value]

    async def _history(self, alias: _Alias) -> VersionHistory:
        loaded = self._loaded.setdefault(alias, _Loaded(VersionHistory(alias[1])))
        if monotonic() > loaded.until:
            (stored,) = await self._store.aget_many((_key(alias),))
            with suppress(msgspec.MsgspecError):
                if stored is not None:
                    loaded.history = msgspec.json.decode(stored.value, type=VersionHistory)
            loaded.until = monotonic() + _RELOAD_SECONDS
        return loaded.history

    def _forget_all(self, _: object) -> None:
        self._loaded = BoundedMap(_MAX_REMEMBERED)


def _key(alias: _Alias) -> str:
    tenant, model, source = alias
    return derive_key(Layer.ROUTE, tenant, "", "versions", HISTORY_VERSION, model, source)
