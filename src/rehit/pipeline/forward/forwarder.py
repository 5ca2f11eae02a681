"""Sends misses upstream, one call for all the identical requests in flight."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from rehit.core.counters import Counters
from rehit.core.reasons import Reason
from rehit.pipeline.background import Background
from rehit.pipeline.decide import Forward
from rehit.pipeline.exchange import Reply, UpstreamError, discard
from rehit.pipeline.forward.fetch import Fetch
from rehit.pipeline.forward.miss_recorder import Miss, MissRecorder
from rehit.pipeline.forward.shared_reply import Listener
from rehit.pipeline.reply import replies, status
from rehit.pipeline.reply.ledger import Ledger
from rehit.pipeline.request.state import RequestState
from rehit.pipeline.single_flight import SingleFlight

SERVER_FAILURES = frozenset({500, 502, 503, 504, 529})

_STREAM_PATIENCE_SECONDS = 1.0  # another process's stream cannot be relayed, so waiting for it is silence


@dataclass(eq=False)
class Forwarder:
    """Starts or joins the upstream call for a request, and labels and counts the reply."""

    _counters: Counters
    _in_flight: SingleFlight[Fetch]
    _recorder: MissRecorder
    _ledger: Ledger
    _background: Background
    _uses_leases: bool

    async def miss(
        self, state: RequestState, forward: Forward, then: Callable[[Miss], None] | None = None
    ) -> Reply:
        joined = self._joinable(state, forward)
        fetch = joined or self._start(state, forward)
        fetch.miss.tags.update(dict.fromkeys(state.call.scope.tags))
        reply = await _reply(state, fetch)
        if fetch.successor:
            joined = fetch = fetch.successor
            reply = await _reply(state, fetch)
        if (
            joined
            and 400 <= reply.status < 500
            and fetch.miss.state.call.request.body != state.call.request.body
        ):
            # The refusal may be for a field that is not in the key.
            await discard(reply)
            joined, fetch = None, self._start(state, forward)
            reply = await _reply(state, fetch)
        if then:
            fetch.when_settled(then)
        miss = fetch.miss
        collapsed = bool(joined) or miss.collapsed
        member = status.forwarded(
            status.forward_word(forward.reason),
            miss.unstored_because or forward.reason,
            state.request.key,
            stored=miss.stored and isinstance(reply.body, bytes),
            collapsed=collapsed,
        )
        headers = replies.without_cookies(reply.headers) if joined else reply.headers
        reply.headers = status.added_to(headers, member)
        if not forward.has_fallback or reply.status not in SERVER_FAILURES:
            reason = Reason.COLLAPSED if collapsed else forward.reason
            fetch.when_settled(lambda miss: self._count_miss(state, miss, reason))
        return reply

    async def bypass(
        self, state: RequestState, forward: Forward, then: Callable[[Miss], None] | None = None
    ) -> Reply:
        """A call of the request's own, which counts as neither a hit nor a miss."""
        self._ledger.bypass(state, forward.reason)
        fetch = Fetch(Miss(state, forward, dict.fromkeys(state.call.scope.tags)), self._recorder)
        if then:
            fetch.when_settled(then)
        fetch.start(self._background)
        reply = await _reply(state, fetch)
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", forward.reason))
        return reply

    def call_in_background(self, state: RequestState, key: str, purpose: str) -> None:
        """Asks the upstream although the caller has been answered, unless that call is already in flight."""
        if not self.is_fetching(state, key):
            state.call = replace(state.call, request=state.call.request.refreshing())
            state.is_answered = True
            self._counters.add("background_calls", purpose=purpose)
            fetch = self._start(state, Forward(Reason.EXPIRED, key, may_share=True))
            self._background.start(_read_to_end(fetch.listen()))

    def is_fetching(self, state: RequestState, key: str) -> bool:
        return self._joinable(state, Forward(Reason.EXPIRED, key, may_share=True)) is not None

    def _joinable(self, state: RequestState, forward: Forward) -> Fetch | None:
        fetch = self._in_flight.get(_flight_name(state, forward)) if forward.may_share else None
        return fetch if fetch and fetch.joinable else None

    def _start(self, state: RequestState, forward: Forward) -> Fetch:
        if (state.request.context.controls.sample or 1) > 1:
            state.call = replace(state.call, request=state.call.request.refreshing())
        fetch = Fetch(Miss(state, forward, dict.fromkeys(state.call.scope.tags)), self._recorder)
        if forward.store_as:
            name = _flight_name(state, forward)
            if (doubted := self._in_flight.get(name)) and doubted.is_doubted:
                fetch.miss.tags.update(doubted.miss.tags)
                fetch.when_settled(partial(_take_over, doubted, fetch))
            self._in_flight.add(name, fetch)
            fetch.when_settled(lambda _: self._in_flight.remove(name, fetch))
        lease = self._in_flight.lease(forward.store_as) if self._uses_leases and forward.may_share else None
        if lease:
            fetch.on_doubt = lease.doubt
            if state.query.stream:
                lease.patience_seconds = min(lease.patience_seconds, _STREAM_PATIENCE_SECONDS)
        fetch.start(self._background, lease)
        return fetch

    def _count_miss(self, state: RequestState, miss: Miss, reason: Reason) -> None:
        answer = miss.answer
        self._ledger.miss(state, reason)
        if reason is Reason.COLLAPSED and answer is not None:
            self._ledger.saved(state, answer.version, answer.usage, 0.0)


def _take_over(doubted: Fetch, retry: Fetch, miss: Miss) -> None:
    """Those who still wait on a call that may have hung get the retry's answer."""
    if miss.stored:
        doubted.give_way(retry)


def _flight_name(state: RequestState, forward: Forward) -> tuple[str, ...]:
    # Members of a group do not share calls, since one member's 401 or 429 is not another's.
    return forward.store_as, state.request.form, state.request.echo, state.request.context.account


async def _reply(state: RequestState, fetch: Fetch) -> Reply:
    listener = fetch.listen()
    try:
        await listener.until_headers()
    except UpstreamError as error:
        return replies.refusal(state.request.api, error.status, str(error))
    return Reply(fetch.status, fetch.headers, listener if fetch.body is None else fetch.body)


async def _read_to_end(listener: Listener) -> None:
    try:
        with suppress(UpstreamError):
            async for _ in listener:
                pass
    finally:
        await listener.aclose()
