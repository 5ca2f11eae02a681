"""Sends misses upstream, one call for all the identical requests in flight."""

from collections.abc import Callable
from time import perf_counter

import msgspec

from rehit.pipeline.exchange import Reply, UpstreamError, discard
from rehit.pipeline.forward.fetch import Fetch
from rehit.pipeline.forward.shared_reply import Listener
from rehit.pipeline.lookup.store_access import Shelf
from rehit.pipeline.reply import replies, status
from rehit.pipeline.request.state import Job

# The RFC 9211 word for each reason to forward, where it is not `miss`.
_FORWARD_WORDS = {"no-cache": "request", "too-old": "request"}
SERVER_FAILURES = frozenset({500, 502, 503, 504, 529})


class Forwarder:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._flights: dict[tuple[str, str, str], Fetch] = {}

    async def miss(self, job: Job, reason: str) -> Reply:
        fetch, joined = self._fetch_for(job)
        reply = await self._reply(job, fetch)
        if joined and 400 <= reply.status < 500 and fetch.job.call.request.body != job.call.request.body:
            # The refusal may be for a field that is not in the key.
            await discard(reply)
            fetch, joined = self._fetch_for(job, may_join=False)
            reply = await self._reply(job, fetch)
        collapsed = joined or fetch.collapsed
        detail = fetch.unstored_because or reason
        member = status.forwarded(
            _FORWARD_WORDS.get(reason, "miss"),
            detail,
            job.key,
            stored=fetch.stored and isinstance(reply.body, bytes),
            collapsed=collapsed,
        )
        reply.headers = status.added_to(
            replies.without_cookies(reply.headers) if joined else reply.headers, member
        )
        if not job.has_fallback or reply.status not in SERVER_FAILURES:
            fetch.when_settled(lambda _: self._count_miss(job, fetch, "collapsed" if collapsed else reason))
        return reply

    async def bypass(self, job: Job, reason: str, then: Callable[[Fetch], None] | None = None) -> Reply:
        self._shelf.store.counters.meter(job.api.layer).bypass(reason)
        fetch = Fetch(job, self._shelf)
        if then:
            fetch.when_settled(then)
        fetch.start()
        reply = await self._reply(job, fetch)
        reply.headers = status.added_to(reply.headers, status.forwarded("bypass", reason))
        return reply

    def behind(self, job: Job, purpose: str) -> None:
        """Ask the upstream although the caller has been answered, unless that is already under way."""
        if job.store_as and not self.is_fetching(job):
            job.call = msgspec.structs.replace(job.call, request=job.call.request.refreshing())
            fetch, _ = self._fetch_for(job)
            self._shelf.store.counters.add("background_calls", purpose=purpose)
            self._shelf.background.start(_hear_out(fetch.listen()))

    def is_fetching(self, job: Job) -> bool:
        return self._joinable(job) is not None

    def _fetch_for(self, job: Job, may_join: bool = True) -> tuple[Fetch, bool]:
        controls = job.context.controls
        if may_join and job.store_as and not controls.no_cache and (fetch := self._joinable(job)):
            fetch.tags.update(dict.fromkeys(job.call.scope.tags))
            return fetch, True
        if controls.sample > 1:
            job.call = msgspec.structs.replace(job.call, request=job.call.request.refreshing())
        fetch = Fetch(job, self._shelf)
        if job.store_as:
            self._flights[_flight_name(job)] = fetch
            fetch.when_settled(self._land)
        fetch.start()
        return fetch, False

    def _joinable(self, job: Job) -> Fetch | None:
        fetch = self._flights.get(_flight_name(job))
        return fetch if fetch and fetch.joinable and fetch.purges == self._shelf.purges else None

    def _land(self, fetch: Fetch) -> None:
        name = _flight_name(fetch.job)
        if self._flights.get(name) is fetch:
            del self._flights[name]

    async def _reply(self, job: Job, fetch: Fetch) -> Reply:
        listener = fetch.listen()
        try:
            await listener.until_headers()
        except UpstreamError as error:
            return replies.refusal(job.api, error.status, str(error))
        return Reply(fetch.status, fetch.headers, listener if fetch.body is None else fetch.body)

    def _count_miss(self, job: Job, fetch: Fetch, reason: str) -> None:
        layer, answer = job.api.layer, fetch.answer
        self._shelf.store.counters.meter(layer).miss(perf_counter() - job.started, reason)
        if reason == "collapsed" and answer is not None:
            self._shelf.ledger.saved(layer, job.query.model, answer.version, answer.usage, 0.0)


def _flight_name(job: Job) -> tuple[str, str, str]:
    # By account, even in a group: one member's 401 or 429 is not another's.
    return job.store_as, job.query.form, job.context.account


async def _hear_out(listener: Listener) -> None:
    try:
        async for _ in listener:
            pass
    except UpstreamError:
        pass
    finally:
        await listener.aclose()
