"""Answers a run's requests from the usual store, through the pipeline."""

from contextlib import AsyncExitStack
from functools import partial
from typing import Self

from msgspec.structs import replace

from rehit.core.entry import FOREVER, Entry, Layer
from rehit.core.keys import derive_key
from rehit.gateway.unrecorded import explain_unrecorded
from rehit.pipeline.exchange import Call, Continuation, Reply, Request, Upstream, header_value
from rehit.pipeline.pipeline import Pipeline
from rehit.protocols.registry import find_api
from rehit.run.tally import Tally
from rehit.run.upstreams import Destination, has_placeholder_key, this_user
from rehit.semantic.factory import open_matcher
from rehit.settings.gateway import Settings
from rehit.upstreams.offline import OfflineUpstream


class StoredAnswers:
    """The pipeline and its store, with every request marked as part of one run."""

    def __init__(self, settings: Settings, run: str, stack: AsyncExitStack) -> None:
        store = self._store = stack.enter_context(settings.open_store())
        self.tally = Tally()
        self.tally.follow(store.counters)
        # No credential is checked with the upstream: that would be a call which the program did not make.
        self._options = replace(settings.pipeline_options(), recheck_credentials=0, leases=store.is_remote)
        self._matcher = open_matcher(store, settings.semantic_options(), settings.prices)
        self._pipeline = Pipeline(store, self._options, self._matcher)
        stack.push_async_callback(self._pipeline.aclose)
        self._run = (b"rehit-run", run.encode())
        self._is_offline = settings.offline
        self._noted: set[tuple[str, str]] = set()

    async def started(self) -> Self:
        await self._matcher.start()
        return self

    def answer(self, request: Request, destination: Destination) -> Reply | Continuation:
        if not header_value(request.headers, b"rehit-run"):
            request.headers = [*request.headers, self._run]
        if not self._is_offline:
            return partial(self._answer_online, request, destination.upstream)
        service = destination.upstream.service
        if has_placeholder_key(request) and (last := self._store.get(_last_account_key(service))):
            request.account = last.value.decode()
        return self._pipeline.begin(request, OfflineUpstream(service, self._explain))

    def _explain(self, call: Call) -> str:
        self.tally.refusals.append(message := explain_unrecorded(self._store, self._options, call))
        return message

    async def _answer_online(self, request: Request, upstream: Upstream) -> Reply:
        """Notes whose answers these are, so that a later offline run finds them without the key."""
        reply = await self._pipeline.handle(request, upstream)
        api = find_api(request.method, request.path, request.body)
        if reply.status == 200 and api is not None:
            context = self._pipeline.contexts.of(request, api)
            # A cookie that the upstream set would make this another account than the one with the answers.
            is_new = not context.cookies and (upstream.service, context.account) not in self._noted
            if is_new and context.scope.may_store:
                self._noted.add((upstream.service, context.account))
                entry = Entry(
                    key=_last_account_key(upstream.service),
                    layer=Layer.ROUTE,
                    value=context.account.encode(),
                    created_at=self._store.clock(),
                    fresh_until=FOREVER,
                    keep_until=FOREVER,
                    tenant=context.scope.tenant,
                    tags=context.scope.tags,
                )
                await self._store.aput_many((entry,))
        return reply


def _last_account_key(service: str) -> str:
    return derive_key(Layer.ROUTE, "", "", "last account 1", service, this_user())
