"""Looks for a stored answer to a request: exactly, then in the group's pool, then by meaning."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from rehit.core.entry import Entry
from rehit.core.keys import derive_key
from rehit.core.reasons import Reason
from rehit.pipeline.decide import Bypass, Decision, Forward, Refuse, Serve, miss
from rehit.pipeline.lookup.entry_checks import EntryChecks
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.reply.answers import stored_answer
from rehit.pipeline.request.reader import KeyedRequest
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.usability.check import Usability
from rehit.protocols.base import Answer
from rehit.stores.tiered.store import TieredStore


class Found(Struct):
    """A stored answer, in the form that the request asks for."""

    entry: Entry
    answer: Answer
    content_type: str
    body: bytes


class Resolution(NamedTuple):
    decision: Decision
    found: Found | None = None  # what to serve, or the fallback of a `Forward` that has one


class Lookup:
    """Reads each entry that might answer a request, until `decide` accepts one."""

    def __init__(
        self, store: TieredStore, checks: EntryChecks, usability: Usability, matcher: Matcher | None
    ) -> None:
        self._usability = usability
        self._store = store
        self._checks = checks
        self._matcher = matcher

    async def find(self, state: RequestState) -> Resolution:
        """If nothing may be served, the result is that of the caller's own entry."""
        request = state.request
        if request.bypass:
            return await self.consider(state, None)
        own = await self._own_entry(state)
        if isinstance(missed := own.decision, Serve):
            return own
        for pool in request.context.placement.reads[1:]:
            (entry,) = await self._store.aget_many((state.key_in(pool),))
            if isinstance((pooled := await self.consider(state, entry, is_own=False)).decision, Serve):
                return pooled
        if self._matcher is None or request.sample != 1 or missed.reason is Reason.FORM:
            return own
        return await self._by_meaning(state, self._matcher, missed, own.found)

    async def consider(
        self,
        state: RequestState,
        entry: Entry | None,
        *,
        answer: Answer | None = None,
        request: KeyedRequest | None = None,
        is_own: bool = True,
    ) -> Resolution:
        """Decides on one entry. Pass `answer` if it is not the one that the entry holds."""
        answer = answer or (stored_answer(entry) if entry else None)
        rendered = state.request.api.render(state.query, answer) if answer else None
        is_usable = not (entry and answer) or await self._usability.of_entry(
            state.request.api, state.query, entry, answer
        )
        decision = await self._checks.decide(
            state,
            entry,
            request=request,
            is_own=is_own,
            is_readable=bool(answer),
            is_usable=is_usable,
            fits_form=bool(rendered),
        )
        return Resolution(
            decision, Found(entry, answer, *rendered) if entry and answer and rendered else None
        )

    async def _own_entry(self, state: RequestState) -> Resolution:
        request = state.request
        (main,) = (state.previous,) = await self._store.aget_many((request.key,))
        if main is None and self._store.problem:
            return Resolution(miss(request, Reason.STORE_ERROR))
        result = await self.consider(state, main)
        if main is None or isinstance(result.decision, Serve) or result.decision.reason is not Reason.FORM:
            return result
        # The entry cannot take this form, so the form has an entry of its own, as a child of the first.
        key = derive_key(main.layer, main.tenant, main.namespace, request.key, request.form)
        request = replace(request, key=key)
        (state.previous,) = await self._store.aget_many((key,))
        if state.previous is None or state.previous.created_at < main.created_at:
            return Resolution(miss(request, Reason.FORM))
        return await self.consider(state, state.previous, request=request)

    async def _by_meaning(
        self, state: RequestState, matcher: Matcher, missed: Forward | Bypass | Refuse, fallback: Found | None
    ) -> Resolution:
        request, call = state.request, state.call
        controls, reason = request.context.controls, missed.reason
        if state.previous is not None and state.previous.parent:
            return Resolution(missed, fallback)
        is_a_sample = request.is_sampled or state.is_numbered  # only a pinned row may answer it
        max_error = 0.0 if controls.exact_only or is_a_sample else controls.max_error
        match = state.match = await matcher.look_up(
            call, state.audience, request.key, max_error, state.upstream
        )
        if match is not None and is_a_sample and match.detail != "pinned":
            match = state.match = None
        if match is not None:
            is_pinned = match.detail == "pinned"
            if match.entry and match.answer and reason not in (Reason.NO_CACHE, Reason.CREDENTIAL):
                decision, found = await self.consider(state, match.entry, answer=match.answer, is_own=False)
                if isinstance(decision, Serve):
                    return Resolution(Serve("pinned" if is_pinned else "semantic"), found)
                reason = decision.reason
            elif reason is Reason.ABSENT and match.detail in list(Reason):
                reason = Reason(match.detail)
            if is_pinned and isinstance(missed, Forward):
                # An exact entry is read first, so it would hide the pinned answer until it expired.
                missed = replace(missed, store_as="", may_share=False)
        # An identical request may have been answered while this one was being embedded.
        if state.previous is None and (late := self._store.peek(request.key)):
            state.previous = late
            if isinstance((result := await self.consider(state, late)).decision, Serve):
                state.match = None
                return result
        return Resolution(replace(missed, reason=reason), fallback)
