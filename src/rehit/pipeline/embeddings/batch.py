"""One embeddings request: which of its inputs are stored, the call for the others, and the reply's body."""

from collections.abc import Iterable
from time import perf_counter

import msgspec

from rehit.core.entry import Entry
from rehit.core.prices import Usage
from rehit.pipeline.exchange import Call, Reply, UpstreamError, whole_body
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.reply import replies
from rehit.pipeline.request.state import RequestState
from rehit.protocols import json_text
from rehit.protocols.base import Query, Unfit
from rehit.protocols.openai.embeddings import EmbeddingsApi, Rows

MAX_INPUTS = 16_384
_MAX_REPEATED_BYTES = 16_000_000


class Outcome(msgspec.Struct):
    """What one upstream call gave. It failed if it has no rows."""

    reply: Reply
    asked: bytes = b""  # the body of the request that made the call
    rows: dict[str, Entry] = {}


class Batch:
    """A key stands for each distinct input."""

    def __init__(
        self, state: RequestState, api: EmbeddingsApi, access: StoreAccess, replaces: bool = False
    ) -> None:
        self.state, self.api, self._access = state, api, access
        identities = api.identities(state.query)
        self.keys = [state.key_in(state.call.scope.tenant, identity) for identity in identities]
        self._identities = dict(zip(self.keys, identities, strict=True))
        self._positions = {key: position for position, key in enumerate(self.keys)}
        self.rows: dict[str, Entry] = {}
        self.own_reply: Reply | None = None
        self.stored = False
        self._replaces = replaces
        self._fresh: Rows | None = None
        self._paid_for: set[str] = set()

    def missing(self) -> list[str]:
        return [key for key in self._positions if key not in self.rows]

    async def look_up(self, grace: float = 0.0) -> None:
        state, access = self.state, self._access
        for tenant in state.context.placement.reads:
            wanted = keys = self.missing()
            if tenant != state.call.scope.tenant:
                keys = [state.key_in(tenant, self._identities[key]) for key in wanted]
            for key, entry in zip(wanted, await access.store.aget_many(keys), strict=True):
                if (
                    entry
                    and self.api.is_vector(entry.value)
                    and not await access.objection(state, entry, grace)
                ):
                    self.rows[key] = entry
                elif entry:
                    self._replaces = True
        self.drop_old_versions()

    def drop_old_versions(self) -> bool:
        """Vectors of two versions of a model cannot be compared, so one reply never mixes them."""
        if len({row.meta.get("version") for row in self.rows.values()}) < 2:
            return False
        fresh, newest = self._fresh, max(self.rows.values(), key=lambda row: row.created_at)
        version = fresh.version if fresh else newest.meta.get("version")
        self.rows = {key: row for key, row in self.rows.items() if row.meta.get("version") == version}
        self._replaces = True
        return True

    def take(self, outcome: Outcome) -> None:
        self.rows.update((key, row) for key, row in outcome.rows.items() if key in self._positions)

    async def fetch(self, keys: list[str]) -> Outcome:
        state, api, access = self.state, self.api, self._access
        positions = [self._positions[key] for key in keys]
        began = perf_counter()
        try:
            reply = await state.upstream.send(self._call_for(positions))
            body = reply.body = await whole_body(reply)
        except UpstreamError as error:
            reply, body = replies.refusal(api, error.status, str(error)), b""
        self.own_reply = reply
        access.credentials.note(state.context, state.service, reply.status, state.call.began_at)
        if reply.status != 200:
            return Outcome(reply, state.call.request.body)
        fresh = api.read_rows(state.query, len(keys), body)
        if isinstance(fresh, Unfit):
            # An unknown shape may be just what the caller expects, if it answers the whole request.
            if fresh.reason == "malformed" and keys != self.keys:
                return await self.fetch(self.keys)
            if fresh.reason not in ("error", "malformed"):
                message = f"The upstream did not return one vector for each of {len(keys)} inputs."
                reply = replies.refusal(api, 502, message)
            return Outcome(reply, state.call.request.body)
        self._fresh = fresh
        self._paid_for.update(keys)
        access.ledger.spent(api.layer, state.query.model, fresh.version, fresh.usage)
        return Outcome(reply, rows=self._entries(keys, fresh, (perf_counter() - began) / len(keys)))

    async def keep(self, rows: Iterable[Entry]) -> None:
        if self.state.call.scope.may_store and (entries := list(rows)):
            identities = [self._identities[entry.key] for entry in entries]
            self.stored = await self._access.put(self.state, entries, identities, self._replaces)

    def body(self) -> bytes:
        """Also credits the rows that this request did not pay for."""
        state, access, fresh = self.state, self._access, self._fresh
        reused = [entry for key, entry in self.rows.items() if key not in self._paid_for]
        version = self.rows[self.keys[0]].meta.get("version", "")
        if reused:
            access.tag(state, reused)
            usage, seconds = Usage(input=tokens_in(reused)), sum(row.seconds for row in reused)
            access.ledger.saved(self.api.layer, state.query.model, version, usage, seconds)
        num_computed = len(self._paid_for)
        access.store.counters.add("embedding_inputs", len(self.keys) - num_computed, outcome="reused")
        access.store.counters.add("embedding_inputs", num_computed, outcome="computed")
        rows = [self.rows[key] for key in self.keys]
        beyond_fresh = tokens_in(rows) - (fresh.usage.total if fresh and fresh.usage else 0)
        return self.api.build(state.query, [row.value for row in rows], fresh, version, beyond_fresh)

    def _call_for(self, positions: list[int]) -> Call:
        call = self.state.call
        if len(positions) == len(self.keys):
            return call
        request = msgspec.structs.replace(call.request, body=self.api.subset(self.state.query, positions))
        return msgspec.structs.replace(call, request=request)

    def _entries(self, keys: list[str], fresh: Rows, seconds_each: float) -> dict[str, Entry]:
        state, api, access = self.state, self.api, self._access
        positions, inputs = [self._positions[key] for key in keys], api.inputs(state.query)
        shares = api.share_tokens(state.query, positions, fresh.usage.total if fresh.usage else 0)
        entries = {}
        for key, position, vector, tokens in zip(keys, positions, fresh.vectors, shares, strict=True):
            usage = {"input": tokens} if fresh.usage else None
            meta = {"api": api.name, "version": fresh.version, "usage": usage}
            request = json_text.dumps({**state.query.body, "input": inputs[position]})
            cost = access.ledger.cost(state.query.model, fresh.version, Usage(input=tokens))
            entries[key] = access.entry_for(state, key, vector, meta, request, cost, seconds_each)
        return entries


def is_too_large(api: EmbeddingsApi, query: Query) -> bool:
    """Each input's key and entry repeat the request's other fields."""
    num_inputs = len(api.inputs(query))
    repeated = num_inputs * len(json_text.dumps({**query.body, "input": None}))
    return num_inputs > MAX_INPUTS or repeated > _MAX_REPEATED_BYTES


def tokens_in(rows: Iterable[Entry]) -> int:
    return sum((row.meta.get("usage") or {}).get("input", 0) for row in rows)
