"""The look-up pipeline: a request in, a reply out."""

import logging
from functools import partial
from time import perf_counter

import msgspec
from blake3 import blake3

from rehit.core.entry import Entry, Layer
from rehit.pipeline.embeddings.batch import is_too_large
from rehit.pipeline.embeddings.per_input import Embeddings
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
from rehit.pipeline.forward.forwarder import SERVER_FAILURES, Forwarder
from rehit.pipeline.lookup.fast_path import FastPath
from rehit.pipeline.lookup.lookup import Found, Lookup
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.answers import answer_headers
from rehit.pipeline.request.context import Context, Contexts
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.shadow import Shadow
from rehit.protocols.base import Api, BadRequest
from rehit.protocols.openai.embeddings import EmbeddingsApi
from rehit.protocols.registry import find_api, model_in
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

_DRAIN_SECONDS = 10.0


class Pipeline:
    """Use it from one event loop. It closes neither the store nor any upstream."""

    def __init__(self, store: TieredStore, options: PipelineOptions, matcher: Matcher | None = None) -> None:
        self.contexts = Contexts(store.secret, options)
        self._store = store
        self._options = options
        self._matcher = matcher
        self._access = StoreAccess(store, options)
        self._lookup = Lookup(self._access, matcher)
        self._forwarder = Forwarder(self._access)
        self._embeddings = Embeddings(self._access)
        self._refresher = Refresher(options.refresh)
        self._fast_path = FastPath(self._access, self._refresher)
        self._shadow = Shadow(self._access, matcher) if options.shadow else None

    async def handle(self, request: Request, upstream: Upstream | ServiceSelector) -> Reply:
        """Whoever takes a reply whose body is chunks closes them."""
        begun = self.begin(request, upstream)
        return begun if isinstance(begun, Reply) else await begun()

    def begin(self, request: Request, upstream: Upstream | ServiceSelector) -> Reply | Continuation:
        """The part of `handle` that needs no waiting: a plain hit, or else what finishes the request."""
        started = perf_counter()
        api = find_api(request.method, request.path)
        try:
            context = self.contexts.of(request, api)
            if api is None:
                return partial(self._pass_through, request, context, _chosen(upstream, request, ""))
            digest = context.digest + blake3(request.body).digest()
            if reply := self._fast_path.recall(digest, api, context, upstream, started):
                return reply
            query = api.parse(request.body, context.headers, self._options.ignore)
            if query is None:
                return partial(self._pass_through, request, context, _chosen(upstream, request, ""))
            query.model = query.model or model_in(request.path)
            chosen = _chosen(upstream, request, query.model)
        except BadRequest as error:
            return partial(_refuse, api, error)
        was_chosen = chosen is not upstream
        if not was_chosen and (
            reply := self._fast_path.look_up(digest, api, query, context, chosen, started)
        ):
            return reply
        call = Call(_outgoing(request), context.scope, api, query, self._store.clock())
        state = RequestState(call, api, query, context, chosen, chosen.service, started)
        return partial(self._finish, state, digest, was_chosen)

    def may_change(self, request: Request, entry: Entry) -> bool:
        """Whether the request's credentials are those of a tenant in good standing that owns the entry."""
        return self._access.credentials.may_change(
            self.contexts.of(request, None), entry, self._store.clock()
        )

    async def aclose(self) -> None:
        await self._access.background.drain(_DRAIN_SECONDS)
        if self._matcher is not None:
            await self._matcher.aclose()

    async def _finish(self, state: RequestState, digest: bytes, was_chosen: bool) -> Reply:
        reply = await self._answer(state)
        self._fast_path.note(digest, state, was_chosen)
        return reply

    async def _answer(self, state: RequestState) -> Reply:
        controls = state.context.controls
        reason = state.query.bypass
        if not reason and isinstance(state.api, EmbeddingsApi) and is_too_large(state.api, state.query):
            reason = "too-large"
        if self._access.rules and self._access.excludes(state):
            reason = "rule"
            state.call.scope = msgspec.structs.replace(state.call.scope, may_store=False)
        if reason:
            if controls.only_if_cached and not self._shadow:
                return replies.not_cached(state.api)
            return await self._forwarder.bypass(state, reason)
        if isinstance(state.api, EmbeddingsApi):
            return await self._embeddings.answer(state, state.api)
        try:
            found = await self._lookup.find(state)
        except Exception:
            log.exception("A look-up failed; the request goes upstream.")
            found, state.store_as = "store-error", ""
        if controls.no_store:
            state.store_as = ""
        if self._shadow:
            if isinstance(found, Found):
                return await self._forwarder.bypass(
                    state, "shadow-hit", self._shadow.comparison(state, found)
                )
            return await self._forwarder.bypass(state, "shadow-miss")
        if isinstance(found, Found):
            self._check_behind(state, found)
            return self._hit(state, found)
        if controls.only_if_cached:
            self._store.counters.meter(state.api.layer).miss(perf_counter() - state.started, "only-if-cached")
            return replies.not_cached(state.api)
        return await self._miss(state, found)

    async def _miss(self, state: RequestState, reason: str) -> Reply:
        grace = state.context.controls.stale_if_error
        if not grace or state.previous is None or reason not in ("expired", "too-old"):
            return await self._forwarder.miss(state, reason)
        purges = self._access.purges
        fallback = await self._lookup.try_entry(state, state.previous, grace)
        state.has_fallback = isinstance(fallback, Found)
        reply = await self._forwarder.miss(state, reason)
        if not isinstance(fallback, Found) or reply.status not in SERVER_FAILURES:
            return reply
        if purges != self._access.purges and await self._store.aget_many((fallback.entry.key,)) == [None]:
            return reply
        await discard(reply)
        fallback.detail = "stale"
        return self._hit(state, fallback)

    def _hit(self, state: RequestState, found: Found) -> Reply:
        entry, match = found.entry, state.match
        state.was_hit = True
        headers = answer_headers(state.api, found.content_type, found.body)
        key = state.key if entry is state.previous else entry.key
        if match is not None and entry is match.entry:
            match.served()
            if match.similarity is not None:
                headers.append((b"rehit-similarity", b"%.4f" % match.similarity))
        self._access.tag(state, (entry,))
        self._access.ledger.saved(
            state.api.layer, entry.model, found.answer.version, found.answer.usage, entry.seconds
        )
        self._store.counters.meter(state.api.layer).hit(perf_counter() - state.started, found.detail)
        return replies.hit(headers, found.body, entry, key, found.detail, self._store.clock())

    def _check_behind(self, state: RequestState, found: Found) -> None:
        """Starts the upstream call that a hit may call for: an audit, a revalidation or an early renewal."""
        controls, entry, now = state.context.controls, found.entry, self._store.clock()
        if controls.only_if_cached or controls.no_store:
            return
        if state.match is not None and state.match.audit_behind:
            self._forwarder.behind(state, "audit")
        elif entry is not state.previous:
            return
        elif not controls.accepts(entry, now):
            self._forwarder.behind(state, "revalidate")
        elif self._refresher.is_watching(entry, now) and self._refresher.is_due(entry, now):
            usage = found.answer.usage
            tokens = usage.total if usage else (len(state.call.request.body) + len(entry.value)) / 4
            money = self._access.ledger.cost(state.query.model, found.answer.version, usage)
            if not self._forwarder.is_fetching(state) and self._refresher.afford(tokens, money, now):
                self._forwarder.behind(state, "refresh")

    async def _pass_through(self, request: Request, context: Context, upstream: Upstream) -> Reply:
        self._store.counters.meter(Layer.ANSWER).bypass("route")
        try:
            reply = await upstream.send(Call(_outgoing(request), context.scope, began_at=self._store.clock()))
        except UpstreamError as error:
            return replies.refusal(None, error.status, str(error))
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", "route"))
        return reply


def _chosen(upstream: Upstream | ServiceSelector, request: Request, model: str) -> Upstream:
    return upstream.choose(request, model) if isinstance(upstream, ServiceSelector) else upstream


async def _refuse(api: Api | None, error: BadRequest) -> Reply:
    return replies.refusal(api, error.status, str(error))


def _outgoing(request: Request) -> Request:
    """The cache's own headers stop here."""
    headers = [header for header in request.headers if not header[0].startswith(b"rehit-")]
    return (
        request if len(headers) == len(request.headers) else msgspec.structs.replace(request, headers=headers)
    )
