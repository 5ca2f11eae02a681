"""Looks for a stored answer to a request: exactly, then in the group's pool, then by meaning."""

from msgspec import Struct

from rehit.core.entry import Entry
from rehit.core.keys import derive_key
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.reply.answers import stored_answer
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Answer


class Found(Struct):
    entry: Entry
    answer: Answer
    content_type: str
    body: bytes
    detail: str  # exact, semantic, pinned or stale


class Lookup:
    def __init__(self, access: StoreAccess, matcher: Matcher | None) -> None:
        self._access = access
        self._matcher = matcher

    async def find(self, state: RequestState) -> Found | str:
        """What to serve, or the reason for the miss. Notes on the state where a new answer should go."""
        own, *pools = state.context.placement.reads
        state.key = state.store_as = state.key_in(own)
        (state.previous,) = await self._access.store.aget_many((state.key,))
        if state.previous is None:
            found: Found | str = "store-error" if self._access.store.problem else "absent"
        else:
            found = await self.try_entry(state, state.previous, state.context.controls.stale_while_revalidate)
            if found == "form":
                found = await self._other_form(state, state.previous)
        if isinstance(found, Found):
            return found
        for pool in pools:
            (entry,) = await self._access.store.aget_many((state.key_in(pool),))
            if entry is not None and isinstance(pooled := await self.try_entry(state, entry), Found):
                return pooled
        if self._matcher is not None:
            found = await self._by_meaning(state, found)
            # An identical request may have been answered while this one was being embedded.
            if isinstance(found, str) and state.previous is None:
                state.previous = self._access.store.peek(state.store_as)
                if state.previous is not None and isinstance(
                    late := await self.try_entry(state, state.previous), Found
                ):
                    state.match = None
                    return late
        return found

    async def try_entry(self, state: RequestState, entry: Entry, grace: float = 0.0) -> Found | str:
        answer = stored_answer(entry)
        if answer is None:
            return "unreadable"
        if objection := await self._access.objection(state, entry, grace):
            return objection
        rendered = state.api.render(state.query, answer)
        if rendered is None:
            return "form"
        return Found(entry, answer, *rendered, exact_detail(entry, self._access.store.clock()))

    async def _other_form(self, state: RequestState, main: Entry) -> Found | str:
        """An answer that cannot take this form stays as it is, and the form gets an entry under it."""
        state.store_as = derive_key(main.layer, main.tenant, main.namespace, state.key, state.query.form)
        (state.previous,) = await self._access.store.aget_many((state.store_as,))
        if state.previous is None or state.previous.created_at < main.created_at:
            return "form"
        return await self.try_entry(state, state.previous, state.context.controls.stale_while_revalidate)

    async def _by_meaning(self, state: RequestState, reason: str) -> Found | str:
        controls = state.context.controls
        if self._matcher is None or controls.sample != 1 or state.store_as != state.key:
            return reason
        max_error = 0.0 if controls.exact_only else controls.max_error
        match = state.match = await self._matcher.look_up(
            state.call, state.source, state.key, max_error, state.upstream
        )
        if match is None:
            return reason
        if match.detail == "pinned" and not (
            match.entry and controls.accepts(match.entry, state.call.began_at)
        ):
            state.store_as = ""  # or one refresh would hide the pinned answer for a whole life
        if reason in ("no-cache", "credential"):
            return reason
        if match.answer is None or match.entry is None:
            return (match.detail or reason) if reason == "absent" else reason
        if objection := await self._access.objection(state, match.entry):
            return objection
        rendered = state.api.render(state.query, match.answer)
        return "form" if rendered is None else Found(match.entry, match.answer, *rendered, match.detail)


def exact_detail(entry: Entry, now: float) -> str:
    if entry.pinned:
        return "pinned"
    return "exact" if now < entry.fresh_until else "stale"
