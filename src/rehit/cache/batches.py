"""Embeddings, cached input by input: only those not yet seen go upstream, once each."""

import asyncio
from time import perf_counter

import msgspec
from blake3 import blake3

from rehit.cache import replies, status
from rehit.cache.exchange import Call, Reply, UpstreamError, whole_body
from rehit.cache.forwarder import SERVER_FAILURES
from rehit.cache.job import Job
from rehit.cache.leases import turn
from rehit.cache.shelf import Shelf
from rehit.core.entry import Entry
from rehit.core.prices import Usage
from rehit.protocols import json_text
from rehit.protocols.base import Unfit
from rehit.protocols.embeddings import EmbeddingsApi

_Name = tuple[str, str, int]  # of an input in flight: its key, the account, and the purges before it


class _Batch:
    """One request's inputs. A key stands for each distinct one."""

    def __init__(self, job: Job, api: EmbeddingsApi) -> None:
        self.job, self.api = job, api
        self.identities = api.identities(job.query)
        self.keys = [job.key_in(job.call.scope.tenant, identity) for identity in self.identities]
        self.positions: dict[str, int] = {}
        for position, key in enumerate(self.keys):
            self.positions.setdefault(key, position)
        self.rows: dict[str, Entry] = {}
        self.made: _Outcome | None = None  # by this request's own call
        self.paid_for: set[str] = set()

    def missing(self) -> list[str]:
        return [key for key in self.positions if key not in self.rows]


class _Outcome(msgspec.Struct):
    """What one upstream call gave. It failed if it has no rows."""

    keys: list[str]
    reply: Reply
    rows: dict[str, Entry] = {}
    stored: bool = False


class Batches:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._calls: dict[_Name, asyncio.Task[_Outcome]] = {}

    async def answer(self, job: Job, api: EmbeddingsApi) -> Reply:
        batch, controls = _Batch(job, api), job.context.controls
        counters = self._shelf.store.counters
        await self._look_up(batch, controls.stale_while_revalidate)
        num_cached = len(batch.rows)
        if self._shelf.options.shadow:
            return await self._shadow(batch)
        if not batch.missing():
            self._revalidate(batch)
            return self._hit(batch)
        if controls.only_if_cached:
            counters.meter(api.layer).miss(perf_counter() - job.started, "only-if-cached")
            return replies.not_cached(api)
        failure = await self._fill(batch)
        if failure and failure.status in SERVER_FAILURES and controls.stale_if_error:
            await self._look_up(batch, controls.stale_if_error)
            if not batch.missing():
                return self._hit(batch)
        collapsed = batch.made is None
        if controls.no_cache:
            why, reason = "request", "no-cache"
        else:
            why, reason = ("partial", "partial") if num_cached else ("miss", "absent")
        counters.meter(api.layer).miss(perf_counter() - job.started, "collapsed" if collapsed else reason)
        stored = batch.made is not None and batch.made.stored
        member = status.forwarded(why, reason, batch.keys[0], stored=stored, collapsed=collapsed)
        reply = failure or Reply(
            200, batch.made.reply.headers if batch.made else [replies.JSON_HEADER], self._body(batch)
        )
        return Reply(reply.status, status.added_to(reply.headers, member), reply.body)

    async def _look_up(self, batch: _Batch, grace: float) -> None:
        job, shelf = batch.job, self._shelf
        for tenant in job.context.placement.reads:
            wanted = batch.missing()
            own = tenant == job.call.scope.tenant
            keys = (
                wanted
                if own
                else [job.key_in(tenant, batch.identities[batch.positions[key]]) for key in wanted]
            )
            for key, entry in zip(wanted, await shelf.store.aget_many(keys), strict=True):
                if (
                    entry
                    and batch.api.is_vector(entry.value)
                    and not await shelf.objection(job, entry, grace)
                ):
                    batch.rows[key] = entry
        self._drop_old_versions(batch)

    def _revalidate(self, batch: _Batch) -> None:
        job, now = batch.job, self._shelf.store.clock()
        controls = job.context.controls
        if not controls.stale_while_revalidate or controls.only_if_cached or controls.no_store:
            return
        stale = [key for key, row in batch.rows.items() if not controls.accepts(row, now)]
        names = [name for name in self._names(job, stale) if name not in self._calls]
        if names:
            self._shelf.store.counters.add("background_calls", purpose="revalidate")
            keys = [name[0] for name in names]
            self._announce(self._shelf.background.start(self._call(_Batch(job, batch.api), keys)), names)

    def _names(self, job: Job, keys: list[str]) -> list[_Name]:
        return [(key, job.context.account, self._shelf.purges) for key in keys]

    def _drop_old_versions(self, batch: _Batch) -> None:
        """Vectors of two versions of a model cannot be compared, so one reply never mixes them."""
        batch.rows = {key: entry for key, entry in batch.rows.items() if self._shelf.is_current(entry)}

    async def _fill(self, batch: _Batch) -> Reply | None:
        """Gets the missing rows, from calls in flight or by its own. Returns a reply that failed."""
        job, shelf = batch.job, self._shelf
        may_share = job.call.scope.may_store and not job.context.controls.no_cache
        if may_share:
            names = self._names(job, batch.missing())
            for call in {self._calls[name] for name in names if name in self._calls}:
                outcome = await asyncio.shield(call)
                if not outcome.rows and set(outcome.keys) <= batch.positions.keys():
                    return Reply(
                        outcome.reply.status,
                        replies.without_cookies(outcome.reply.headers),
                        outcome.reply.body,
                    )
                batch.rows.update((key, row) for key, row in outcome.rows.items() if key in batch.positions)
        for is_last_try in (False, True):
            keys = batch.missing()
            if not keys:
                break
            call = shelf.background.start(
                self._call_in_turn(batch, keys) if may_share else self._call(batch, keys)
            )
            if may_share:
                self._announce(call, self._names(job, keys))
            outcome = await asyncio.shield(call)
            if not outcome.rows:
                return outcome.reply
            if not is_last_try:
                self._drop_old_versions(batch)
            batch.rows.update(outcome.rows)
        return None

    def _announce(self, call: "asyncio.Task[_Outcome]", names: list[_Name]) -> None:
        def withdraw(_: object) -> None:
            for name in names:
                if self._calls.get(name) is call:
                    del self._calls[name]

        self._calls.update(dict.fromkeys(names, call))
        call.add_done_callback(withdraw)

    async def _call_in_turn(self, batch: _Batch, keys: list[str]) -> _Outcome:
        shelf = self._shelf
        if not shelf.options.leases:
            return await self._call(batch, keys)

        async def stored_meanwhile() -> _Outcome | None:
            rows = {}
            for entry in await shelf.store.aget_many(keys):
                if entry is None or await shelf.objection(batch.job, entry):
                    return None
                rows[entry.key] = entry
            return _Outcome(keys, Reply(200, [], b""), rows)

        async with turn(
            shelf.store, blake3("".join(keys).encode()).hexdigest(20), stored_meanwhile
        ) as outcome:
            return outcome or await self._call(batch, keys)

    async def _call(self, batch: _Batch, keys: list[str], store: bool = True) -> _Outcome:
        job, api, shelf = batch.job, batch.api, self._shelf
        positions = [batch.positions[key] for key in keys]
        call, began = _call_for(batch, positions), perf_counter()
        try:
            reply = await job.upstream.send(call)
            body = reply.body = await whole_body(reply)
        except UpstreamError as error:
            batch.made = _Outcome(keys, replies.refusal(api, error.status, str(error)))
            return batch.made
        outcome = batch.made = _Outcome(keys, reply)
        shelf.standing.note(job.context, job.service, reply.status, call.began_at)
        if reply.status != 200:
            return outcome
        rows = api.read_rows(job.query, len(keys), body)
        if isinstance(rows, Unfit):
            if rows.reason != "error":
                message = f"The upstream did not return one vector for each of {len(keys)} inputs."
                outcome.reply = replies.refusal(api, 502, message)
            return outcome
        model, seconds = job.query.model, (perf_counter() - began) / len(keys)
        shelf.ledger.spent(api.layer, model, rows.version, rows.usage)
        shares = api.share_tokens(job.query, positions, rows.usage.total if rows.usage else 0)
        inputs = api.inputs(job.query)
        for key, position, vector, tokens in zip(keys, positions, rows.vectors, shares, strict=True):
            meta = {
                "api": api.name,
                "version": rows.version,
                "usage": {"input": tokens} if rows.usage else None,
            }
            request = json_text.dumps({**job.query.body, "input": inputs[position]})
            cost = shelf.ledger.cost(model, rows.version, Usage(input=tokens))
            outcome.rows[key] = shelf.entry_for(job, key, vector, meta, request, cost, seconds)
        batch.paid_for.update(keys)
        if store and job.call.scope.may_store:
            identities = [batch.identities[position] for position in positions]
            outcome.stored = await shelf.put(job, list(outcome.rows.values()), identities)
        return outcome

    def _body(self, batch: _Batch) -> bytes:
        """Also credits the rows that this request did not pay for."""
        job, shelf = batch.job, self._shelf
        made = batch.paid_for
        reused = [entry for key, entry in batch.rows.items() if key not in made]
        version = batch.rows[batch.keys[0]].meta.get("version", "")
        if reused:
            shelf.tag(job, reused)
            usage = Usage(input=sum(map(_tokens, reused)))
            shelf.ledger.saved(
                batch.api.layer, job.query.model, version, usage, sum(row.seconds for row in reused)
            )
        shelf.store.counters.add("embedding_inputs", len(batch.keys) - len(made), outcome="reused")
        shelf.store.counters.add("embedding_inputs", len(made), outcome="computed")
        rows = [batch.rows[key] for key in batch.keys]
        return batch.api.build(job.query, [row.value for row in rows], None, version, sum(map(_tokens, rows)))

    def _hit(self, batch: _Batch) -> Reply:
        body, now = self._body(batch), self._shelf.store.clock()
        rows = batch.rows.values()
        detail = "exact" if all(row.is_fresh(now) for row in rows) else "stale"
        self._shelf.store.counters.meter(batch.api.layer).hit(perf_counter() - batch.job.started, detail)
        oldest = min(rows, key=lambda row: row.created_at)
        return replies.hit([replies.JSON_HEADER], body, oldest, batch.rows[batch.keys[0]].key, detail, now)

    async def _shadow(self, batch: _Batch) -> Reply:
        counters, cached = self._shelf.store.counters, batch.rows
        would_hit = not batch.missing()
        reason = "shadow-hit" if would_hit else "shadow-miss"
        counters.meter(batch.api.layer).bypass(reason)
        outcome = await self._call(batch, batch.keys, store=False)
        counters.add("shadow_tokens", sum(map(_tokens, cached.values())))
        if outcome.rows and would_hit:
            counters.add("shadow_hits", match="exact")
            same = all(row.value == outcome.rows[key].value for key, row in cached.items())
            counters.add("shadow_checks", match="exact", verdict="identical" if same else "different")
        elif outcome.rows and batch.job.call.scope.may_store:
            keys = batch.missing()
            identities = [batch.identities[batch.positions[key]] for key in keys]
            await self._shelf.put(batch.job, [outcome.rows[key] for key in keys], identities)
        reply = outcome.reply
        return Reply(
            reply.status, status.added_to(reply.headers, status.forwarded("bypass", reason)), reply.body
        )


def _call_for(batch: _Batch, positions: list[int]) -> Call:
    call = batch.job.call
    if len(positions) == len(batch.keys):
        return call
    request = msgspec.structs.replace(call.request, body=batch.api.subset(batch.job.query, positions))
    return msgspec.structs.replace(call, request=request)


def _tokens(row: Entry) -> int:
    return int((row.meta.get("usage") or {}).get("input", 0))
