"""Looks for a stored answer to a request: exactly, then in the group's pool, then by meaning."""

from msgspec import Struct

from rehit.core.entry import Entry
from rehit.core.keys import derive_key
from rehit.pipeline.lookup.store_access import Shelf
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.reply.answers import stored_answer
from rehit.pipeline.request.state import Job
from rehit.protocols.base import Answer


class Found(Struct):
    entry: Entry
    answer: Answer
    content_type: str
    body: bytes
    detail: str  # exact, semantic, pinned or stale


class Finder:
    def __init__(self, shelf: Shelf, matcher: Matcher | None) -> None:
        self._shelf = shelf
        self._matcher = matcher

    async def find(self, job: Job) -> Found | str:
        """What to serve, or the reason for the miss. Notes on the job where a new answer should go."""
        own, *pools = job.context.placement.reads
        job.key = job.store_as = job.key_in(own)
        (job.previous,) = await self._shelf.store.aget_many((job.key,))
        if job.previous is None:
            found: Found | str = "store-error" if self._shelf.store.problem else "absent"
        else:
            found = await self.try_entry(job, job.previous, job.context.controls.stale_while_revalidate)
            if found == "form":
                found = await self._other_form(job, job.previous)
        if isinstance(found, Found):
            return found
        for pool in pools:
            (entry,) = await self._shelf.store.aget_many((job.key_in(pool),))
            if entry is not None and isinstance(pooled := await self.try_entry(job, entry), Found):
                return pooled
        if self._matcher is not None:
            found = await self._by_meaning(job, found)
            # An identical request may have been answered while this one was being embedded.
            if isinstance(found, str) and job.previous is None:
                job.previous = self._shelf.store.peek(job.store_as)
                if job.previous is not None and isinstance(
                    late := await self.try_entry(job, job.previous), Found
                ):
                    job.match = None
                    return late
        return found

    async def try_entry(self, job: Job, entry: Entry, grace: float = 0.0) -> Found | str:
        answer = stored_answer(entry)
        if answer is None:
            return "unreadable"
        if objection := await self._shelf.objection(job, entry, grace):
            return objection
        rendered = job.api.render(job.query, answer)
        if rendered is None:
            return "form"
        return Found(entry, answer, *rendered, exact_detail(entry, self._shelf.store.clock()))

    async def _other_form(self, job: Job, main: Entry) -> Found | str:
        """An answer that cannot take this form stays as it is, and the form gets an entry under it."""
        job.store_as = derive_key(main.layer, main.tenant, main.namespace, job.key, job.query.form)
        (job.previous,) = await self._shelf.store.aget_many((job.store_as,))
        if job.previous is None or job.previous.created_at < main.created_at:
            return "form"
        return await self.try_entry(job, job.previous, job.context.controls.stale_while_revalidate)

    async def _by_meaning(self, job: Job, reason: str) -> Found | str:
        controls = job.context.controls
        if self._matcher is None or controls.sample != 1 or job.store_as != job.key:
            return reason
        max_error = 0.0 if controls.exact_only else controls.max_error
        match = job.match = await self._matcher.look_up(
            job.call, job.source, job.key, max_error, job.upstream
        )
        if match is None:
            return reason
        if match.detail == "pinned" and not (
            match.entry and controls.accepts(match.entry, job.call.began_at)
        ):
            job.store_as = ""  # or one refresh would hide the pinned answer for a whole life
        if reason in ("no-cache", "credential"):
            return reason
        if match.answer is None or match.entry is None:
            return (match.detail or reason) if reason == "absent" else reason
        if objection := await self._shelf.objection(job, match.entry):
            return objection
        rendered = job.api.render(job.query, match.answer)
        return "form" if rendered is None else Found(match.entry, match.answer, *rendered, match.detail)


def exact_detail(entry: Entry, now: float) -> str:
    if entry.pinned:
        return "pinned"
    return "exact" if now < entry.fresh_until else "stale"
