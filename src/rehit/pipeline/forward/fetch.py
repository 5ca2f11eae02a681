"""One call to the upstream, relayed as it arrives."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from time import perf_counter

from rehit.core.reasons import Reason
from rehit.pipeline.background import Background, run_sized
from rehit.pipeline.exchange import Chunks, Reply, UpstreamError, discard, header_value
from rehit.pipeline.forward.miss_recorder import Miss, MissRecorder
from rehit.pipeline.forward.shared_reply import SharedReply
from rehit.pipeline.forward.stream_usage import send_asking_for_usage
from rehit.pipeline.reply.answers import answer_headers
from rehit.pipeline.single_flight import Lease
from rehit.protocols.base import Answer, Unstorable
from rehit.protocols.framing import StreamFilter
from rehit.protocols.json_text import loads

log = logging.getLogger("rehit")

_TAIL_BYTES = 64 * 1024
_SLOW_SECONDS = 1.0  # a plain reply that takes longer to arrive is relayed as it comes
_TRAILER_SECONDS = 1.0  # how long a stream may stay open after its final event


class Fetch(SharedReply):
    """Sends a miss upstream, relays the reply to its callers, and has the answer stored before its last byte.

    It runs in a task of its own, so that it outlives any one of its callers.
    """

    def __init__(self, miss: Miss, recorder: MissRecorder) -> None:
        super().__init__(recorder.max_answer_bytes)
        self.miss = miss
        self._recorder = recorder
        self._api = miss.state.request.api
        self._usage_filter: StreamFilter | None = None
        self._sent_tail = b""  # the last events that a stream's callers were given
        self._callbacks: list[Callable[[Miss], None]] | None = []

    @property
    def joinable(self) -> bool:
        """An SDK raises at an error event or an unusable ending, and may retry before the stream closes."""
        tail = self._sent_tail
        return super().joinable and not (
            tail and (self._api.is_ending(tail) or self._api.reports_failure(tail))
        )

    def start(self, background: Background, lease: Lease | None = None) -> None:
        """With a lease, the call is made only if no other process is making it."""
        self.task = background.start(self._run(lease))
        # A task that is cancelled before its first step runs no `finally`.
        self.task.add_done_callback(self._end)

    def when_settled(self, callback: Callable[[Miss], None]) -> None:
        """Calls back once the outcome is known, ahead of the reply's last byte."""
        if self._callbacks is None:
            callback(self.miss)
        else:
            self._callbacks.append(callback)

    async def _run(self, lease: Lease | None) -> None:
        miss = self.miss
        try:
            if lease is None:
                return await self._call()
            async with lease.held(
                partial(self._recorder.stored_meanwhile, miss), lambda: miss.stored
            ) as found:
                if found is None:
                    return await self._call()
                self._announce()
                self.complete(200, answer_headers(self._api, found.content_type, found.body), found.body)
        except UpstreamError as error:
            self._announce()
            self.finish(error)

    def _end(self, _: object) -> None:
        self.task = None  # a cancelled task holds its frames, and they hold this object
        self._announce()
        if not self.done:
            self.finish(UpstreamError("The call to the upstream was given up."))

    async def _call(self) -> None:
        state, began = self.miss.state, perf_counter()
        reply, self._usage_filter = await send_asking_for_usage(state)
        try:
            if reply.status == 200:
                await self._recorder.note_reply(state, 200, reply.headers)
            await self._relay(reply, began)
        finally:
            await discard(reply)

    async def _relay(self, reply: Reply, began: float) -> None:
        content_type = header_value(reply.headers, b"content-type")
        if reply.status == 200 and self._api.is_relayed(self.miss.state.query, content_type):
            self.begin(reply.status, reply.headers)
            await self._relay_stream(content_type, reply.body, began)
            return
        body = reply.body if isinstance(reply.body, bytes) else await self._gather(reply, reply.body)
        if reply.status == 200:
            await self._settle(await self._read(content_type, body), began)
        else:
            await self._recorder.note_reply(self.miss.state, reply.status, reply.headers, body or b"")
        self._announce()
        if body is None or self.status:
            self.finish()
        else:
            self.complete(reply.status, reply.headers, body)

    async def _relay_stream(self, content_type: str, body: bytes | Chunks, began: float) -> None:
        if isinstance(body, bytes):
            last, outcome = body, await self._read(content_type, body)
        else:
            last, outcome = await self._feed_until_ending(content_type, body)
        await self._settle(outcome, began)
        if last:
            await self.feed(last)
        is_cut = isinstance(outcome, Unstorable) and outcome.reason == Reason.CUT
        self.finish(UpstreamError("The upstream's stream stopped before its end.") if is_cut else None)

    async def _feed_until_ending(self, content_type: str, body: Chunks) -> tuple[bytes, Answer | Unstorable]:
        """Returns the chunks from the final event on, unsent: the entry must be there when they arrive."""
        tail, chunks = b"", aiter(body)
        async for chunk in chunks:
            tail = (
                chunk if tail.endswith(b"\n\n") else tail[-_TAIL_BYTES:] + chunk
            )  # whole events are dropped
            # `is_ending` is only a quick guess, which an answer's own text can mislead.
            if not self.overflowed and self._api.is_ending(tail):
                outcome = await self._read(content_type, self.held() + chunk)
                if isinstance(outcome, Answer):
                    if trailer := await _trailer(chunks):
                        outcome = await self._read(content_type, self.held() + chunk + trailer)
                    return chunk + trailer, outcome
            self._sent_tail = tail
            await self.feed(chunk)
        return b"", await self._read(content_type, None if self.overflowed else self.held())

    async def _gather(self, reply: Reply, body: Chunks) -> bytes | None:
        """The whole body, or None if it was too long to hold.

        The body is also relayed as it comes if it is that long, or slow, or begins with blank lines. Some
        upstreams send those while they work, so that the client does not time out.
        """
        held: list[bytes] = []
        size, slow_at = 0, perf_counter() + _SLOW_SECONDS
        async for chunk in body:
            size += len(chunk)
            if not self.status:
                held.append(chunk)
                is_slow = (len(held) == 1 and chunk.isspace()) or perf_counter() > slow_at
                if size <= self._max_bytes and not (is_slow and reply.status == 200):
                    continue
                self.begin(reply.status, reply.headers)
                if self.on_doubt:  # callers who wait in other processes would hear nothing of this
                    self.on_doubt()
                chunk = b"".join(held)
                held.clear()
            await self.feed(chunk)
        if self.status:
            return None if self.overflowed else self.held()
        return await run_sized(size, b"".join, held)

    async def _read(self, content_type: str, body: bytes | None) -> Answer | Unstorable:
        """A body of None was too long to hold."""
        if body is None:
            return Unstorable(Reason.TOO_LARGE)
        try:
            return await run_sized(len(body), self._api.read, self.miss.state.query, content_type, body)
        except Exception:
            log.exception("An answer could not be read.")
            return Unstorable(Reason.MALFORMED)

    async def _settle(self, outcome: Answer | Unstorable, began: float) -> None:
        if self._usage_filter and (withheld := self._usage_filter.withheld):
            outcome.usage = self._api.usage(loads(withheld))
            if isinstance(outcome, Answer):
                outcome.withheld = withheld
        await self._recorder.record(self.miss, outcome, perf_counter() - began)
        self._announce()

    def _announce(self) -> None:
        callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback(self.miss)


async def _trailer(chunks: AsyncIterator[bytes]) -> bytes:
    rest = []
    with suppress(TimeoutError, UpstreamError):
        async with asyncio.timeout(_TRAILER_SECONDS):
            async for chunk in chunks:
                rest.append(chunk)
                if len(rest) > 16:
                    break
    return b"".join(rest)
