"""One call to the upstream: relayed as it arrives, judged, counted and stored."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from time import perf_counter

import msgspec

from rehit.cache.answers import answer_headers, answer_meta, stored_answer
from rehit.cache.exchange import Chunks, Reply, UpstreamError, discard, header_value
from rehit.cache.flight import Flight
from rehit.cache.job import Job
from rehit.cache.leases import turn
from rehit.cache.screening import all_text
from rehit.cache.shelf import Shelf
from rehit.core.entry import Entry
from rehit.protocols.base import Answer, Unfit

log = logging.getLogger("rehit")

_TAIL_BYTES = 64 * 1024
_TRAILER_SECONDS = 1.0  # how long a stream may stay open after its final event


class Fetch(Flight):
    """It runs in a task of its own, so that it outlives any one of its callers."""

    def __init__(self, job: Job, shelf: Shelf) -> None:
        super().__init__(shelf.options.max_answer_bytes)
        self.job = job
        self.purges = shelf.purges
        self.tags = dict.fromkeys(job.call.scope.tags)
        self.answer: Answer | None = None
        self.seconds = 0.0
        self.stored = False
        self.collapsed = False  # another process made the call
        self.unstored_because = ""
        self._shelf = shelf
        self._callbacks: list[Callable[[Fetch], None]] | None = []

    def start(self) -> None:
        self.task = self._shelf.background.start(self._run())
        # A task that is cancelled before its first step runs no `finally`.
        self.task.add_done_callback(self._end)

    def when_settled(self, callback: Callable[["Fetch"], None]) -> None:
        """Called once the outcome is known, ahead of the reply's last byte."""
        if self._callbacks is None:
            callback(self)
        else:
            self._callbacks.append(callback)

    async def _run(self) -> None:
        job = self.job
        try:
            options, store = self._shelf.options, self._shelf.store
            if options.leases and job.store_as and not (job.context.controls.no_cache or options.shadow):
                async with turn(store, job.store_as, self._stored_meanwhile, lambda: self.stored) as reply:
                    await (self._call() if reply is None else self._relay(reply))
            else:
                await self._call()
        except UpstreamError as error:
            self._announce()
            self.finish(error)

    def _end(self, _: object) -> None:
        self._announce()
        if not self.done:
            self.finish(UpstreamError("The call to the upstream was given up."))

    async def _stored_meanwhile(self) -> Reply | None:
        job, shelf = self.job, self._shelf
        (entry,) = await shelf.store.aget_many((job.store_as,))
        if entry is None or (job.previous and entry.created_at <= job.previous.created_at):
            return None
        answer = stored_answer(entry)
        rendered = answer and job.api.render(job.query, answer)
        if not rendered or await shelf.objection(job, entry):
            return None
        shelf.store.add_tags((entry.key,), tuple(self.tags), job.call.began_at)
        self.answer, self.seconds, self.collapsed = answer, entry.seconds, True
        return Reply(200, answer_headers(job.api, *rendered), rendered[1])

    async def _call(self) -> None:
        job, began = self.job, perf_counter()
        reply = await job.upstream.send(job.call)
        self._shelf.standing.note(job.context, job.service, reply.status, job.call.began_at)
        try:
            await self._relay(reply, began)
        finally:
            await discard(reply)

    async def _relay(self, reply: Reply, began: float = 0.0) -> None:
        content_type = header_value(reply.headers, b"content-type")
        if reply.status == 200 and content_type[:17].lower() == "text/event-stream":
            self.begin(reply.status, reply.headers)
            last = (
                reply.body
                if isinstance(reply.body, bytes)
                else await self._feed_until_ending(content_type, reply.body)
            )
            whole = await self._settle(content_type, None if self.overflowed else self.held() + last, began)
            if last:
                await self.feed(last)
            self.finish(None if whole else UpstreamError("The upstream's stream stopped before its end."))
            return
        body = reply.body if isinstance(reply.body, bytes) else await self._gather(reply, reply.body)
        if reply.status == 200:
            await self._settle(content_type, body, began)
        self._announce()
        if body is None:
            self.finish()
        else:
            self.complete(reply.status, reply.headers, body)

    async def _feed_until_ending(self, content_type: str, body: Chunks) -> bytes:
        """Returns the chunks from the final event on, unsent: the entry must be there when they arrive."""
        job, tail, chunks = self.job, b"", aiter(body)
        async for chunk in chunks:
            tail = tail[-_TAIL_BYTES:] + chunk
            # `is_ending` is only a quick guess, which an answer's own text can mislead.
            may_end = not self.overflowed and job.api.is_ending(tail)
            if may_end and isinstance(job.api.read(job.query, content_type, self.held() + chunk), Answer):
                return chunk + await _trailer(chunks)
            await self.feed(chunk)
        return b""

    async def _gather(self, reply: Reply, body: Chunks) -> bytes | None:
        """The whole body, or None if it was too long to hold and has been relayed in chunks."""
        held, size = [], 0
        async for chunk in body:
            held.append(chunk)
            size += len(chunk)
            if size > self._max_bytes:
                if not self.status:
                    self.begin(reply.status, reply.headers)
                await self.feed(b"".join(held))
                held.clear()
        return None if self.status else b"".join(held)

    async def _settle(self, content_type: str, body: bytes | None, began: float) -> bool:
        """False if the reply is a stream that was cut."""
        job, outcome = self.job, None
        try:
            if not self.collapsed:
                self.seconds = perf_counter() - began
                outcome = Unfit("too-large") if body is None else job.api.read(job.query, content_type, body)
                await self._take(outcome)
        except Exception:
            log.exception("An answer could not be stored.")
        self._announce()
        return not (isinstance(outcome, Unfit) and outcome.reason == "cut")

    async def _take(self, outcome: Answer | Unfit) -> None:
        job, shelf = self.job, self._shelf
        if isinstance(outcome, Unfit):
            self.unstored_because = outcome.reason
            if outcome.usage is not None:
                shelf.ledger.spent(job.api.layer, job.query.model, "", outcome.usage)
            return
        self.answer = outcome
        shelf.ledger.spent(job.api.layer, job.query.model, outcome.version, outcome.usage)
        if not job.store_as:
            return
        if shelf.rules.read_answers and shelf.excludes(job, all_text(outcome)):
            self.unstored_because = "rule"
            return
        entry = self._entry(outcome)
        if entry is not None:
            self.stored = await shelf.put(job, (entry,), (job.query.identity,), job.previous is not None)
        if job.match is not None:
            await job.match.learn(outcome, entry if self.stored else None)

    def _entry(self, answer: Answer) -> Entry | None:
        job = self.job
        if len(answer.body) > self._max_bytes or job.upstream.service != job.service:
            return None
        cost = self._shelf.ledger.cost(job.query.model, answer.version, answer.usage)
        meta = answer_meta(job.api, answer)
        entry = self._shelf.entry_for(
            job, job.store_as, answer.body, meta, job.call.request.body, cost, self.seconds
        )
        parent = "" if job.store_as == job.key else job.key
        return msgspec.structs.replace(entry, tags=tuple(self.tags), parent=parent)

    def _announce(self) -> None:
        callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback(self)


async def _trailer(chunks: AsyncIterator[bytes]) -> bytes:
    rest = []
    with suppress(TimeoutError, UpstreamError):
        async with asyncio.timeout(_TRAILER_SECONDS):
            async for chunk in chunks:
                rest.append(chunk)
                if len(rest) > 16:
                    break
    return b"".join(rest)
