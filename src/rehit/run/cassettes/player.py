"""Answers requests from a cassette, and records those that it lacks."""

import asyncio
from functools import partial
from itertools import count

from msgspec.structs import replace

from rehit.core.entry import FOREVER, Entry, Scope
from rehit.core.errors import InputError
from rehit.core.reasons import Reason
from rehit.pipeline.background import Background
from rehit.pipeline.decide import Candidate, Serve, decide
from rehit.pipeline.exchange import (
    Call,
    Continuation,
    Reply,
    Request,
    Upstream,
    UpstreamError,
    header_value,
    whole_body,
)
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.answers import answer_headers
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import find_api
from rehit.run.cassettes.calls import CallReader, CassetteCall, answer_in, recorded_answer
from rehit.run.cassettes.capture import Capture
from rehit.run.cassettes.cassette import Cassette
from rehit.run.cassettes.recorder import Recorder
from rehit.run.tally import Tally
from rehit.run.upstreams import Destination
from rehit.upstreams.offline import offline_refusal

_DRAIN_SECONDS = 120.0


class CassettePlayer:
    """Serves a private gateway from `cassette`. While that is None, every request is passed on."""

    def __init__(self, options: PipelineOptions) -> None:
        self.cassette: Cassette | None = None
        self.tally = Tally()
        self._reader, self._background = CallReader(options), Background()
        self._recorder = Recorder(self._reader)

    def answer(self, request: Request, destination: Destination) -> Reply | Continuation:
        return partial(self._answer, self.cassette, request, destination)

    async def aclose(self) -> None:
        await self._background.drain(_DRAIN_SECONDS)
        self._recorder.close()

    async def _answer(self, cassette: Cassette | None, request: Request, destination: Destination) -> Reply:
        api = find_api(request.method, request.path, request.body)
        try:
            call = self._reader.read(request, destination.provider) if cassette and not request.rest else None
            if cassette is None or (call is None and not cassette.is_offline):
                return await _send(destination.upstream, request)
            if call is None:
                why = "Such a call is never recorded: its route is not cached, or an exclude rule matches it."
                return self._refuse(cassette, request, why)
            return await self._replay_or_record(cassette, call, request, destination.upstream)
        except (BadRequest, UpstreamError) as error:
            return replies.refusal(api, error.status, str(error))

    async def _replay_or_record(
        self, cassette: Cassette, call: CassetteCall, request: Request, upstream: Upstream
    ) -> Reply:
        taken = set[int]()
        # Each repeat of such a call has an answer of its own.
        if call.keyed and (call.keyed.is_sampled or call.offline_only):
            taken = cassette.samples[call.key]
            call = call.numbered(next(number for number in count(call.sample) if number not in taken))
            taken.add(call.sample)
        while under_way := cassette.recording.get(call.key):
            await under_way.wait()
        if reply := self._replay(cassette, call, taken):
            return reply
        if cassette.is_offline:
            taken.discard(call.sample)
            difference = await asyncio.to_thread(cassette.folder.difference_from_nearest, call.shown())
            return self._refuse(cassette, request, difference, call)
        return await self._send_and_record(cassette, call, request, upstream, taken)

    async def _send_and_record(
        self, cassette: Cassette, call: CassetteCall, request: Request, upstream: Upstream, taken: set[int]
    ) -> Reply:
        """Identical calls wait for the recording. A call that leaves none gives its sample number back."""
        done = cassette.recording[call.key] = asyncio.Event()

        async def record(content_type: str, body: bytes | None, is_whole: bool) -> bool:
            answer = None if body is None else answer_in(call, content_type, body)
            if answer is None and not is_whole:
                return False
            try:
                if answer is None or not await self._recorder.record(cassette, call, request, answer):
                    taken.discard(call.sample)
            finally:
                del cassette.recording[call.key]
                done.set()
            return True

        try:
            reply = await _send(upstream, request)
            content_type = header_value(reply.headers, b"content-type")
            is_stream = call.api and call.query and call.api.is_relayed(call.query, content_type)
            if reply.status != 200 or not is_stream:
                reply.body = await whole_body(reply)
        except BaseException:
            await record("", None, True)
            raise
        if isinstance(reply.body, bytes):
            await record(content_type, reply.body if reply.status == 200 else None, True)
        else:
            assert call.api is not None
            reply.body = Capture(
                reply.body, call.api.is_ending, partial(record, content_type), self._background
            )
        reply.headers = status.added_to(reply.headers, status.forwarded("miss", Reason.ABSENT, call.key))
        return reply

    def _replay(self, cassette: Cassette, call: CassetteCall, taken: set[int]) -> Reply | None:
        readable = []
        for file in cassette.folder.files_for(call.key):
            try:
                readable.append((file, *recorded_answer(file, call)))
            except InputError as error:
                cassette.folder.mark_used(file)
                cassette.problems[str(error)] = None
        # A usable answer comes before an unusable one, and the requested form before a converted one.
        readable.sort(key=lambda item: (bool(item[1]), bool(call.query and item[2].form != call.query.form)))
        for file, offline_only, answer in readable:
            rendered = (
                call.api.render(call.query, answer)
                if call.api and call.query
                else (answer.content_type, answer.body)
            )
            if rendered and offline_only and not cassette.is_offline:
                cassette.folder.mark_used(file)
            elif rendered and (cassette.is_offline or _is_accepted(call)):
                cassette.folder.mark_used(file)
                # As when it was recorded, a retry asks for the same sample.
                if offline_only == Reason.UNUSABLE:
                    taken.discard(call.sample)
                self.tally.note_saving(call.query.model if call.query else "", answer.version, answer.usage)
                headers = (
                    answer_headers(call.api, *rendered)
                    if call.api
                    else [(b"content-type", rendered[0].encode())]
                )
                return Reply(200, [*headers, (status.NAME, status.hit(call.key, "exact"))], rendered[1])
        return None

    def _refuse(
        self, cassette: Cassette, request: Request, why: str, call: CassetteCall | None = None
    ) -> Reply:
        message = f"rehit is offline, and has no recording of {request.method} {request.path}. {why}"
        cassette.refusals.append(message)
        self.tally.refusals.append(message)
        return offline_refusal(call.api if call else find_api(request.method, request.path), message)


def _is_accepted(call: CassetteCall) -> bool:
    """A recording never expires, but `Cache-Control: no-cache` still asks for a new one."""
    entry = Entry(key=call.key, layer="", value=b"", created_at=0, fresh_until=FOREVER, keep_until=FOREVER)
    return call.keyed is None or isinstance(decide(call.keyed, Candidate(entry), 0), Serve)


async def _send(upstream: Upstream, request: Request) -> Reply:
    headers = [header for header in request.headers if not header[0].startswith(b"rehit-")]
    return await upstream.send(Call(replace(request, headers=headers), Scope(may_store=False)))
