"""The pipeline: a request goes in, and a stored or fresh reply comes out."""

from functools import partial
from time import perf_counter

from blake3 import blake3
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.core.reasons import Reason
from rehit.pipeline.background import LARGE_BYTES, Background, run_sized
from rehit.pipeline.embeddings.batch import Batch
from rehit.pipeline.embeddings.per_input import PerInputCache
from rehit.pipeline.exchange import (
    Call,
    Continuation,
    RepeatedHeaders,
    Reply,
    Request,
    Selection,
    ServiceSelector,
    Upstream,
    UpstreamError,
)
from rehit.pipeline.forward.entry_writer import EntryWriter
from rehit.pipeline.forward.forwarder import Forwarder
from rehit.pipeline.forward.miss_recorder import MissRecorder
from rehit.pipeline.full_path import FullPath
from rehit.pipeline.lookup.credential_check import CredentialCheck
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.lookup.fast_path import FastPath
from rehit.pipeline.lookup.forgone import ForgoneHits
from rehit.pipeline.lookup.lookup import Lookup
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.lookup.versions import Versions
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.cookies import UpstreamCookies
from rehit.pipeline.request.reader import KeyedRequest, RequestReader
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.samples import RunSamples
from rehit.pipeline.shadow import Shadow
from rehit.pipeline.single_flight import SingleFlight
from rehit.pipeline.usability.check import Usability
from rehit.protocols.base import Api, BadRequest, ParsedRequest
from rehit.protocols.per_input import PerInputApi
from rehit.protocols.registry import find_api
from rehit.stores.tiered.store import TieredStore

_DRAIN_SECONDS = 10.0
_HASH_STRIDE = 16 * 1024  # BLAKE3 takes this much in one vector step, and any remainder far more slowly

_Parsed = tuple[ParsedRequest, KeyedRequest, Upstream]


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
        store.history.prices = options.prices or store.history.prices
        credentials = self._credentials = CredentialCheck(
            options, background, self.contexts.without_credentials
        )
        versions = Versions(store, options.retire_versions)
        checks = EntryChecks(store, versions, credentials)
        writer = EntryWriter(store, options, self._reader.rules, versions, background)
        usability = self._usability = Usability()
        forgone = ForgoneHits(store, options.ttl)
        cookies = self._cookies = UpstreamCookies(store)
        lookup = Lookup(store, checks, usability, matcher)
        recorder = MissRecorder(
            store,
            lookup,
            writer,
            ledger,
            credentials,
            usability,
            forgone,
            cookies,
            options.max_answer_bytes,
        )
        forwarder = Forwarder(
            store.counters, SingleFlight(store), recorder, ledger, background, options.leases
        )
        batch = partial(Batch, store, checks, writer, ledger, recorder)
        self._per_input = PerInputCache(
            store, options, SingleFlight(store), background, forgone, ledger, batch
        )
        refresher = Refresher(options.refresh)
        self._fast_path = FastPath(store, checks, refresher, ledger, usability)
        self._shadow = Shadow(store.counters, ledger, background, matcher) if options.shadow else None
        samples = RunSamples(store, background)
        self._full_path = FullPath(
            store,
            lookup,
            self._fast_path,
            forwarder,
            writer,
            ledger,
            refresher,
            samples,
            forgone,
            self._shadow,
        )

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
            if len(request.body) > LARGE_BYTES:
                return partial(self._answer_large, request, api, context, upstream, started)
            digest = _digest(request, context)
            return self._fast_path.recall(digest, upstream, started) or self._begin_parsed(
                request, context, self._parse(request, api, context, upstream), digest, upstream, started
            )
        except BadRequest as error:
            return partial(_refuse, api, error)

    def upstream_cookies(self, context: Context) -> frozenset[str] | None:
        """Which of a handled request's cookies the upstream set. It only reads, so any thread may call it."""
        return self._cookies.known(context)

    def may_change(self, request: Request, entry: Entry) -> bool:
        """Whether the request carries a working credential of the tenant that owns the entry."""
        return self._credentials.may_change(self.contexts.of(request, None), entry, self._store.clock())

    async def aclose(self) -> None:
        await self.background.drain(_DRAIN_SECONDS)
        self._usability.close()
        if self._matcher is not None:
            await self._matcher.aclose()

    def _parse(
        self, request: Request, api: Api, context: Context, upstream: Upstream | ServiceSelector
    ) -> _Parsed | None:
        """None if the body has another API's shape. It changes nothing, so it may run in a thread."""
        if (query := self._reader.parse(request, api, context)) is None:
            return None
        selected = _selected(upstream, request, query.model)
        return query, self._reader.key(request, api, context, query, selected.service), selected

    def _begin_parsed(
        self,
        request: Request,
        context: Context,
        parsed: _Parsed | None,
        digest: bytes,
        upstream: Upstream | ServiceSelector,
        started: float,
    ) -> Reply | Continuation:
        if parsed is None:
            return partial(self._pass_through, request, context, _selected(upstream, request, ""))
        query, keyed, selected = parsed
        is_per_input = isinstance(keyed.api, PerInputApi) and not keyed.bypass
        is_plain = not (keyed.bypass or keyed.is_sampled or is_per_input or self._shadow)
        if is_plain and selected is upstream and (reply := self._fast_path.look_up(digest, keyed, started)):
            return reply
        call = Call(_outgoing(request), keyed.scope, keyed.api, query, self._store.clock())
        state = RequestState(keyed, query, call, selected, started)
        if is_per_input:
            return partial(self._per_input.answer, state)
        selection = None if selected is upstream else Selection(upstream, selected)
        return partial(self._full_path.answer, state, digest if is_plain else b"", selection)

    async def _answer_large(
        self,
        request: Request,
        api: Api,
        context: Context,
        upstream: Upstream | ServiceSelector,
        started: float,
    ) -> Reply:
        """As `begin`, but the body is hashed and parsed in a thread, while other clients are served."""
        size = len(request.body)
        digest = await run_sized(size, _digest, request, context)
        if reply := self._fast_path.recall(digest, upstream, started):
            return reply
        try:
            parsed = await run_sized(size, self._parse, request, api, context, upstream)
            begun = self._begin_parsed(request, context, parsed, digest, upstream, started)
        except BadRequest as error:
            return await _refuse(api, error)
        return begun if isinstance(begun, Reply) else await begun()

    async def _with_cookies_known(
        self, request: Request, context: Context, upstream: Upstream | ServiceSelector
    ) -> Reply:
        await self._cookies.look_up(context)
        return await self.handle(request, upstream)

    async def _pass_through(self, request: Request, context: Context, upstream: Upstream) -> Reply:
        self._ledger.pass_through(context.scope, request.path)
        try:
            reply = await upstream.send(Call(_outgoing(request), context.scope, began_at=self._store.clock()))
        except UpstreamError as error:
            return replies.refusal(None, error.status, str(error))
        if reply.status == 200 and request.method == "GET" and not request.query_string:  # so it is no login
            await self._cookies.record(context, reply.headers, self._store.clock(), may_store=True)
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", Reason.ROUTE))
        return reply


def _digest(request: Request, context: Context) -> bytes:
    body, size = request.body, len(request.body)
    if _HASH_STRIDE < size <= LARGE_BYTES:
        body = body.ljust(size + -size % _HASH_STRIDE)
    return b"%b%b%d" % (context.digest, blake3(body).digest(), size)


def _selected(upstream: Upstream | ServiceSelector, request: Request, model: str) -> Upstream:
    return upstream.choose(request, model) if isinstance(upstream, ServiceSelector) else upstream


async def _refuse(api: Api | None, error: BadRequest) -> Reply:
    return replies.refusal(api, error.status, str(error))


def _outgoing(request: Request) -> Request:
    """The request without the cache's own headers."""
    headers = request.headers
    memo = headers.memo if isinstance(headers, RepeatedHeaders) else {}
    if (outgoing := memo.get(_outgoing)) is None:
        outgoing = memo[_outgoing] = RepeatedHeaders([h for h in headers if not h[0].startswith(b"rehit-")])
    return replace(request, headers=outgoing)
