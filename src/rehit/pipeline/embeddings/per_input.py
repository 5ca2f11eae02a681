"""Embeddings, cached input by input: only those not yet seen go upstream, once each."""

import asyncio
from time import perf_counter

from blake3 import blake3

from rehit.pipeline.embeddings.batch import Batch, Outcome, tokens_in
from rehit.pipeline.exchange import Reply
from rehit.pipeline.forward.forwarder import SERVER_FAILURES
from rehit.pipeline.forward.leases import turn
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.reply import replies, status
from rehit.pipeline.request.state import RequestState
from rehit.protocols.openai.embeddings import EmbeddingsApi

_Name = tuple[str, str, int]  # of an input in flight: its key, the account, and the purges before it


class Embeddings:
    def __init__(self, access: StoreAccess) -> None:
        self._access = access
        self._calls: dict[_Name, asyncio.Task[Outcome]] = {}

    async def answer(self, state: RequestState, api: EmbeddingsApi) -> Reply:
        batch, controls = Batch(state, api, self._access), state.context.controls
        meter = self._access.store.counters.meter(api.layer)
        await batch.look_up(controls.stale_while_revalidate)
        if self._access.options.shadow:
            return await self._shadow(batch)
        if not batch.missing():
            self._revalidate(batch)
            return self._hit(batch)
        if controls.only_if_cached:
            meter.miss(perf_counter() - state.started, "only-if-cached")
            return replies.not_cached(api)
        if controls.no_cache:
            why, reason = "request", "no-cache"
        else:
            why, reason = ("partial", "partial") if batch.rows else ("miss", "absent")
        reply = await self._fill(batch)
        if reply and reply.status in SERVER_FAILURES and controls.stale_if_error:
            await batch.look_up(controls.stale_if_error)
            if not batch.missing():
                return self._hit(batch)
        own = batch.own_reply
        reply = reply or Reply(200, own.headers if own else [replies.JSON_HEADER], batch.body())
        meter.miss(perf_counter() - state.started, reason if own else "collapsed")
        member = status.forwarded(why, reason, batch.keys[0], stored=batch.stored, collapsed=own is None)
        headers = reply.headers if own else replies.without_cookies(reply.headers)
        return Reply(reply.status, status.added_to(headers, member), reply.body)

    async def _fill(self, batch: Batch) -> Reply | None:
        """Gets the missing rows, from calls in flight or by its own. Returns a reply that failed.

        A second round fetches what another's failed call left, and rows of an older version of the model.
        If versions still differ, a third asks for every input in one call.
        """
        controls, asked = batch.state.context.controls, batch.state.call.request.body
        for round_number in range(3):
            may_join = round_number == 0 and not (controls.no_store or controls.no_cache)
            joined = {
                name[0]: self._calls[name]
                for name in self._names(batch, batch.missing())
                if may_join and name in self._calls
            }
            calls = set(joined.values())
            if own := [key for key in batch.missing() if key not in joined]:
                calls.add(self._start(batch, own))
            for call in calls:
                outcome = await asyncio.shield(call)
                if not outcome.rows and outcome.asked == asked:
                    return outcome.reply
                batch.take(outcome)
            if round_number < 2 and batch.drop_old_versions() and round_number == 1:
                batch.rows.clear()
        return None

    def _start(self, batch: Batch, keys: list[str]) -> "asyncio.Task[Outcome]":
        call = self._access.background.start(self._fetch_in_turn(batch, keys))
        names = self._names(batch, keys) if batch.state.call.scope.may_store else []

        def withdraw(_: object) -> None:
            for name in names:
                if self._calls.get(name) is call:
                    del self._calls[name]

        self._calls.update(dict.fromkeys(names, call))
        call.add_done_callback(withdraw)
        return call

    def _names(self, batch: Batch, keys: list[str]) -> list[_Name]:
        return [(key, batch.state.context.account, self._access.purges) for key in keys]

    async def _fetch_in_turn(self, batch: Batch, keys: list[str]) -> Outcome:
        access, controls = self._access, batch.state.context.controls

        async def fetch_and_keep() -> Outcome:
            outcome = await batch.fetch(keys)
            await batch.keep(outcome.rows.values())
            return outcome

        async def stored_meanwhile() -> Outcome | None:
            rows = {}
            for entry in await access.store.aget_many(keys):
                if (
                    not entry
                    or not batch.api.is_vector(entry.value)
                    or await access.objection(batch.state, entry)
                ):
                    return None
                rows[entry.key] = entry
            return Outcome(Reply(200, [], b""), rows=rows)

        if not access.options.leases or controls.no_store or controls.no_cache or batch.own_reply:
            return await fetch_and_keep()
        name = blake3("".join(keys).encode()).hexdigest(20)
        async with turn(access.store, name, stored_meanwhile, lambda: batch.stored) as found:
            return found or await fetch_and_keep()

    def _revalidate(self, batch: Batch) -> None:
        state, now = batch.state, self._access.store.clock()
        controls = state.context.controls
        if not controls.stale_while_revalidate or controls.only_if_cached or controls.no_store:
            return
        stale = [key for key, row in batch.rows.items() if not controls.accepts(row, now)]
        if keys := [name[0] for name in self._names(batch, stale) if name not in self._calls]:
            self._access.store.counters.add("background_calls", purpose="revalidate")
            self._start(Batch(state, batch.api, self._access, replaces=True), keys)

    def _hit(self, batch: Batch) -> Reply:
        body, now, rows = batch.body(), self._access.store.clock(), batch.rows.values()
        detail = "exact" if all(row.is_fresh(now) for row in rows) else "stale"
        self._access.store.counters.meter(batch.api.layer).hit(perf_counter() - batch.state.started, detail)
        oldest = min(rows, key=lambda row: row.created_at)
        return replies.hit([replies.JSON_HEADER], body, oldest, batch.rows[batch.keys[0]].key, detail, now)

    async def _shadow(self, batch: Batch) -> Reply:
        counters, missing = self._access.store.counters, batch.missing()
        reason = "shadow-miss" if missing else "shadow-hit"
        counters.meter(batch.api.layer).bypass(reason)
        counters.add("shadow_tokens", tokens_in(batch.rows.values()))
        outcome = await batch.fetch(batch.keys)
        if outcome.rows and missing:
            await batch.keep(outcome.rows[key] for key in missing)
        elif outcome.rows:
            same = all(row.value == outcome.rows[key].value for key, row in batch.rows.items())
            counters.add("shadow_hits", match="exact")
            counters.add("shadow_checks", match="exact", verdict="identical" if same else "different")
        reply = outcome.reply
        return Reply(
            reply.status, status.added_to(reply.headers, status.forwarded("bypass", reason)), reply.body
        )
