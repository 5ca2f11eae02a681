"""The pipeline: a request goes in, and a stored or fresh reply comes out."""

import logging
from collections.abc import Callable
from functools import partial
from time import perf_counter

from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import Entry, Layer
from rehit.core.reasons import Reason
from rehit.pipeline.background import Background
from rehit.pipeline.decide import Bypass, Decision, Forward, Refuse, Serve, ServeAndRefresh, miss
from rehit.pipeline.embeddings.batch import Batch
from rehit.pipeline.embeddings.per_input import PerInputCache
from rehit.pipeline.exchange import (
    Call,
    Continuation,
    Reply,
    Request,
    ServiceSelector,
    Upstream,
    UpstreamError,
    discard,
)
from rehit.pipeline.forward.entry_writer import EntryWriter
from rehit.pipeline.forward.forwarder import SERVER_FAILURES, Forwarder
from rehit.pipeline.forward.miss_recorder import Miss, MissRecorder
from rehit.pipeline.lookup.credential_check import CredentialCheck
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.lookup.fast_path import FastPath
from rehit.pipeline.lookup.forgone import ForgoneHits
from rehit.pipeline.lookup.lookup import Found, Lookup, Resolution
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.lookup.versions import Versions
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.answers import answer_headers
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.cookies import UpstreamCookies
from rehit.pipeline.request.reader import RequestReader
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.samples import RunSamples, SampleNumber
from rehit.pipeline.shadow import Shadow
from rehit.pipeline.single_flight import SingleFlight
from rehit.pipeline.usability.check import Usability
from rehit.protocols.base import Api, BadRequest
from rehit.protocols.per_input import PerInputApi
from rehit.protocols.registry import find_api
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_DRAIN_SECONDS = 10.0


class Pipeline:
    """Answers requests from the store where it may, and from an upstream otherwise.

    The gateway and `Cache.wrap` both call it. Use it from one event loop. It closes neither the store nor
    any upstream.
    """

    def __init__(self, store: TieredStore, options: PipelineOptions, matcher: Matcher | None = None) -> None:
        self._store = store
        self._matcher = matcher
        self._reader = RequestReader(store.secret, options)
        self.contexts = self._reader.contexts
        background = self.background = Background()
        ledger = self._ledger = Ledger(store.counters, options.prices)
        credentials = self._credentials = CredentialCheck(
            options, background, self.contexts.without_credentials
        )
        versions = Versions(store, options.retire_versions)
        checks = EntryChecks(store, versions, credentials)
        writer = self._writer = EntryWriter(store, options, self._reader.rules, versions, background)
        usability = self._usability = Usability()
        forgone = self._forgone = ForgoneHits(store, options.ttl)
        cookies = self._cookies = UpstreamCookies(store)
        self._samples = RunSamples(store, background)
        self._lookup = Lookup(store, checks, usability, matcher)
        recorder = MissRecorder(
            store,
            self._lookup,
            writer,
            ledger,
            credentials,
            usability,
            forgone,
            cookies,
            options.max_answer_bytes,
        )
        self._forwarder = Forwarder(
            store.counters, SingleFlight(store), recorder, ledger, background, options.leases
        )
        batch = partial(Batch, store, checks, writer, ledger, recorder)
        self._per_input = PerInputCache(store, options, SingleFlight(store), background, forgone, batch)
        self._refresher = Refresher(options.refresh)
        self._fast_path = FastPath(store, checks, self._refresher, ledger, usability)
        self._shadow = Shadow(store.counters, ledger, background, matcher) if options.shadow else None

    async def handle(self, request: Request, upstream: Upstream | ServiceSelector) -> Reply:
        """If the reply's body is chunks, the caller must close them."""
        begun = self.begin(request, upstream)
        return begun if isinstance(begun, Reply) else await begun()

    def begin(self, request: Request, upstream: Upstream | ServiceSelector) -> Reply | Continuation:
        """The part of `handle` that needs no waiting: a plain hit, or else what finishes the request."""
        started = perf_counter()
        api = find_api(request.method, request.path, request.body)
        try:
            context = self.contexts.of(request, api)
            if context.cookies:
                if (upstream_cookies := self._cookies.known(context)) is None:
                    return partial(self._with_cookies_known, request, context, upstream)
                context = self.contexts.of(request, api, upstream_cookies)
            if api is None:
                return partial(self._pass_through, request, context, _selected(upstream, request, ""))
            digest = context.digest + blake3(request.body).digest()
            if reply := self._fast_path.recall(digest, upstream, started):
                return reply
            query = self._reader.parse(request, api, context)
            if query is None:
                return partial(self._pass_through, request, context, _selected(upstream, request, ""))
            selected = _selected(upstream, request, query.model)
        except BadRequest as error:
            return partial(_refuse, api, error)
        keyed = self._reader.key(request, api, context, query, selected.service)
        is_per_input = isinstance(api, PerInputApi) and not keyed.bypass
        is_plain = not (keyed.bypass or keyed.is_sampled or is_per_input or self._shadow)
        if is_plain and selected is upstream and (reply := self._fast_path.look_up(digest, keyed, started)):
            return reply
        call = Call(_outgoing(request), keyed.scope, api, query, self._store.clock())
        state = RequestState(keyed, query, call, selected, started)
        if is_per_input:
            return partial(self._per_input.answer, state)
        return partial(self._finish, state, digest if is_plain else b"", selected is not upstream)

    def may_change(self, request: Request, entry: Entry) -> bool:
        """Whether the request carries a working credential of the tenant that owns the entry."""
        return self._credentials.may_change(self.contexts.of(request, None), entry, self._store.clock())

    async def aclose(self) -> None:
        await self.background.drain(_DRAIN_SECONDS)
        self._usability.close()
        if self._matcher is not None:
            await self._matcher.aclose()

    async def _with_cookies_known(
        self, request: Request, context: Context, upstream: Upstream | ServiceSelector
    ) -> Reply:
        await self._cookies.look_up(context)
        return await self.handle(request, upstream)

    async def _finish(self, state: RequestState, digest: bytes, was_selected: bool) -> Reply:
        """The full path: look up, and then do what was decided."""
        decision, found = await self._find(state)
        request = state.request
        if digest:
            selected = state.upstream if was_selected else None
            self._fast_path.remember(digest, request, selected, isinstance(decision, Serve))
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
                    meter = self._store.counters.meter(request.api.layer)
                    meter.miss(perf_counter() - state.started, Reason.ONLY_IF_CACHED)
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
        if match is not None and entry is match.entry:
            match.served()
            if match.similarity is not None:
                headers.append((b"rehit-similarity", b"%.4f" % match.similarity))
        self._writer.tag(state, (entry,))
        self._ledger.saved(api.layer, entry.model, found.answer.version, found.answer.usage, entry.seconds)
        self._store.counters.meter(api.layer).hit(perf_counter() - state.started, kind)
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
            money = self._ledger.cost(state.query.model, found.answer.version, usage)
            if not self._forwarder.is_fetching(state, entry.key) and self._refresher.afford(
                tokens, money, now
            ):
                self._forwarder.call_in_background(state, entry.key, "refresh")

    async def _pass_through(self, request: Request, context: Context, upstream: Upstream) -> Reply:
        self._store.counters.meter(Layer.ANSWER).bypass(Reason.ROUTE)
        try:
            reply = await upstream.send(Call(_outgoing(request), context.scope, began_at=self._store.clock()))
        except UpstreamError as error:
            return replies.refusal(None, error.status, str(error))
        if reply.status == 200 and request.method == "GET" and not request.query_string:  # so it is no login
            await self._cookies.record(context, reply.headers, self._store.clock(), may_store=True)
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", Reason.ROUTE))
        return reply


def _selected(upstream: Upstream | ServiceSelector, request: Request, model: str) -> Upstream:
    return upstream.choose(request, model) if isinstance(upstream, ServiceSelector) else upstream


async def _refuse(api: Api | None, error: BadRequest) -> Reply:
    return replies.refusal(api, error.status, str(error))


def _outgoing(request: Request) -> Request:
    """The request without the cache's own headers."""
    headers = [header for header in request.headers if not header[0].startswith(b"rehit-")]
    return request if len(headers) == len(request.headers) else replace(request, headers=headers)
