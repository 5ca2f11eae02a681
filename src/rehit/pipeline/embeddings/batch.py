"""One request to a per-input API: which inputs are stored, the call for the others, and the reply's body."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter

from msgspec import Struct
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.pipeline.background import run_sized
from rehit.pipeline.decide import Bypass, Decision, Forward, Refuse, Serve, ServeAndRefresh, miss
from rehit.pipeline.exchange import Call, Reply, UpstreamError, whole_body
from rehit.pipeline.forward.entry_writer import EntryWriter
from rehit.pipeline.forward.miss_recorder import MissRecorder
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.reply import replies
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.state import RequestState
from rehit.protocols import json_text
from rehit.protocols.base import Unstorable
from rehit.protocols.per_input import PerInputApi, Rows
from rehit.stores.tiered.store import TieredStore

_STEP = 128  # inputs that are looked up before other clients get a turn


class CallResult(Struct):
    """What one upstream call gave. The call failed if there are no rows."""

    reply: Reply
    asked: bytes = b""  # the body of the request that made the call
    rows: dict[str, Entry] = {}


@dataclass(eq=False)
class Batch:
    """Collects a row for each distinct input of a request, from the store or from the upstream."""

    _store: TieredStore
    _checks: EntryChecks
    _writer: EntryWriter
    _ledger: Ledger
    _recorder: MissRecorder
    state: RequestState

    def __post_init__(self) -> None:
        state = self.state
        assert isinstance(state.request.api, PerInputApi)
        self.api = state.request.api
        identities = self.api.identities(state.query)
        self.keys = [state.key_in(state.call.scope.tenant, identity) for identity in identities]
        self._identities = dict(zip(self.keys, identities, strict=True))
        self._positions = {key: position for position, key in enumerate(self.keys)}
        self.rows: dict[str, Entry] = {}
        self.to_refresh: list[str] = []
        self.fallbacks: list[str] = []
        self.own_reply: Reply | None = None
        self.stored = False
        self.replaces = False  # whether the store already has an entry for one of the missing inputs
        self._misses: dict[str, Forward | Refuse] = {}
        self._fresh: Rows | None = None
        self._paid_for: set[str] = set()

    def missing(self) -> list[str]:
        return [key for key in self._positions if key not in self.rows]

    def miss(self) -> Forward | Bypass | Refuse:
        """What to do about the missing inputs. The first of them gives the reason."""
        request = self.state.request
        if self.rows:
            return miss(request, Reason.PARTIAL)
        absent = Reason.STORE_ERROR if self._store.problem else Reason.ABSENT
        return self._misses.get(self.keys[0]) or miss(request, absent)

    async def look_up(self) -> None:
        state = self.state
        for tenant in state.request.context.placement.reads:
            is_own, wanted = tenant == state.call.scope.tenant, self.missing()
            keys = wanted if is_own else [state.key_in(tenant, self._identities[key]) for key in wanted]
            for start in range(0, len(keys), _STEP):
                if start:
                    await asyncio.sleep(0)
                entries = await self._store.aget_many(keys[start : start + _STEP])
                for key, entry in zip(wanted[start : start + _STEP], entries, strict=True):
                    if entry is not None:
                        await self._consider(key, entry, is_own)
        self.drop_old_versions()

    async def stored_meanwhile(self, keys: list[str]) -> CallResult | None:
        """The rows, if another process has stored all of them since the look-up."""
        rows = {}
        for entry in await self._store.aget_many(keys):
            if entry is None:
                return None
            if type(await self._decide(entry, is_own=True)) is not Serve:
                return None
            rows[entry.key] = entry
        return CallResult(Reply(200, [], b""), rows=rows)

    async def take_fallbacks(self) -> None:
        """Reads the stale rows again, since a purge may have come during the failed call."""
        keys = [key for key in self.fallbacks if key not in self.rows]
        self.rows.update((entry.key, entry) for entry in await self._store.aget_many(keys) if entry)
        self.drop_old_versions()

    def drop_old_versions(self) -> bool:
        """Vectors of two versions of a model cannot be compared, so one reply never mixes them."""
        if len({row.meta.get("version") for row in self.rows.values()}) < 2:
            return False
        fresh, newest = self._fresh, max(self.rows.values(), key=lambda row: row.created_at)
        version = fresh.version if fresh else newest.meta.get("version")
        self.rows = {key: row for key, row in self.rows.items() if row.meta.get("version") == version}
        self.replaces = True
        return True

    def take(self, result: CallResult) -> None:
        self.rows.update((key, row) for key, row in result.rows.items() if key in self._positions)

    async def fetch(self, keys: list[str]) -> CallResult:
        state, api = self.state, self.api
        began = perf_counter()
        try:
            reply = await state.upstream.send(self._call_for([self._positions[key] for key in keys]))
            body = reply.body = await whole_body(reply)
        except UpstreamError as error:
            reply, body = replies.refusal(api, error.status, str(error)), b""
        self.own_reply = reply
        await self._recorder.note_reply(state, reply.status, reply.headers, body)
        if reply.status != 200:
            return CallResult(reply, state.call.request.body)
        fresh = await run_sized(len(body), api.read_rows, state.query, len(keys), body)
        if isinstance(fresh, Unstorable):
            # An unknown shape may be just what the caller expects, if it answers the whole request.
            if fresh.reason == Reason.MALFORMED and keys != self.keys:
                return await self.fetch(self.keys)
            if fresh.reason not in (Reason.ERROR, Reason.MALFORMED):
                message = f"The upstream did not return one vector for each of {len(keys)} inputs."
                reply = replies.refusal(api, 502, message)
            return CallResult(reply, state.call.request.body)
        self._fresh = fresh
        self._recorder.note_accepted(state)
        self._paid_for.update(keys)
        self._ledger.spent(state, fresh.version, fresh.usage)
        seconds_each = (perf_counter() - began) / len(keys)
        return CallResult(reply, rows=await run_sized(len(body), self._entries, keys, fresh, seconds_each))

    async def keep(self, rows: Iterable[Entry]) -> None:
        if self.state.call.scope.may_store and (
            entries := [row for row in rows if self.api.is_usable(row.value)]
        ):
            identities = [self._identities[entry.key] for entry in entries]
            self.stored = await self._writer.put(self.state, entries, identities, self.replaces)

    async def body(self) -> bytes:
        """The reply's body. This also counts the rows that the request did not pay for as saved."""
        state, fresh, counters = self.state, self._fresh, self._store.counters
        reused = [entry for key, entry in self.rows.items() if key not in self._paid_for]
        version = self.rows[self.keys[0]].meta.get("version", "")
        if reused:
            self._writer.tag(state, reused)
            usage, seconds = Usage(input=tokens_in(reused)), sum(row.seconds for row in reused)
            self._ledger.saved(state, version, usage, seconds)
        num_computed = len(self._paid_for)
        counters.add("embedding_inputs", len(self.keys) - num_computed, outcome="reused")
        counters.add("embedding_inputs", num_computed, outcome="computed")
        rows = [self.rows[key] for key in self.keys]
        beyond_fresh = tokens_in(rows) - (fresh.usage.total if fresh and fresh.usage else 0)
        vectors = [row.value for row in rows]
        size = sum(map(len, vectors))
        return await run_sized(size, self.api.build, state.query, vectors, fresh, version, beyond_fresh)

    async def _decide(self, entry: Entry, is_own: bool) -> Decision:
        is_readable = self.api.is_vector(entry.value)
        is_usable = not is_readable or self.api.is_usable(entry.value)
        return await self._checks.decide(
            self.state, entry, is_own=is_own, is_readable=is_readable, is_usable=is_usable
        )

    async def _consider(self, key: str, entry: Entry, is_own: bool) -> None:
        decision = await self._decide(entry, is_own)
        if isinstance(decision, Serve):
            self.rows[key] = entry
            if isinstance(decision, ServeAndRefresh):
                self.to_refresh.append(key)
        elif is_own and isinstance(decision, Forward | Refuse):
            self._misses[key], self.replaces = decision, True
            if isinstance(decision, Forward) and decision.has_fallback:
                self.fallbacks.append(key)

    def _call_for(self, positions: list[int]) -> Call:
        call = self.state.call
        if len(positions) == len(self.keys):
            return call
        return replace(call, request=replace(call.request, body=self.api.subset(self.state.query, positions)))

    def _entries(self, keys: list[str], fresh: Rows, seconds_each: float) -> dict[str, Entry]:
        state, api = self.state, self.api
        positions, inputs = [self._positions[key] for key in keys], api.inputs(state.query)
        shares = api.share_tokens(state.query, positions, fresh.usage.total if fresh.usage else 0)
        entries = {}
        for key, position, vector, tokens in zip(keys, positions, fresh.vectors, shares, strict=True):
            usage = {"input": tokens} if fresh.usage else None
            meta = {"api": api.name, "version": fresh.version, "usage": usage}
            request = json_text.dumps({**state.query.body, api.prompt_field: inputs[position]})
            cost = self._ledger.cost(state.query.model, fresh.version, Usage(input=tokens))
            entries[key] = self._writer.entry(state, key, vector, meta, request, cost, seconds_each)
        return entries


def tokens_in(rows: Iterable[Entry]) -> int:
    return sum((row.meta.get("usage") or {}).get("input", 0) for row in rows)
