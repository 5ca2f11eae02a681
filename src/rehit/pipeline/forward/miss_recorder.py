"""What becomes of the upstream's answer to one miss."""

import logging
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.core.reasons import Reason
from rehit.pipeline.decide import Forward, Serve
from rehit.pipeline.exchange import Headers
from rehit.pipeline.forward.entry_writer import EntryWriter
from rehit.pipeline.lookup.credential_check import CredentialCheck
from rehit.pipeline.lookup.forgone import ForgoneHits
from rehit.pipeline.lookup.lookup import Found, Lookup
from rehit.pipeline.reply.answers import answer_meta
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.cookies import UpstreamCookies
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.usability.check import Usability
from rehit.protocols.base import Answer, Unstorable
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")


class Miss(Struct):
    """One upstream call, and what has come of it so far."""

    state: RequestState
    forward: Forward
    tags: dict[str, None]  # those of every caller who shares the call, in order
    answer: Answer | None = None
    stored: bool = False
    collapsed: bool = False  # another process made the call
    unstored_because: str = ""


@dataclass(eq=False)
class MissRecorder:
    """Counts what each answer cost, stores it, and passes it on to the semantic cache."""

    _store: TieredStore
    _lookup: Lookup
    _writer: EntryWriter
    _ledger: Ledger
    _credentials: CredentialCheck
    _usability: Usability
    _forgone: ForgoneHits
    _cookies: UpstreamCookies
    max_answer_bytes: int

    async def note_reply(self, state: RequestState, status: int, headers: Headers, body: bytes = b"") -> None:
        """What a reply says of its caller. Pass the body of one that failed."""
        context = state.request.context
        if status == 200:
            await self._cookies.record(context, headers, state.call.began_at, state.call.scope.may_store)
        else:
            self._credentials.note_failure(context, state.request.service, status, body)

    def note_accepted(self, state: RequestState) -> None:
        self._credentials.note_accepted(state.request.context, state.request.service, state.call.began_at)

    async def record(self, miss: Miss, answer: Answer | Unstorable, seconds: float) -> None:
        """Never raises: the caller gets the answer even if it cannot be stored."""
        try:
            await self._record(miss, answer, seconds)
        except Exception:
            log.exception("An answer could not be stored.")

    async def stored_meanwhile(self, miss: Miss) -> Found | None:
        """The answer, if another process has stored one since the look-up."""
        state = miss.state
        (entry,) = await self._store.aget_many((miss.forward.store_as,))
        if entry is None or (state.previous and entry.created_at <= state.previous.created_at):
            return None
        decision, found = await self._lookup.consider(state, entry)
        if found is None or type(decision) is not Serve:
            return None
        self._store.add_tags((entry.key,), tuple(miss.tags), state.call.began_at)
        miss.answer, miss.collapsed = found.answer, True
        return found

    async def _record(self, miss: Miss, answer: Answer | Unstorable, seconds: float) -> None:
        state = miss.state
        if isinstance(answer, Unstorable):
            miss.unstored_because = answer.reason
            if answer.usage is not None:
                self._ledger.spent(state, "", answer.usage)
            return
        miss.answer = answer
        self._ledger.spent(state, answer.version, answer.usage)
        self.note_accepted(state)
        if not miss.forward.store_as:
            if miss.forward.reason in (Reason.SAMPLED, Reason.REMOTE_CONTENT):
                self._forgone.note(state.request, answer.usage)
            return
        if self._writer.is_excluded(state, answer):
            miss.unstored_because = Reason.RULE
            return
        is_usable = await self._usability.of_answer(state.request.api, state.query, answer)
        answer.reply = None
        self._forgone.note(state.request, answer.usage, was_unusable=not is_usable)
        if not is_usable:
            miss.unstored_because = Reason.UNUSABLE
            self._store.counters.add("unusable_answers")
            return
        entry = self._entry(miss, answer, seconds)
        if entry is not None:
            replaces = state.previous is not None
            miss.stored = await self._writer.put(state, (entry,), (state.query.identity,), replaces)
        if state.match is not None:
            await state.match.learn(answer, entry if miss.stored else None)
        if entry is not None and len(miss.tags) > len(entry.tags):  # more callers have joined meanwhile
            self._store.add_tags((entry.key,), tuple(miss.tags), state.call.began_at)

    def _entry(self, miss: Miss, answer: Answer, seconds: float) -> Entry | None:
        state, key = miss.state, miss.forward.store_as
        if len(answer.body) > self.max_answer_bytes:
            miss.unstored_because = Reason.TOO_LARGE
            return None
        if state.upstream.service != state.request.service:  # it changed during the call
            return None
        now = self._store.clock()
        if (expiry := state.request.api.expiry(answer, now)) <= now:
            miss.unstored_because = Reason.EXPIRED
            return None
        cost = self._ledger.cost(state.query.model, answer.version, answer.usage)
        meta = answer_meta(state.request.api, answer)
        entry = self._writer.entry(state, key, answer.body, meta, state.call.request.body, cost, seconds)
        parent = "" if key == state.request.key else state.request.key
        times = {name: min(getattr(entry, name), expiry) for name in ("fresh_until", "keep_until")}
        return replace(entry, tags=tuple(miss.tags), parent=parent, **times)
