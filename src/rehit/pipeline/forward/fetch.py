"""One call to the upstream: relayed as it arrives, judged, counted and stored."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from time import perf_counter

import msgspec

from rehit.core.entry import Entry
from rehit.pipeline.exchange import Chunks, Reply, UpstreamError, discard, header_value
from rehit.pipeline.forward.leases import turn
from rehit.pipeline.forward.shared_reply import SharedReply
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.reply.answers import answer_headers, answer_meta, stored_answer
from rehit.pipeline.request.state import RequestState
from rehit.protocols.base import Answer, Unfit
from rehit.protocols.screening import all_text

log = logging.getLogger("rehit")

_TAIL_BYTES = 64 * 1024
_TRAILER_SECONDS = 1.0  # how long a stream may stay open after its final event


class Fetch(SharedReply):
    """It runs in a task of its own, so that it outlives any one of its callers."""

    def __init__(self, state: RequestState, access: StoreAccess) -> None:
        super().__init__(access.options.max_answer_bytes)
        self.state = state
        self.purges = access.purges
        self.tags = dict.fromkeys(state.call.scope.tags)
        self.answer: Answer | None = None
        self.seconds = 0.0
        self.stored = False
        self.collapsed = False  # another process made the call
        self.unstored_because = ""
        self._access = access
        self._callbacks: list[Callable[[Fetch], None]] | None = []

    def start(self) -> None:
        self.task = self._access.background.start(self._run())
        # A task that is cancelled before its first step runs no `finally`.
        self.task.add_done_callback(self._end)

    def when_settled(self, callback: Callable[["Fetch"], None]) -> None:
        """Called once the outcome is known, ahead of the reply's last byte."""
        if self._callbacks is None:
            callback(self)
        else:
            self._callbacks.append(callback)

    async def _run(self) -> None:
        state = self.state
        try:
            options, store = self._access.options, self._access.store
            if options.leases and state.store_as and not (state.context.controls.no_cache or options.shadow):
                async with turn(
                    store, state.store_as, self._stored_meanwhile, lambda: self.stored
                ) as rendered:
                    if rendered is None:
                        await self._call()
                    else:
                        self._announce()
                        self.complete(200, answer_headers(state.api, *rendered), rendered[1])
            else:
                await self._call()
        except UpstreamError as error:
            self._announce()
            self.finish(error)

    def _end(self, _: object) -> None:
        self._announce()
        if not self.done:
            self.finish(UpstreamError("The call to the upstream was given up."))

    async def _stored_meanwhile(self) -> tuple[str, bytes] | None:
        """The content type and body, if another process has stored the answer."""
        state, access = self.state, self._access
        (entry,) = await access.store.aget_many((state.store_as,))
        if entry is None or (state.previous and entry.created_at <= state.previous.created_at):
            return None
        answer = stored_answer(entry)
        rendered = answer and state.api.render(state.query, answer)
        if not rendered or await access.objection(state, entry):
            return None
        access.store.add_tags((entry.key,), tuple(self.tags), state.call.began_at)
        self.answer, self.seconds, self.collapsed = answer, entry.seconds, True
        return rendered

    async def _call(self) -> None:
        state, began = self.state, perf_counter()
        reply = await state.upstream.send(state.call)
        self._access.credentials.note(state.context, state.service, reply.status, state.call.began_at)
        try:
            await self._relay(reply, began)
        finally:
            await discard(reply)

    async def _relay(self, reply: Reply, began: float) -> None:
        content_type = header_value(reply.headers, b"content-type")
        if reply.status == 200 and content_type[:17].lower() == "text/event-stream":
            self.begin(reply.status, reply.headers)
            await self._relay_stream(content_type, reply.body, began)
            return
        body = reply.body if isinstance(reply.body, bytes) else await self._gather(reply, reply.body)
        if reply.status == 200:
            await self._settle(self._judge(content_type, body), began)
        self._announce()
        if body is None:
            self.finish()
        else:
            self.complete(reply.status, reply.headers, body)

    async def _relay_stream(self, content_type: str, body: bytes | Chunks, began: float) -> None:
        if isinstance(body, bytes):
            last, outcome = body, self._judge(content_type, body)
        else:
            last, outcome = await self._feed_until_ending(content_type, body)
        await self._settle(outcome, began)
        if last:
            await self.feed(last)
        is_cut = isinstance(outcome, Unfit) and outcome.reason == "cut"
        self.finish(UpstreamError("The upstream's stream stopped before its end.") if is_cut else None)

    async def _feed_until_ending(self, content_type: str, body: Chunks) -> tuple[bytes, Answer | Unfit]:
        """Returns the chunks from the final event on, unsent: the entry must be there when they arrive."""
        tail, chunks = b"", aiter(body)
        async for chunk in chunks:
            tail = tail[-_TAIL_BYTES:] + chunk
            # `is_ending` is only a quick guess, which an answer's own text can mislead.
            if not self.overflowed and self.state.api.is_ending(tail):
                outcome = self._judge(content_type, self.held() + chunk)
                if isinstance(outcome, Answer):
                    if trailer := await _trailer(chunks):
                        outcome = self._judge(content_type, self.held() + chunk + trailer)
                    return chunk + trailer, outcome
            await self.feed(chunk)
        return b"", self._judge(content_type, None if self.overflowed else self.held())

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

    def _judge(self, content_type: str, body: bytes | None) -> Answer | Unfit:
        """A body of None was too long to hold."""
        try:
            return (
                Unfit("too-large")
                if body is None
                else self.state.api.read(self.state.query, content_type, body)
            )
        except Exception:
            log.exception("An answer could not be read.")
            return Unfit("malformed")

    async def _settle(self, outcome: Answer | Unfit, began: float) -> None:
        self.seconds = perf_counter() - began
        try:
            await self._take(outcome)
        except Exception:
            log.exception("An answer could not be stored.")
        self._announce()

    async def _take(self, outcome: Answer | Unfit) -> None:
        state, access = self.state, self._access
        if isinstance(outcome, Unfit):
            self.unstored_because = outcome.reason
            if outcome.usage is not None:
                access.ledger.spent(state.api.layer, state.query.model, "", outcome.usage)
            return
        self.answer = outcome
        access.ledger.spent(state.api.layer, state.query.model, outcome.version, outcome.usage)
        if not state.store_as:
            return
        if access.rules.read_answers and access.excludes(state, all_text(outcome)):
            self.unstored_because = "rule"
            return
        entry = self._entry(outcome)
        if entry is not None:
            self.stored = await access.put(
                state, (entry,), (state.query.identity,), state.previous is not None
            )
        if state.match is not None:
            await state.match.learn(outcome, entry if self.stored else None)
        if entry is not None and len(self.tags) > len(entry.tags):  # of callers who joined meanwhile
            access.store.add_tags((entry.key,), tuple(self.tags), state.call.began_at)

    def _entry(self, answer: Answer) -> Entry | None:
        state = self.state
        if len(answer.body) > self._max_bytes:
            self.unstored_because = "too-large"
            return None
        if state.upstream.service != state.service:
            return None
        cost = self._access.ledger.cost(state.query.model, answer.version, answer.usage)
        meta = answer_meta(state.api, answer)
        entry = self._access.entry_for(
            state, state.store_as, answer.body, meta, state.call.request.body, cost, self.seconds
        )
        parent = "" if state.store_as == state.key else state.key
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
