"""Shadow mode: every request is forwarded, and what would have hit is compared with the real answer."""

from collections.abc import Callable

from rehit.pipeline.forward.fetch import Fetch
from rehit.pipeline.lookup.lookup import Found
from rehit.pipeline.lookup.store_access import Shelf
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.request.state import Job
from rehit.protocols.base import Answer
from rehit.protocols.screening import all_text
from rehit.protocols.text import TextApi


class Shadow:
    def __init__(self, shelf: Shelf, judge: Matcher | None) -> None:
        self._shelf = shelf
        self._judge = judge

    def comparison(self, job: Job, found: Found) -> Callable[[Fetch], None]:
        """Counts the would-be hit, and returns what to call when the real answer is there."""
        counters, usage = self._shelf.store.counters, found.answer.usage
        counters.add("shadow_hits", match=found.detail)
        counters.add("shadow_tokens", usage.total if usage else 0)
        money = self._shelf.ledger.cost(job.query.model, found.answer.version, usage)
        if money is not None:
            counters.add("shadow_money", money)
        if job.match is not None and found.entry is job.match.entry:
            job.match.served()
        # A real hit would have taught the matcher nothing and left the entry as it was.
        job.store_as, job.match = "", None

        def compare(fetch: Fetch) -> None:
            if fetch.answer is not None:
                self._shelf.background.start(self._compare(job, found, fetch.answer))

        return compare

    async def _compare(self, job: Job, found: Found, real: Answer) -> None:
        verdict = await self._verdict(job, found.answer, real)
        self._shelf.store.counters.add("shadow_checks", match=found.detail, verdict=verdict)

    async def _verdict(self, job: Job, cached: Answer, real: Answer) -> str:
        api = job.api
        if not isinstance(api, TextApi):
            return "identical" if all_text(cached) == all_text(real) else "different"
        if api.content(cached) == api.content(real):
            return "identical"
        one, other = api.answer_text(cached), api.answer_text(real)
        if (
            self._judge
            and one
            and other
            and await self._judge.same_answer(job.call, job.upstream, one, other)
        ):
            return "equivalent"
        return "different"
