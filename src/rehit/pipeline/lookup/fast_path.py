"""Answers plain hits without waiting for anything. Every other request takes the pipeline's full path."""

from time import perf_counter

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.pipeline.decide import Serve, decide
from rehit.pipeline.exchange import Reply, ServiceSelector, Upstream
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.reply import replies
from rehit.pipeline.reply.answers import answer_headers, stored_answer
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.reader import KeyedRequest
from rehit.pipeline.usability.check import Usability
from rehit.stores.tiered.store import TieredStore

_MAX_REMEMBERED = 16_384
_MAX_ANSWER_BYTES = 1 << 18  # a longer answer is sent at the pace of its client


class FastPath:
    """Remembers the key that a request's bytes led to, so that a repeat needs no parsing.

    A `digest` is a hash of a request's body, its URL and the headers that matter.
    """

    def __init__(
        self,
        store: TieredStore,
        checks: EntryChecks,
        refresher: Refresher,
        ledger: Ledger,
        usability: Usability,
    ) -> None:
        self._usability = usability
        self._store = store
        self._checks = checks
        self._refresher = refresher
        self._ledger = ledger
        self._known: BoundedMap[bytes, tuple[KeyedRequest, Upstream | None]] = BoundedMap(_MAX_REMEMBERED)
        self._is_hitting = False

    def remember(
        self, digest: bytes, request: KeyedRequest, selected: Upstream | None, was_hit: bool
    ) -> None:
        """`selected` is the upstream that a service selector chose, if there is one."""
        self._is_hitting = was_hit
        self._known[digest] = (request, selected)

    def recall(self, digest: bytes, upstream: Upstream | ServiceSelector, started: float) -> Reply | None:
        """A hit in the memory tier, on bytes that were seen before."""
        known = self._known.get(digest)
        if known is None or (entry := self._store.peek(known[0].key)) is None:
            return None
        request, selected = known
        if getattr(selected or upstream, "service", None) != request.service:
            return None
        return self._hit(request, entry, started)

    def look_up(self, digest: bytes, request: KeyedRequest, started: float) -> Reply | None:
        """A hit in a local store. A miss here reads the store twice, so it is tried only after a hit."""
        if not self._is_hitting or self._store.is_remote:
            return None
        entry = self._store.get(request.key)
        reply = None if entry is None else self._hit(request, entry, started)
        self.remember(digest, request, None, reply is not None)
        return reply

    def _hit(self, request: KeyedRequest, entry: Entry, started: float) -> Reply | None:
        answer, now, tags = stored_answer(entry), self._store.clock(), request.scope.tags
        if (
            answer is None
            or answer.form != request.form
            or (answer.echo != request.echo and request.api.echo_fields)
            or not (answer.is_checked or self._usability.known(entry, answer))
            or len(answer.body) > _MAX_ANSWER_BYTES
            or (entry.tags != tags and not set(entry.tags).issuperset(tags))
            or self._refresher.is_watching(entry, now)
        ):
            return None  # there is more to do than to send the stored bytes
        candidate = self._checks.plain_candidate(request, entry, now)
        if candidate is None or type(decision := decide(request, candidate, now)) is not Serve:
            return None
        api = request.api
        self._ledger.saved(api.layer, entry.model, answer.version, answer.usage, entry.seconds)
        self._store.counters.meter(api.layer).hit(perf_counter() - started, decision.kind)
        headers = answer_headers(api, answer.content_type, answer.body)
        return replies.hit(headers, answer.body, entry, entry.key, decision.kind, now)
