"""Sends misses upstream, one call for all the identical requests in flight."""

from collections.abc import Callable
from time import perf_counter

import msgspec

from rehit.pipeline.exchange import Reply, UpstreamError, discard
from rehit.pipeline.forward.fetch import Fetch
from rehit.pipeline.forward.shared_reply import Listener
from rehit.pipeline.lookup.store_access import StoreAccess
from rehit.pipeline.reply import replies, status
from rehit.pipeline.request.state import RequestState

# The RFC 9211 word for each reason to forward, where it is not `miss`.
_FORWARD_WORDS = {"no-cache": "request", "too-old": "request"}
SERVER_FAILURES = frozenset({500, 502, 503, 504, 529})


class Forwarder:
    def __init__(self, access: StoreAccess) -> None:
        self._access = access
        self._flights: dict[tuple[str, str, str], Fetch] = {}

    async def miss(self, state: RequestState, reason: str) -> Reply:
        fetch, joined = self._fetch_for(state)
        reply = await self._reply(state, fetch)
        if joined and 400 <= reply.status < 500 and fetch.state.call.request.body != state.call.request.body:
            # The refusal may be for a field that is not in the key.
            await discard(reply)
            fetch, joined = self._fetch_for(state, may_join=False)
            reply = await self._reply(state, fetch)
        collapsed = joined or fetch.collapsed
        detail = fetch.unstored_because or reason
        member = status.forwarded(
            _FORWARD_WORDS.get(reason, "miss"),
            detail,
            state.key,
            stored=fetch.stored and isinstance(reply.body, bytes),
            collapsed=collapsed,
        )
        reply.headers = status.added_to(
            replies.without_cookies(reply.headers) if joined else reply.headers, member
        )
        if not state.has_fallback or reply.status not in SERVER_FAILURES:
            fetch.when_settled(lambda _: self._count_miss(state, fetch, "collapsed" if collapsed else reason))
        return reply

    async def bypass(
        self, state: RequestState, reason: str, then: Callable[[Fetch], None] | None = None
    ) -> Reply:
        self._access.store.counters.meter(state.api.layer).bypass(reason)
        fetch = Fetch(state, self._access)
        if then:
            fetch.when_settled(then)
        fetch.start()
        reply = await self._reply(state, fetch)
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", reason))
        return reply

    def behind(self, state: RequestState, purpose: str) -> None:
        """Ask the upstream although the caller has been answered, unless that is already under way."""
        if state.store_as and not self.is_fetching(state):
            state.call = msgspec.structs.replace(state.call, request=state.call.request.refreshing())
            fetch, _ = self._fetch_for(state)
            self._access.store.counters.add("background_calls", purpose=purpose)
            self._access.background.start(_hear_out(fetch.listen()))

    def is_fetching(self, state: RequestState) -> bool:
        return self._joinable(state) is not None

    def _fetch_for(self, state: RequestState, may_join: bool = True) -> tuple[Fetch, bool]:
        controls = state.context.controls
        if may_join and state.store_as and not controls.no_cache and (fetch := self._joinable(state)):
            fetch.tags.update(dict.fromkeys(state.call.scope.tags))
            return fetch, True
        if controls.sample > 1:
            state.call = msgspec.structs.replace(state.call, request=state.call.request.refreshing())
        fetch = Fetch(state, self._access)
        if state.store_as:
            self._flights[_flight_name(state)] = fetch
            fetch.when_settled(self._land)
        fetch.start()
        return fetch, False

    def _joinable(self, state: RequestState) -> Fetch | None:
        fetch = self._flights.get(_flight_name(state))
        return fetch if fetch and fetch.joinable and fetch.purges == self._access.purges else None

    def _land(self, fetch: Fetch) -> None:
        name = _flight_name(fetch.state)
        if self._flights.get(name) is fetch:
            del self._flights[name]

    async def _reply(self, state: RequestState, fetch: Fetch) -> Reply:
        listener = fetch.listen()
        try:
            await listener.until_headers()
        except UpstreamError as error:
            return replies.refusal(state.api, error.status, str(error))
        return Reply(fetch.status, fetch.headers, listener if fetch.body is None else fetch.body)

    def _count_miss(self, state: RequestState, fetch: Fetch, reason: str) -> None:
        layer, answer = state.api.layer, fetch.answer
        self._access.store.counters.meter(layer).miss(perf_counter() - state.started, reason)
        if reason == "collapsed" and answer is not None:
            self._access.ledger.saved(layer, state.query.model, answer.version, answer.usage, 0.0)


def _flight_name(state: RequestState) -> tuple[str, str, str]:
    # By account, even in a group: one member's 401 or 429 is not another's.
    return state.store_as, state.query.form, state.context.account


async def _hear_out(listener: Listener) -> None:
    try:
        async for _ in listener:
            pass
    except UpstreamError:
        pass
    finally:
        await listener.aclose()
