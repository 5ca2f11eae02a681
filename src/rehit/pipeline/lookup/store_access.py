"""The store as the pipeline uses it: who may be served an entry, and what is put in."""

import asyncio
from collections.abc import Sequence
from typing import Any

import msgspec
from blake3 import blake3

from rehit.core.entry import FAQ_TAG, Entry, Layer, Selector
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import PagedUpstream
from rehit.pipeline.lookup.credential_check import CredentialCheck
from rehit.pipeline.lookup.versions import Versions
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.rules import Rules
from rehit.pipeline.request.state import RequestState
from rehit.stores.base import Change, Lost, Purged
from rehit.stores.tiered.store import TieredStore

MAX_ENTRY_TAGS = 1000


class StoreAccess:
    def __init__(self, store: TieredStore, options: PipelineOptions) -> None:
        self.store = store
        self.options = options
        self.background = Background()
        self.ledger = Ledger(store.counters, options.prices)
        self.rules = Rules(options.exclude)
        self.credentials = CredentialCheck(options.recheck_credentials, self.background)
        self._versions = Versions(store, self.background) if options.retire_versions else None
        self.purges = 0  # a call that began before a purge is not joined after it
        store.subscribe(self._on_change)

    async def objection(self, state: RequestState, entry: Entry, grace: float = 0.0) -> str:
        """Why the entry may not answer this request, as a reason for a miss. Empty if it may."""
        reason = self.objection_now(state.context, state.service, entry, self.store.clock(), grace)
        if reason == "credential" and await self.credentials.check(
            state.context, state.call, state.upstream, entry
        ):
            return ""
        return reason

    def objection_now(
        self, context: Context, service: str, entry: Entry, now: float, grace: float = 0.0
    ) -> str:
        """Without asking the upstream about a credential in doubt. That check comes last for this reason."""
        controls = context.controls
        if not controls.accepts(entry, now, grace):
            if controls.no_cache:
                return "no-cache"
            return "too-old" if entry.is_fresh(now) else "expired"
        if self._versions is not None and not self._versions.is_current(entry):
            return "retired"
        # A hit could not be purged by its own tags, so the entry is made anew.
        if len(entry.tags) >= MAX_ENTRY_TAGS and not (entry.pinned or {*context.scope.tags} <= {*entry.tags}):
            return "tags"
        return "" if self.credentials.is_good(context, service, entry, now) else "credential"

    def excludes(self, state: RequestState, answer: str | None = None) -> bool:
        """Whether a rule keeps the request out of the store or, given its text, the answer."""
        query, scope = state.query, state.call.scope
        if not self.rules.exclude(query.body, query.model, state.call.request.path, scope.namespace, answer):
            return False
        if answer is not None and isinstance(state.upstream, PagedUpstream):  # its pages hold the answer too
            pages = Selector(layer=Layer.KV, tenant=scope.tenant, namespace=scope.namespace)
            self.background.start(asyncio.to_thread(self.store.purge, pages))
        return True

    def tag(self, state: RequestState, entries: Sequence[Entry]) -> None:
        """A hit adds its tags, though not to what the caller may only read, as the operator's FAQ."""
        scope, writes = state.call.scope, state.context.placement.writes
        if not scope.tags or not scope.may_store:
            return
        tags = set(scope.tags)
        own = (entry for entry in entries if entry.tenant in writes and FAQ_TAG not in entry.tags)
        keys = [
            entry.key for entry in own if not tags.issubset(entry.tags) and len(entry.tags) < MAX_ENTRY_TAGS
        ]
        if keys:
            self.store.add_tags(keys, scope.tags, state.call.began_at)

    def entry_for(
        self,
        state: RequestState,
        key: str,
        value: bytes,
        meta: dict[str, Any],
        request: bytes,
        cost: float | None,
        seconds: float,
    ) -> Entry:
        call, controls, options = state.call, state.context.controls, self.options
        fresh_until = self.store.clock() + (options.ttl if controls.ttl is None else controls.ttl)
        grace = max(options.keep_stale, controls.stale_while_revalidate, controls.stale_if_error)
        meta["path"] = call.request.path
        meta["source"] = blake3(state.source.encode()).hexdigest(8)
        return Entry(
            key=key,
            layer=state.api.layer,
            value=value,
            created_at=call.began_at,
            fresh_until=fresh_until,
            keep_until=fresh_until + grace,
            tenant=call.scope.tenant,
            namespace=call.scope.namespace,
            # Whatever the client called it, so that one purge by model finds answers and pages.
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
        """Whether all were stored. `replaces` says that the look-up met entries under these keys.

        A contributor's entries also go to its group's pool.
        """
        if self._versions is not None and not self._versions.is_current(entries[0]):
            return False
        stored = await self._put_over(entries, replaces)
        for pool in state.context.placement.writes[1:]:
            await self._put_over(
                [
                    msgspec.structs.replace(
                        entry, tenant=pool, key=state.key_in(pool, identity), parent=entry.key
                    )
                    for entry, identity in zip(entries, identities, strict=True)
                    if not entry.parent
                ],
                replaces=True,
            )
        return stored

    async def _put_over(self, entries: Sequence[Entry], replaces: bool) -> bool:
        """What is there now may have been tagged, pinned or refreshed while the upstream was answering."""
        keys = [entry.key for entry in entries]
        if replaces or not self.store.options.memory_bytes:
            present = await self.store.aget_many(keys)
        else:
            present = list(map(self.store.peek, keys))
        new = []
        for entry, old in zip(entries, present, strict=True):
            if old is None:
                new.append(entry)
            elif old.pinned or old.created_at > entry.created_at:
                self.store.add_tags((old.key,), entry.tags)
            else:
                inherited = old.tags if len(old.tags) < MAX_ENTRY_TAGS else ()
                new.append(msgspec.structs.replace(entry, tags=tuple(dict.fromkeys(entry.tags + inherited))))
        return sum(await self.store.aput_many(new)) == len(entries)

    def _on_change(self, change: Change) -> None:
        if isinstance(change, Purged | Lost):
            self.purges += 1
