"""Shadow mode: every request is forwarded, and what would have hit is compared with the real answer."""

from collections.abc import Callable
from dataclasses import dataclass

from rehit.core.counters import Counters
from rehit.pipeline.background import Background
from rehit.pipeline.forward.miss_recorder import Miss
from rehit.pipeline.lookup.lookup import Found
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Answer
from rehit.protocols.screening import all_text
from rehit.protocols.text import TextApi


@dataclass(eq=False)
class Shadow:
    """Counts what the cache would have saved, and how often its answer differs from the real one."""

    _counters: Counters
    _ledger: Ledger
    _background: Background
    _judge: Matcher | None

    def comparison(self, state: RequestState, found: Found, kind: str) -> Callable[[Miss], None]:
        """Counts the would-be hit, and returns what to call when the real answer is there."""
        counters, usage = self._counters, found.answer.usage
        counters.add("shadow_hits", match=kind)
        counters.add("shadow_tokens", usage.total if usage else 0)
        money = self._ledger.prices.cost(state.query.model, found.answer.version, usage)
        if money is not None:
            counters.add("shadow_money", money)
        if state.match is not None and found.entry is state.match.entry:
            state.match.served()

        async def count_verdict(real: Answer) -> None:
            counters.add("shadow_checks", match=kind, verdict=await self._verdict(state, found.answer, real))

        def compare(miss: Miss) -> None:
            if miss.answer is not None:
                self._background.start(count_verdict(miss.answer))

        return compare

    async def _verdict(self, state: RequestState, cached: Answer, real: Answer) -> str:
        api, judge = state.request.api, self._judge
        if not isinstance(api, TextApi):
            return (
                "identical" if all_text(cached, api.framing) == all_text(real, api.framing) else "different"
            )
        if api.content(cached) == api.content(real):
            return "identical"
        one, other = api.answer_text(cached), api.answer_text(real)
        if judge and one and other and await judge.same_answer(state.call, state.upstream, one, other):
            return "equivalent"
        return "different"
