"""Answers a request that the fast path could not."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from rehit.core.reasons import Reason
from rehit.pipeline.decide import Bypass, Decision, Forward, Refuse, Serve, ServeAndRefresh, miss
from rehit.pipeline.exchange import (
    Reply,
    Selection,
    discard,
)
from rehit.pipeline.forward.entry_writer import EntryWriter
from rehit.pipeline.forward.forwarder import SERVER_FAILURES, Forwarder
from rehit.pipeline.forward.miss_recorder import Miss
from rehit.pipeline.lookup.fast_path import FastPath
from rehit.pipeline.lookup.forgone import ForgoneHits
from rehit.pipeline.lookup.lookup import Found, Lookup, Resolution
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.reply import replies
from rehit.pipeline.reply.answers import answer_headers
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.samples import RunSamples, SampleNumber
from rehit.pipeline.shadow import Shadow
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")


@dataclass(eq=False)
class FullPath:
    """Looks a request up in every layer, and then serves a hit or forwards the request, as decided."""

    _store: TieredStore
    _lookup: Lookup
    _fast_path: FastPath
    _forwarder: Forwarder
    _writer: EntryWriter
    _ledger: Ledger
    _refresher: Refresher
    _samples: RunSamples
    _forgone: ForgoneHits
    _shadow: Shadow | None

    async def answer(self, state: RequestState, digest: bytes, selection: Selection | None) -> Reply:
        """With a `digest`, the fast path remembers where the request's bytes led."""
        decision, found = await self._find(state)
        request = state.request
        if digest:
            self._fast_path.remember(digest, request, selection, isinstance(decision, Serve))
        if (
            request.is_sampled
            and request.context.controls.run
            and not (request.bypass or isinstance(decision, Serve))
        ):
            numbered = partial(request.numbered, identity=state.query.identity)
            if sample := await self._samples.take(request.context.controls.run, lambda k: numbered(k).key):
                state.request, state.is_numbered = numbered(sample.number), True
                return await self._answer_sample(state, sample)
        return await self._act(state, decision, found)

    async def _find(self, state: RequestState) -> Resolution:
        try:
            return await self._lookup.find(state)
        except Exception:
            log.exception("A look-up failed; the request goes upstream.")
            return Resolution(miss(replace(state.request, key=""), Reason.STORE_ERROR))

    async def _answer_sample(self, state: RequestState, sample: SampleNumber) -> Reply:
        """The number is used up by a hit or by a stored answer. Anything else gives it back."""

        def settle(call: Miss) -> None:
            self._samples.settle(sample, call.stored or call.collapsed)

        try:
            decision, found = await self._find(state)
            reply = await self._act(state, decision, found, settle)
        except BaseException:
            self._samples.settle(sample, is_used=False)
            raise
        if not isinstance(decision, Forward):
            self._samples.settle(sample, isinstance(decision, Serve))
        return reply

    async def _act(
        self,
        state: RequestState,
        decision: Decision,
        found: Found | None,
        then: Callable[[Miss], None] | None = None,
    ) -> Reply:
        request = state.request
        match decision:
            case Bypass():
                self._forgone.explain(request, decision.reason)
                return await self._forwarder.bypass(state, Forward(decision.reason))
            case Refuse():
                if not request.bypass:
                    self._ledger.miss(state, Reason.ONLY_IF_CACHED)
                return replies.not_cached(request.api)
            case Forward() if self._shadow:
                return await self._forwarder.bypass(state, replace(decision, reason=Reason.SHADOW_MISS), then)
            case Forward():
                reason = self._forgone.explain(request, decision.reason)
                return await self._forward(state, replace(decision, reason=reason), found, then)
        assert found is not None
        if self._shadow:
            comparison = self._shadow.comparison(state, found, decision.kind)
            return await self._forwarder.bypass(state, Forward(Reason.SHADOW_HIT), comparison)
        self._call_in_background(state, decision, found)
        return self._hit(state, found, decision.kind)

    async def _forward(
        self,
        state: RequestState,
        forward: Forward,
        fallback: Found | None,
        then: Callable[[Miss], None] | None,
    ) -> Reply:
        reply = await self._forwarder.miss(state, forward, then)
        if not (forward.has_fallback and fallback and reply.status in SERVER_FAILURES):
            return reply
        if await self._store.aget_many((fallback.entry.key,)) == [None]:  # it was purged during the call
            return reply
        await discard(reply)
        return self._hit(state, fallback, "stale")

    def _hit(self, state: RequestState, found: Found, kind: str) -> Reply:
        entry, match, api = found.entry, state.match, state.request.api
        headers = answer_headers(api, found.content_type, found.body)
        key = state.request.key if entry is state.previous else entry.key
        model = entry.model
        if match is not None and entry is match.entry:
            match.served()
            model = state.query.model  # a pinned row may be for every model
            if match.similarity is not None:
                headers.append((b"rehit-similarity", b"%.4f" % match.similarity))
        self._writer.tag(state, (entry,))
        version, usage = found.answer.version, found.answer.usage
        self._ledger.hit(state.request, kind, state.started, model, version, usage, entry.seconds)
        return replies.hit(headers, found.body, entry, key, kind, self._store.clock())

    def _call_in_background(self, state: RequestState, decision: Serve, found: Found) -> None:
        """Starts the upstream call that a hit may need: an audit, a revalidation or an early renewal."""
        controls, entry, now = state.request.context.controls, found.entry, self._store.clock()
        if controls.only_if_cached or controls.no_store:
            return
        if state.match is not None and state.match.audit_behind:
            self._forwarder.call_in_background(state, state.request.key, "audit")
        elif isinstance(decision, ServeAndRefresh):
            self._forwarder.call_in_background(state, entry.key, "revalidate")
        elif (
            entry is state.previous
            and self._refresher.is_watching(entry, now)
            and self._refresher.is_due(entry, now)
        ):
            usage = found.answer.usage
            tokens = usage.total if usage else (len(state.call.request.body) + len(entry.value)) / 4
            money = None
            if self._refresher.needs_prices:
                money = self._ledger.prices.cost(state.query.model, found.answer.version, usage)
            if not self._forwarder.is_fetching(state, entry.key) and self._refresher.afford(
                tokens, money, now
            ):
                self._forwarder.call_in_background(state, entry.key, "refresh")
