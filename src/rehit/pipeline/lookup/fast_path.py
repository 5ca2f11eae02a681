"""Plain hits, found without waiting. Whatever needs a decision takes the pipeline's full path."""

from time import perf_counter
from typing import NamedTuple

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Reply, ServiceSelector, Upstream
from rehit.pipeline.lookup.lookup import exact_detail
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.reply import replies
from rehit.pipeline.reply.answers import answer_headers, stored_answer
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Api, Query
from rehit.protocols.openai.embeddings import EmbeddingsApi

_MAX_REMEMBERED = 32_768
_MAX_ANSWER_BYTES = 1 << 18  # a longer answer is sent at the pace of its client


class _Shortcut(NamedTuple):
    """What parsing a request led to, so that the same bytes need no parsing again."""

    key: str
    form: str
    upstream: Upstream | None  # a directory's choice
    service: str


class FastPath:
    """A `digest` stands for a request's body and all of its URL and headers that matters."""

    def __init__(self, access: StoreAccess, refresher: Refresher) -> None:
        self._access = access
        self._store = access.store
        self._refresher = refresher
        self._known: dict[bytes, _Shortcut] = {}
        self._may_look_up = not (access.store.is_remote or access.rules or access.options.shadow)
        self._is_hitting = False

    def note(self, digest: bytes, state: RequestState, was_chosen: bool) -> None:
        """The full path has dealt with these bytes."""
        self._is_hitting = state.was_hit
        if state.store_as and not self._access.options.shadow:
            chosen = state.upstream if was_chosen else None
            self._remember(digest, _Shortcut(state.store_as, state.query.form, chosen, state.service))

    def recall(
        self, digest: bytes, api: Api, context: Context, upstream: Upstream | ServiceSelector, started: float
    ) -> Reply | None:
        """A hit in the memory tier, on bytes seen before."""
        shortcut = self._known.get(digest)
        entry = shortcut and self._store.peek(shortcut.key)
        if not shortcut or not entry:
            return None
        if getattr(shortcut.upstream or upstream, "service", None) != shortcut.service:
            return None
        return self._hit(entry, shortcut, api, context, started)

    def look_up(
        self, digest: bytes, api: Api, query: Query, context: Context, upstream: Upstream, started: float
    ) -> Reply | None:
        """A hit in a local store. A miss reads the store twice, so it is tried only while requests hit."""
        if not (self._is_hitting and self._may_look_up) or query.bypass or isinstance(api, EmbeddingsApi):
            return None
        service = upstream.service
        key = context.key(context.scope.tenant, api, service, query.identity)
        shortcut, entry = _Shortcut(key, query.form, None, service), self._store.get(key)
        reply = None if entry is None else self._hit(entry, shortcut, api, context, started)
        self._is_hitting = reply is not None
        if reply is not None:
            self._remember(digest, shortcut)
        return reply

    def _remember(self, digest: bytes, shortcut: _Shortcut) -> None:
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        self._known[digest] = shortcut

    def _hit(
        self, entry: Entry, shortcut: _Shortcut, api: Api, context: Context, started: float
    ) -> Reply | None:
        answer, now, access = stored_answer(entry), self._store.clock(), self._access
        if (
            answer is None
            or entry.parent
            or answer.form != shortcut.form
            or len(answer.body) > _MAX_ANSWER_BYTES
            or (entry.tags != context.scope.tags and not set(entry.tags).issuperset(context.scope.tags))
            or self._refresher.is_watching(entry, now)
            or access.objection_now(context, shortcut.service, entry, now)
        ):
            return None
        detail = exact_detail(entry, now)
        access.ledger.saved(api.layer, entry.model, answer.version, answer.usage, entry.seconds)
        self._store.counters.meter(api.layer).hit(perf_counter() - started, detail)
        headers = answer_headers(api, answer.content_type, answer.body)
        return replies.hit(headers, answer.body, entry, entry.key, detail, now)
