"""The replicas of one service, as one upstream."""

import asyncio
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

from rehit.core.entry import Selector
from rehit.core.reasons import Reason
from rehit.pipeline.background import Background
from rehit.pipeline.exchange import Call, Reply, UnreachableError, Upstream, UpstreamError, discard
from rehit.protocols.conversation import Segment
from rehit.protocols.registry import stored_reply_in
from rehit.protocols.text import TextApi
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.body_observer import WatchedChunks, watch
from rehit.upstreams.prompt_memory import Memory, Owner, Purges
from rehit.upstreams.routing import policies
from rehit.upstreams.routing.affinity import AffinityLog
from rehit.upstreams.routing.hedging import hedged
from rehit.upstreams.routing.options import HealthOptions, Policy
from rehit.upstreams.routing.prompts import Prompt
from rehit.upstreams.routing.replica import FAILING, Replica

_DEFAULT_HEALTH = HealthOptions()
_TRY_ELSEWHERE = FAILING | {429}
_MAX_DELIVERIES = 3  # the request itself may be what makes replicas fail
_RESPONSES_REMEMBERED = 50_000
_NOT_HERE = (400, 404)  # what servers say of a response that they do not hold


class Router:
    """An upstream that spreads calls over one service's replicas, and fails over between them.

    `replicas` maps each replica's URL to its upstream. Set `is_shared` if other processes route to them too.
    """

    def __init__(
        self,
        replicas: Mapping[str, Upstream],
        store: TieredStore,
        policy: Policy = "cache-aware",
        health: HealthOptions = _DEFAULT_HEALTH,
        is_shared: bool = False,
    ) -> None:
        self._replicas = [Replica(name, upstream) for name, upstream in replicas.items()]
        self.service = self._replicas[0].upstream.service
        self._policy, self._health = policy, health
        self._affinity, self._is_shared = AffinityLog(store, self.service), is_shared
        self._background = Background()
        self._responses: Memory[Replica] = Memory(_RESPONSES_REMEMBERED)
        self._purges = Purges(store, self._forget)
        self._checks: list[asyncio.Task[None]] = []
        self._rotation = cycle(self._replicas)

    def start(self) -> None:
        """Starts the health checks on the running loop. The first call also starts them."""
        self._checks = self._checks or [asyncio.create_task(self._keep_checking(r)) for r in self._replicas]

    async def send(self, call: Call) -> Reply:
        self.start()
        if response_id := _response_needed(call):
            return await self._send_to_maker(call, response_id)
        return await self._fail_over(call, self._segments(call), list(self._replicas), 0)

    def status(self) -> list[dict[str, Any]]:
        """Returns this process's view of each replica. `prefix_share` is the share of text it had seen."""
        return [
            {
                "url": replica.name,
                "healthy": replica.is_healthy,
                "in_flight": replica.in_flight,
                "requests": replica.num_calls,
                "failures": replica.num_failures,
                "prefix_share": replica.held_chars / replica.prompt_chars if replica.prompt_chars else None,
            }
            for replica in self._replicas
        ]

    async def aclose(self) -> None:
        self._purges.close()
        await self._background.drain(5)
        for check in self._checks:
            check.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)
        for replica in self._replicas:
            await replica.upstream.aclose()

    async def _fail_over(
        self, call: Call, segments: list[Segment], untried: list[Replica], num_deliveries: int
    ) -> Reply:
        """Sends the call to the best replica, and to the next best if that one fails or freezes."""
        # A call that can have side effects is never repeated.
        may_repeat = call.query is not None and not call.query.bypass
        replica = await self._choose(call, segments, untried)
        others = [other for other in untried if other is not replica]
        if not others:
            return await self._begin(replica, call)
        elsewhere = partial(self._fail_over, call, segments, others)
        if not may_repeat or num_deliveries + 1 == _MAX_DELIVERIES:
            with suppress(UnreachableError):  # the replica never saw the call
                return await self._begin(replica, call)
            return await elsewhere(num_deliveries)
        frozen = asyncio.Event()
        replica.on_frozen.add(frozen)
        try:
            first = self._until_first_byte(replica, call)
            outcome, was_hedged = await hedged(first, frozen, partial(elsewhere, num_deliveries + 1))
        finally:
            replica.on_frozen.discard(frozen)
        if isinstance(outcome, UpstreamError):
            if was_hedged:
                raise outcome
            return await elsewhere(num_deliveries + (not isinstance(outcome, UnreachableError)))
        if was_hedged or outcome.status not in _TRY_ELSEWHERE or not self._available(call, others):
            return outcome
        await discard(outcome)
        return await elsewhere(num_deliveries + 1)

    async def _send_to_maker(self, call: Call, response_id: str) -> Reply:
        """Only its maker holds a stored response. Where that is unknown, each replica is asked in turn."""
        self._purges.apply()
        maker = self._responses.get((call.scope.tenant, response_id))
        name = maker.name if maker else await self._affinity.maker_of(call, response_id)
        untried = list(self._replicas)
        while True:
            known = [replica for replica in untried if replica.name == name]
            replica = await self._choose(call, self._segments(call), known or untried)
            untried.remove(replica)
            if not untried or call.request.rest:
                return await self._begin(replica, call)
            with suppress(UnreachableError):
                reply = await self._begin(replica, call)
                if known or reply.status not in _NOT_HERE:
                    return reply
                await discard(reply)

    def _available(self, call: Call, replicas: list[Replica]) -> list[Replica]:
        owner = Owner.of(call)
        return [replica for replica in replicas if replica.is_healthy and not replica.is_resting(owner)]

    def _segments(self, call: Call) -> list[Segment]:
        if self._policy == "cache-aware" and call.query is not None and isinstance(call.api, TextApi):
            return call.api.prefix(call.query)
        return []

    async def _choose(self, call: Call, segments: list[Segment], untried: list[Replica]) -> Replica:
        """Picks a replica and counts the call against it, with no await between the two steps."""
        self._purges.apply()
        owner = Owner.of(call)
        prompt, noted = Prompt.of(owner.root, segments), ""
        if self._is_shared and not policies.continued_on(untried, prompt):
            noted = await self._affinity.take_previous_replica(call, segments)
        # If no replica is available, trying one is better than refusing the call.
        replicas = self._available(call, untried) or [r for r in untried if r.is_healthy] or untried
        held = {replica: prompt.held_by(replica.prefixes) for replica in replicas}
        home = next((replica for replica in replicas if replica.name == noted), None)
        home = home or policies.claim_previous_turn(replicas, prompt, held)
        chosen = self._holder_of_sequence(call, replicas) or self._by_policy(replicas, prompt, held, home)
        if call.began_at:  # the gateway's own probes have no start time, and are no load
            policies.count_call(self._replicas, chosen, prompt.length, held[chosen])
        if segments and self._purges.may_remember(call):
            chosen.remember(prompt, owner, is_next_turn=home is not None)
            if self._is_shared:
                await self._affinity.record(call, segments, chosen.name)
        return chosen

    def _by_policy(
        self, replicas: list[Replica], prompt: Prompt, held: dict[Replica, int], home: Replica | None
    ) -> Replica:
        """Applies the routing policy. `home` is the replica that took the conversation's previous turn."""
        if self._policy == "round-robin":
            return next(replica for replica in self._rotation if replica in replicas)
        if not prompt.hashes:
            return policies.least_loaded(replicas)
        if home and policies.may_keep_conversation(home, replicas):
            return home
        return policies.best_prefix(replicas, prompt, held)

    def _holder_of_sequence(self, call: Call, replicas: list[Replica]) -> Replica | None:
        """Returns the only replica that holds the state of the sequence that the call is part of."""
        if not (call.api and call.query and call.query.bypass is Reason.STATEFUL):
            return None
        sequence_id = call.api.sequence_id(call.query)
        holder = self._replicas[zlib.crc32(ascii(sequence_id).encode()) % len(self._replicas)]
        return holder if sequence_id and holder in replicas else None

    async def _until_first_byte(self, replica: Replica, call: Call) -> Reply:
        """Sends the call, and waits for the body's first byte, since failover ends there."""
        reply = await self._begin(replica, call)
        body = reply.body
        try:
            if reply.status == 200 and not (
                await body.wait_for_first() if isinstance(body, WatchedChunks) else body
            ):
                raise UpstreamError("The upstream's reply was empty.")
        except BaseException:
            await discard(reply)
            raise
        return reply

    async def _begin(self, replica: Replica, call: Call) -> Reply:
        replica.in_flight += 1
        try:
            reply = await replica.upstream.send(call)
        except BaseException as error:
            replica.in_flight -= 1
            if isinstance(error, UpstreamError):
                replica.failed(str(error), is_unreachable=True)
            raise
        if reply.status in _TRY_ELSEWHERE:
            replica.honour_retry_after(Owner.of(call), reply.headers)

        def end(is_broken: bool) -> None:
            replica.in_flight -= 1
            if is_broken or reply.status in FAILING:
                replica.failed("Its last calls failed.")
            else:
                replica.succeeded()

        return watch(reply, partial(self._note_response, call, replica), end)

    def _note_response(self, call: Call, replica: Replica, first_bytes: bytes) -> None:
        reply_id = call.api.stored_reply_id(first_bytes) if call.api else ""
        if reply_id and self._purges.may_remember(call):
            self._responses.put((call.scope.tenant, reply_id), Owner.of(call), replica)
            self._background.start(self._affinity.record_response(call, reply_id, replica.name))

    async def _keep_checking(self, replica: Replica) -> None:
        while True:
            if not await replica.check(self._health) and any(other.is_healthy for other in self._replicas):
                for frozen in replica.on_frozen:
                    frozen.set()
            self._purges.apply()
            await asyncio.sleep(self._health.interval)

    def _forget(self, selectors: Sequence[Selector]) -> None:
        self._responses.purge(selectors)
        for replica in self._replicas:
            replica.prefixes.purge(selectors)


def _response_needed(call: Call) -> str:
    """The id of the stored response that the call continues or names in its path, if any."""
    if call.api is None or call.query is None:
        return stored_reply_in(call.request.path)
    return call.api.continued_reply(call.query)
