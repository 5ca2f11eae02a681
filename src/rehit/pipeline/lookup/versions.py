"""Retires a model's entries when its alias starts answering as a new version."""

import asyncio
import logging

from msgspec import Struct

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry, Selector
from rehit.core.errors import StoreError
from rehit.pipeline.background import Background
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_MAX_REMEMBERED = 50_000
_SWEEP_DELAY_SECONDS = 1.0


class _Alias(Struct):
    version: str
    seen_at: float
    retired: dict[str, float] = {}  # when each earlier version was replaced
    mixed: bool = False  # a router or a slow rollout: versions alternate, so none is the old one


class Versions:
    """Tracks the version that each model answers as. It learns from the entries that pass, newest first."""

    def __init__(self, store: TieredStore, background: Background, is_on: bool) -> None:
        self._is_on = is_on
        self._store = store
        self._background = background
        self._aliases: BoundedMap[tuple[str, str, str], _Alias] = BoundedMap(_MAX_REMEMBERED)

    def is_current(self, entry: Entry) -> bool:
        version, source = entry.meta.get("version"), entry.meta.get("source")
        if not (self._is_on and version and source) or entry.pinned:
            return True
        name = (entry.tenant, entry.model, source)
        alias = self._aliases.get(name)
        if alias is None:
            self._aliases[name] = _Alias(version, entry.created_at)
        elif version == alias.version:
            alias.seen_at = max(alias.seen_at, entry.created_at)
        elif entry.created_at > alias.retired.get(version, entry.created_at):
            alias.mixed = True
        elif not alias.mixed:
            if entry.created_at < alias.seen_at:
                self._retire(alias, version, entry)
                return False
            old, alias.version, alias.seen_at = alias.version, version, entry.created_at
            self._retire(alias, old, entry)
        return True

    def _retire(self, alias: _Alias, version: str, example: Entry) -> None:
        if version in alias.retired:
            return
        alias.retired[version] = alias.seen_at
        log.info("%r now answers as %r; its entries from %r retire.", example.model, alias.version, version)
        self._background.start(self._sweep(example, version, alias.seen_at))

    async def _sweep(self, example: Entry, version: str, before: float) -> None:
        # The request that noticed the change is about to replace some of these, and they should stay.
        await asyncio.sleep(_SWEEP_DELAY_SECONDS)
        try:
            await asyncio.to_thread(self._delete, example, version, before)
        except StoreError as error:
            log.warning("The old version's entries could not be deleted: %s", error)

    def _delete(self, example: Entry, version: str, before: float) -> None:
        selector = Selector(layer=example.layer, tenant=example.tenant, model=example.model)
        wanted = (example.meta["source"], version)
        keys = [
            entry.key
            for entry in self._store.scan(selector)
            if (entry.meta.get("source"), entry.meta.get("version")) == wanted
            and entry.created_at < before
            and not entry.pinned
        ]
        self._store.delete(keys)
        self._store.counters.add("retired", len(keys))
