"""Shadow mode: every request is forwarded, and what would have hit is compared with the real answer."""

from collections.abc import Callable

from rehit.pipeline.forward.fetch import Fetch
from rehit.pipeline.lookup.lookup import Found
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Answer
from rehit.protocols.screening import all_text
from rehit.protocols.text import TextApi


class Shadow:
    def __init__(self, access: StoreAccess, judge: Matcher | None) -> None:
        self._access = access
        self._judge = judge

    def comparison(self, state: RequestState, found: Found) -> Callable[[Fetch], None]:
        """Counts the would-be hit, and returns what to call when the real answer is there."""
        counters, usage = self._access.store.counters, found.answer.usage
        counters.add("shadow_hits", match=found.detail)
        counters.add("shadow_tokens", usage.total if usage else 0)
        money = self._access.ledger.cost(state.query.model, found.answer.version, usage)
        if money is not None:
            counters.add("shadow_money", money)
        if state.match is not None and found.entry is state.match.entry:
            state.match.served()
        # A real hit would have taught the matcher nothing and left the entry as it was.
        state.store_as, state.match = "", None

        def compare(fetch: Fetch) -> None:
            if fetch.answer is not None:
                self._access.background.start(self._compare(state, found, fetch.answer))

        return compare

    async def _compare(self, state: RequestState, found: Found, real: Answer) -> None:
        verdict = await self._verdict(state, found.answer, real)
        self._access.store.counters.add("shadow_checks", match=found.detail, verdict=verdict)

    async def _verdict(self, state: RequestState, cached: Answer, real: Answer) -> str:
        api = state.api
        if not isinstance(api, TextApi):
            return "identical" if all_text(cached) == all_text(real) else "different"
        if api.content(cached) == api.content(real):
            return "identical"
        one, other = api.answer_text(cached), api.answer_text(real)
        if (
            self._judge
            and one
            and other
            and await self._judge.same_answer(state.call, state.upstream, one, other)
        ):
            return "equivalent"
        return "different"
