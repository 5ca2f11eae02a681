"""Answers plain hits without waiting for anything. Every other request takes the pipeline's full path."""

from msgspec import Struct

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.core.prices import Usage
from rehit.pipeline.decide import Serve, decide
from rehit.pipeline.exchange import Headers, Reply, Selection, ServiceSelector, Upstream
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.lookup.refresh import Refresher
from rehit.pipeline.reply import replies
from rehit.pipeline.reply.answers import answer_headers, stored_answer
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.reader import KeyedRequest
from rehit.pipeline.usability.check import Usability
from rehit.stores.tiered.store import TieredStore

_MAX_REMEMBERED = 16_384


class _Known(Struct, gc=False):
    """What a request's bytes led to. It holds no prompt and no answer."""

    request: KeyedRequest
    selected: Selection | None
    # These are set by a hit, and hold for as long as the entry has these very `meta` and `tags` objects.
    meta: object = None
    tags: object = None
    version: str = ""
    usage: Usage | None = None
    headers: Headers = []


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
        self._known: BoundedMap[bytes, _Known] = BoundedMap(_MAX_REMEMBERED)
        self._is_hitting = False

    def remember(
        self, digest: bytes, request: KeyedRequest, selected: Selection | None, was_hit: bool
    ) -> None:
        self._is_hitting = was_hit
        self._known[digest] = _Known(request, selected)

    def recall(self, digest: bytes, upstream: Upstream | ServiceSelector, started: float) -> Reply | None:
        """A hit in the memory tier, on bytes that were seen before."""
        known = self._known.get(digest)
        if known is None or (entry := self._store.peek(known.request.key)) is None:
            return None
        selection = known.selected
        if (
            selection is not None and selection.selector is not upstream
        ):  # the same bytes under another prefix
            return None
        if (
            getattr(upstream if selection is None else selection.upstream, "service", None)
            != known.request.service
        ):
            return None
        return self._hit(known, entry, started)

    def look_up(self, digest: bytes, request: KeyedRequest, started: float) -> Reply | None:
        """A hit in a local store. A miss here reads the store twice, so it is tried only after a hit."""
        if not self._is_hitting or self._store.is_remote:
            return None
        entry, known = self._store.get(request.key), _Known(request, None)
        reply = None if entry is None else self._hit(known, entry, started)
        self._is_hitting = reply is not None
        if self._store.options.memory_bytes:  # `recall` looks only there
            self._known[digest] = known
        return reply

    def _hit(self, known: _Known, entry: Entry, started: float) -> Reply | None:
        request, now = known.request, self._store.clock()
        is_prepared = entry.meta is known.meta and entry.tags is known.tags
        if not (is_prepared or self._prepare(known, entry)) or self._refresher.is_watching(entry, now):
            return None
        candidate = self._checks.plain_candidate(request, entry, now)
        if candidate is None or type(decision := decide(request, candidate, now)) is not Serve:
            return None
        self._ledger.hit(
            request, decision.kind, started, entry.model, known.version, known.usage, entry.seconds
        )
        return replies.hit(known.headers.copy(), entry.value, entry, entry.key, decision.kind, now)

    def _prepare(self, known: _Known, entry: Entry) -> bool:
        """False if there is more to do than to send the stored bytes."""
        request, answer = known.request, stored_answer(entry)
        if (
            answer is None
            or answer.form != request.form
            or (answer.echo != request.echo and request.api.echo_fields)
            or not (answer.is_checked or self._usability.known(entry, answer))
            or (entry.tags != request.scope.tags and not set(entry.tags).issuperset(request.scope.tags))
        ):
            return False
        known.version, known.usage = answer.version, answer.usage
        known.headers = answer_headers(request.api, answer.content_type, answer.body)
        # An unchecked answer may be served only because it is pinned, which can change.
        known.meta, known.tags = entry.meta if answer.is_checked else None, entry.tags
        return True
