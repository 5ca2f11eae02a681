"""Embeddings, cached input by input: only those not yet seen go upstream, once each."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

from blake3 import blake3
from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.background import Background
from rehit.pipeline.decide import Forward
from rehit.pipeline.embeddings.batch import Batch, CallResult, tokens_in
from rehit.pipeline.exchange import Reply
from rehit.pipeline.forward.forwarder import SERVER_FAILURES
from rehit.pipeline.lookup.forgone import ForgoneHits
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.single_flight import SingleFlight
from rehit.stores.tiered.store import TieredStore


@dataclass(eq=False)
class PerInputCache:
    """Answers a request whose inputs each have an entry of their own."""

    _store: TieredStore
    _options: PipelineOptions
    _in_flight: SingleFlight[asyncio.Task[CallResult]]
    _background: Background
    _forgone: ForgoneHits
    _ledger: Ledger
    _batch: Callable[[RequestState], Batch]
    _doubted: WeakSet[asyncio.Task[CallResult]] = field(default_factory=WeakSet)

    async def answer(self, state: RequestState) -> Reply:
        batch = self._batch(state)
        await batch.look_up()
        if self._options.shadow:
            return await self._shadow(batch)
        if not batch.missing():
            self._revalidate(batch)
            return await self._hit(batch)
        if not isinstance(forward := batch.miss(), Forward):
            self._ledger.miss(state, Reason.ONLY_IF_CACHED)
            return replies.not_cached(batch.api)
        reason = self._forgone.explain(state.request, forward.reason)
        reply = await self._fill(batch, forward.may_share)
        if reply and reply.status in SERVER_FAILURES and batch.fallbacks:
            await batch.take_fallbacks()
            if not batch.missing():
                return await self._hit(batch, is_fallback=True)
        own, detail = batch.own_reply, reason
        if reply is None:
            self._forgone.note(state.request, Usage(input=tokens_in(batch.rows.values())))
            if not all(batch.api.is_usable(row.value) for row in batch.rows.values()):
                detail = Reason.UNUSABLE
        reply = reply or Reply(200, own.headers if own else [replies.JSON_HEADER], await batch.body())
        self._ledger.miss(state, reason if own else Reason.COLLAPSED)
        member = status.forwarded(
            status.forward_word(reason), detail, batch.keys[0], stored=batch.stored, collapsed=own is None
        )
        headers = reply.headers if own else replies.without_cookies(reply.headers)
        return Reply(reply.status, status.added_to(headers, member), reply.body)

    async def _fill(self, batch: Batch, may_share: bool) -> Reply | None:
        """Gets the missing rows, from calls in flight or by a call of its own. Returns a reply that failed.

        A second round fetches what another's failed call left, and rows of an older version of the model.
        If versions still differ, a third round asks for every input in one call.
        """
        for round_number in range(3):
            joined = self._calls_for(batch, batch.missing()) if may_share and round_number == 0 else {}
            calls = set(joined.values())
            if own := [key for key in batch.missing() if key not in joined]:
                calls.add(self._start(batch, own, may_share and not batch.own_reply))
            for call in calls:
                try:
                    result = await asyncio.shield(call)
                except asyncio.CancelledError:  # the caller may have timed out, so its retry must not join
                    self._doubted.add(call)
                    self._in_flight.doubt(_lease_name(own))
                    raise
                if not result.rows and result.asked == batch.state.call.request.body:
                    return result.reply
                batch.take(result)
            if round_number < 2 and batch.drop_old_versions() and round_number == 1:
                batch.rows.clear()
        return None

    def _calls_for(self, batch: Batch, keys: list[str]) -> "dict[str, asyncio.Task[CallResult]]":
        account = batch.state.request.context.account
        calls = ((key, self._in_flight.get((key, account))) for key in keys)
        return {key: call for key, call in calls if call and call not in self._doubted}

    def _start(self, batch: Batch, keys: list[str], may_share: bool) -> "asyncio.Task[CallResult]":
        call = self._background.start(self._fetch(batch, keys, may_share))
        account = batch.state.request.context.account
        names = [(key, account) for key in keys] if batch.state.call.scope.may_store else []

        def withdraw(_: object) -> None:
            for name in names:
                self._in_flight.remove(name, call)

        for name in names:
            self._in_flight.add(name, call)
        call.add_done_callback(withdraw)
        return call

    async def _fetch(self, batch: Batch, keys: list[str], may_share: bool) -> CallResult:
        async def fetch_and_keep() -> CallResult:
            result = await batch.fetch(keys)
            await batch.keep(result.rows.values())
            return result

        if not (self._options.leases and may_share):
            return await fetch_and_keep()
        lease = self._in_flight.lease(_lease_name(keys))
        async with lease.held(partial(batch.stored_meanwhile, keys), lambda: batch.stored) as found:
            return found or await fetch_and_keep()

    def _revalidate(self, batch: Batch) -> None:
        in_flight = self._calls_for(batch, batch.to_refresh)
        if keys := [key for key in batch.to_refresh if key not in in_flight]:
            self._store.counters.add("background_calls", purpose="revalidate")
            renewal = self._batch(replace(batch.state, is_answered=True))
            renewal.replaces = True
            self._start(renewal, keys, may_share=True)

    async def _hit(self, batch: Batch, is_fallback: bool = False) -> Reply:
        body, now, rows = await batch.body(), self._store.clock(), batch.rows.values()
        kind = "stale" if is_fallback or not all(row.is_fresh(now) for row in rows) else "exact"
        if kind == "exact" and all(row.pinned for row in rows):
            kind = "pinned"
        self._ledger.hit(batch.state.request, kind, batch.state.started, batch.state.query.model)
        oldest = min(rows, key=lambda row: row.created_at)
        return replies.hit([replies.JSON_HEADER], body, oldest, batch.rows[batch.keys[0]].key, kind, now)

    async def _shadow(self, batch: Batch) -> Reply:
        counters, missing = self._store.counters, batch.missing()
        reason = Reason.SHADOW_MISS if missing else Reason.SHADOW_HIT
        self._ledger.bypass(batch.state, reason)
        usage = Usage(input=tokens_in(batch.rows.values()))
        counters.add("shadow_tokens", usage.input)
        if money := self._ledger.prices.cost(batch.state.query.model, "", usage):
            counters.add("shadow_money", money)
        result = await batch.fetch(batch.keys)
        if result.rows and missing:
            await batch.keep(result.rows[key] for key in missing)
        elif result.rows:
            numbers = batch.api.numbers
            same = all(
                numbers(row.value) == numbers(result.rows[key].value) for key, row in batch.rows.items()
            )
            counters.add("shadow_hits", match="exact")
            counters.add("shadow_checks", match="exact", verdict="identical" if same else "different")
        reply = result.reply
        return Reply(
            reply.status, status.added_to(reply.headers, status.forwarded("bypass", reason)), reply.body
        )


def _lease_name(keys: list[str]) -> str:
    return blake3("".join(keys).encode()).hexdigest(20)
