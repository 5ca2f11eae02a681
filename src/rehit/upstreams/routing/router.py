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
from rehit.pipeline.exchange import Call, Reply, UnreachableError, Upstream, UpstreamError, discard
from rehit.protocols.conversation import Segment
from rehit.protocols.registry import stored_reply_in
from rehit.protocols.text import TextApi
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.body_observer import WatchedChunks, watch
from rehit.upstreams.prompt_memory import Memory, Owner, Purges
from rehit.upstreams.routing import policies
from rehit.upstreams.routing.affinity import AffinityLog
from rehit.upstreams.routing.options import HealthOptions, Policy
from rehit.upstreams.routing.prompts import Prompt
from rehit.upstreams.routing.replica import FAILING, Replica

_DEFAULT_HEALTH = HealthOptions()
_TRY_ELSEWHERE = FAILING | {429}
_MAX_DELIVERIES = 3  # the request itself may be what makes replicas fail
_RESPONSES_REMEMBERED = 50_000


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
        self._affinity = AffinityLog(store, self.service) if is_shared else None
        self._responses: Memory[Replica] = Memory(_RESPONSES_REMEMBERED)
        self._purges = Purges(store, self._forget)
        self._checks: list[asyncio.Task[None]] = []
        self._rotation = cycle(self._replicas)

    def start(self) -> None:
        """Starts the health checks on the running loop. The first call also starts them."""
        self._checks = self._checks or [asyncio.create_task(self._keep_checking(r)) for r in self._replicas]

    async def send(self, call: Call) -> Reply:
        self.start()
        # Only a cacheable call may be retried, since any other could have side effects.
        may_repeat = call.query is not None and not call.query.bypass
        segments = self._segments(call)
        untried, num_deliveries = list(self._replicas), 0
        while True:
            replica = await self._choose(call, segments, untried)
            untried.remove(replica)
            has_fallback = may_repeat and bool(untried) and num_deliveries + 1 < _MAX_DELIVERIES
            try:
                reply = await self._send_to(replica, call, has_fallback)
            except UnreachableError:
                if not (may_repeat and untried):
                    raise
                continue
            except UpstreamError:
                if not has_fallback:
                    raise
                num_deliveries += 1
                continue
            if not (reply.status in _TRY_ELSEWHERE and has_fallback and any(r.is_healthy for r in untried)):
                return reply
            num_deliveries += 1
            await discard(reply)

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
        for check in self._checks:
            check.cancel()
        await asyncio.gather(*self._checks, return_exceptions=True)
        for replica in self._replicas:
            await replica.upstream.aclose()

    def _segments(self, call: Call) -> list[Segment]:
        if self._policy == "cache-aware" and call.query is not None and isinstance(call.api, TextApi):
            return call.api.prefix(call.query)
        return []

    async def _choose(self, call: Call, segments: list[Segment], untried: list[Replica]) -> Replica:
        """Picks a replica and counts the call against it, with no await between the two steps."""
        self._purges.apply()
        owner = Owner.of(call)
        prompt, noted = Prompt.of(owner.root, segments), ""
        if self._affinity and not policies.continued_on(untried, prompt):
            noted = await self._affinity.take_previous_replica(call, segments)
        # If no replica is healthy, trying one is better than refusing the call.
        replicas = [replica for replica in untried if replica.is_healthy] or untried
        held = {replica: prompt.held_by(replica.prefixes) for replica in replicas}
        home = next((replica for replica in replicas if replica.name == noted), None)
        home = home or policies.claim_previous_turn(replicas, prompt, held)
        chosen = self._holder_of_state(call, replicas) or self._by_policy(replicas, prompt, held, home)
        policies.count_call(self._replicas, chosen, prompt.length, held[chosen])
        if segments and self._purges.may_remember(call):
            chosen.remember(prompt, owner, is_next_turn=home is not None)
            if self._affinity:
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

    def _holder_of_state(self, call: Call, replicas: list[Replica]) -> Replica | None:
        """Returns the only replica that holds the stored response or sequence that the call refers to."""
        holder = None
        if call.api is None or call.query is None:
            holder = self._responses.get((call.scope.tenant, stored_reply_in(call.request.path)))
        elif call.query.bypass is Reason.STATEFUL:
            if sequence_id := call.api.sequence_id(call.query):
                holder = self._replicas[zlib.crc32(ascii(sequence_id).encode()) % len(self._replicas)]
            else:
                holder = self._responses.get((call.scope.tenant, call.api.continued_reply(call.query)))
        return holder if holder in replicas else None

    async def _send_to(self, replica: Replica, call: Call, has_fallback: bool) -> Reply:
        """Sends the call. With a fallback, waits for the first byte, since failover ends there."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                if has_fallback:
                    replica.waits.add(wait)
                reply = await self._begin(replica, call)
                if has_fallback and reply.status == 200:
                    await _until_first_byte(reply)
                return reply
        except TimeoutError:
            raise UpstreamError(f"The replica {replica.name} was silent for too long.", 504) from None
        finally:
            replica.waits.discard(wait)

    async def _begin(self, replica: Replica, call: Call) -> Reply:
        replica.in_flight += 1
        try:
            reply = await replica.upstream.send(call)
        except BaseException as error:
            replica.in_flight -= 1
            if isinstance(error, UpstreamError):
                replica.failed(str(error), is_unreachable=True)
            raise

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

    async def _keep_checking(self, replica: Replica) -> None:
        while True:
            if not await replica.check(self._health) and any(other.is_healthy for other in self._replicas):
                replica.give_up_waiting()
            self._purges.apply()
            await asyncio.sleep(self._health.interval)

    def _forget(self, selectors: Sequence[Selector]) -> None:
        self._responses.purge(selectors)
        for replica in self._replicas:
            replica.prefixes.purge(selectors)


async def _until_first_byte(reply: Reply) -> None:
    body = reply.body
    try:
        if not (await body.wait_for_first() if isinstance(body, WatchedChunks) else body):
            raise UpstreamError("The upstream's reply was empty.")
    except BaseException:
        with suppress(UpstreamError):
            await discard(reply)
        raise
