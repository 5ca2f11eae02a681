"""Runs a policy, or Belady's rule, over a stream at one size."""

import heapq
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rehit.core.eviction.prefix import PrefixPolicy
from rehit.core.eviction.registry import make_policy
from rehit.replay.streams import Chains

BELADY = "belady"


class Keys(NamedTuple):
    uses: Sequence[int]
    costs: Sequence[float]  # by key


class Savings(NamedTuple):
    hits: float
    cost_saved: float


def simulate(stream: Keys | Chains, policy: str, capacity: int) -> Savings:
    if isinstance(stream, Keys):
        if policy == BELADY:
            return Savings(_belady(stream.uses, zip(stream.uses), capacity), 0.0)
        return _run_keys(stream, policy, capacity)
    if policy == BELADY:
        hits = _belady(stream.blocks, stream, capacity)
    else:
        hits = _run_chains(stream, policy, capacity)
    return Savings(hits, hits)


def _run_keys(stream: Keys, name: str, capacity: int) -> Savings:
    policy, costs = make_policy(name, capacity), stream.costs
    is_held = bytearray(len(costs))
    hits, saved, room = 0, 0.0, capacity
    for key in stream.uses:
        if is_held[key]:
            hits += 1
            saved += costs[key]
            policy.touch(key)
            continue
        if room:
            room -= 1
        else:
            is_held[policy.evict()] = False
        is_held[key] = True
        policy.add(key, 1, costs[key])
    return Savings(hits, saved)


def _run_chains(chains: Chains, name: str, capacity: int) -> int:
    pool: PrefixPolicy[int] = PrefixPolicy(name, capacity)
    hits = 0
    for chain in chains:
        for block in chain:
            if block not in pool:
                break
            hits += 1
        pool.use(chain)
        for _ in range(len(pool) - capacity):
            pool.evict()
    return hits


def _belady(uses: Sequence[int], requests: Iterable[Sequence[int]], capacity: int) -> int:
    """Evicts what is needed latest. A block is never needed before its parent, so chains stay whole."""
    never = len(uses)
    next_uses, upcoming = array("I", [never]) * never, array("I", [never]) * (max(uses, default=0) + 1)
    for at in reversed(range(never)):
        next_uses[at], upcoming[uses[at]] = upcoming[uses[at]], at
    # A cached key is identified by the position of its next use. Past positions sink in the heap.
    is_awaited = bytearray(never)
    latest_first: list[int] = []
    hits = num_held = start = 0
    for request in requests:
        end = start + len(request)
        for at in range(start, end):
            if is_awaited[at]:
                hits += 1
                num_held -= 1
            if next_uses[at] != never:
                is_awaited[next_uses[at]] = True
                heapq.heappush(latest_first, -next_uses[at])
                num_held += 1
        while num_held > capacity:
            is_awaited[-heapq.heappop(latest_first)] = False
            num_held -= 1
        if len(latest_first) > 2 * num_held + 1024:
            latest_first = [place for place in latest_first if -place >= end]
            heapq.heapify(latest_first)
        start = end
    return hits
