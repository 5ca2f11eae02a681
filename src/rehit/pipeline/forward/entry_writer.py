"""Makes store entries of the upstream's answers, and writes them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import FAQ_TAG, Entry, Layer, Selector
from rehit.pipeline.background import Background
from rehit.pipeline.decide import MAX_ENTRY_TAGS
from rehit.pipeline.exchange import PagedUpstream
from rehit.pipeline.lookup.versions import Versions
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.rules import Rules
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Answer
from rehit.protocols.screening import all_text
from rehit.stores.tiered.store import TieredStore


@dataclass(eq=False)
class EntryWriter:
    """Writes all that a request leaves in the store: entries, their copies in a group's pool, and tags."""

    _store: TieredStore
    _options: PipelineOptions
    _rules: Rules
    _versions: Versions
    _background: Background

    def is_excluded(self, state: RequestState, answer: Answer) -> bool:
        """Whether a rule keeps the answer out of the store."""
        query, scope, path = state.query, state.call.scope, state.call.request.path
        if not self._rules.read_answers:
            return False
        text = all_text(answer, state.request.api.framing)
        if not self._rules.exclude(query.body, query.model, path, scope.namespace, text):
            return False
        if isinstance(state.upstream, PagedUpstream):  # its KV pages hold the answer too
            pages = Selector(layer=Layer.KV, tenant=scope.tenant, namespace=scope.namespace)
            self._background.start(asyncio.to_thread(self._store.purge, pages))
        return True

    def tag(self, state: RequestState, entries: Sequence[Entry]) -> None:
        """Adds a hit's tags to its entries, except those that the caller may only read, such as the FAQ."""
        scope, writes = state.call.scope, state.request.context.placement.writes
        if not scope.tags or not scope.may_store:
            return
        tags = set(scope.tags)
        own = (entry for entry in entries if entry.tenant in writes and FAQ_TAG not in entry.tags)
        keys = [
            entry.key for entry in own if not tags.issubset(entry.tags) and len(entry.tags) < MAX_ENTRY_TAGS
        ]
        if keys:
            self._store.add_tags(keys, scope.tags, state.call.began_at)

    def entry(
        self,
        state: RequestState,
        key: str,
        value: bytes,
        meta: dict[str, Any],
        request: bytes,
        cost: float | None,
        seconds: float,
    ) -> Entry:
        call, controls, options = state.call, state.request.context.controls, self._options
        fresh_until = self._store.clock() + (options.ttl if controls.ttl is None else controls.ttl)
        grace = max(options.keep_stale, controls.stale_while_revalidate, controls.stale_if_error)
        meta["path"] = call.request.path
        meta["source"] = blake3(state.source.encode()).hexdigest(8)
        if hashes := state.request.context.unknown_headers:  # so that `rehit explain` can name them
            meta["headers"] = hashes
        return Entry(
            key=key,
            layer=state.request.api.layer,
            value=value,
            created_at=call.began_at,
            fresh_until=fresh_until,
            keep_until=fresh_until + grace,
            tenant=call.scope.tenant,
            namespace=call.scope.namespace,
            # The engine's own name for its model, so that one purge by model finds answers and pages.
            model=state.upstream.model if isinstance(state.upstream, PagedUpstream) else state.query.model,
            tags=call.scope.tags,
            cost=cost or 0.0,
            seconds=seconds,
            request=request if options.store_requests else None,
            meta=meta,
        )

    async def put(
        self, state: RequestState, entries: Sequence[Entry], identities: Sequence[bytes], replaces: bool
    ) -> bool:
        """Returns whether all were stored. `replaces` says that the look-up met entries under these keys."""
        await self._versions.note_answer(entries[0])
        stored = await self._put_over(entries, replaces)
        for pool in state.request.context.placement.writes[1:]:
            copies = [
                replace(entry, tenant=pool, key=state.key_in(pool, identity), parent=entry.key)
                for entry, identity in zip(entries, identities, strict=True)
                if not entry.parent
            ]
            await self._put_over(copies, replaces=True)
        return stored

    async def _put_over(self, entries: Sequence[Entry], replaces: bool) -> bool:
        """The stored entries may have been tagged, pinned or refreshed while the upstream was answering."""
        store, keys = self._store, [entry.key for entry in entries]
        if replaces or not store.options.memory_bytes:
            present = await store.aget_many(keys)
        else:
            present = list(map(store.peek, keys))
        new = []
        for entry, old in zip(entries, present, strict=True):
            if old is None:
                new.append(entry)
            elif old.pinned or old.created_at > entry.created_at:
                store.add_tags((old.key,), entry.tags)
            else:
                inherited = old.tags if len(old.tags) < MAX_ENTRY_TAGS else ()
                new.append(replace(entry, tags=tuple(dict.fromkeys(entry.tags + inherited))))
        return sum(await store.aput_many(new)) == len(entries)
