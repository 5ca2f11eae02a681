"""Decides which replica takes a call. No I/O.

As in SGLang's router, the cache-aware policy sends a prompt where its longest prefix went before. Unlike
SGLang's, the limits on load are relative to the mean, and count recent calls as well as calls in flight. So a
prefix that everyone shares spreads out in a small or idle deployment too.
"""

from collections.abc import Sequence
from statistics import fmean

from rehit.upstreams.routing.prompts import Prompt
from rehit.upstreams.routing.replica import Replica

_CALLS_REMEMBERED = 64  # for each replica
_OVER_THE_MEAN = 1.2
_SLACK_CALLS = 3
_STARVED_UNDER = 0.5  # a replica with less than this share of the mean recent calls is preferred
_POPULAR_FROM = 5  # a prefix that this many conversations share may be copied to another replica
_NEGLIGIBLE_SHARE = 0.1  # a lead under this share of the uncached text is not worth a busier replica


def least_loaded(replicas: Sequence[Replica]) -> Replica:
    return min(replicas, key=lambda replica: (replica.in_flight, replica.recent_calls))


def continued_on(replicas: Sequence[Replica], prompt: Prompt) -> tuple[Replica, int] | None:
    """The replica that was sent this conversation's previous turn, and the hash of that prompt."""
    for position in reversed(prompt.turn_ends[:-1]):
        link = prompt.hashes[position]
        if holders := [replica for replica in replicas if ("end", link) in replica.prefixes]:
            return least_loaded(holders), link
    return None


def claim_previous_turn(
    replicas: Sequence[Replica], prompt: Prompt, held: dict[Replica, int]
) -> Replica | None:
    """Returns the previous turn's replica, once: a prompt that is continued twice is a shared prefix."""
    if (previous := continued_on(replicas, prompt)) is None:
        return None
    replica, link = previous
    replica.prefixes.discard(("end", link))
    return replica if held[replica] == max(held.values()) else None


def may_keep_conversation(replica: Replica, replicas: Sequence[Replica]) -> bool:
    return replica.in_flight <= 2 * min(other.in_flight for other in replicas) + 8


def best_prefix(replicas: Sequence[Replica], prompt: Prompt, held: dict[Replica, int]) -> Replica:
    """Of the replicas that are not overloaded, returns the least loaded that holds the longest prefix."""
    mean_in_flight = fmean([replica.in_flight for replica in replicas])
    mean_calls = fmean([replica.recent_calls for replica in replicas])
    mean_chars = fmean([replica.recent_chars for replica in replicas])

    def load(replica: Replica) -> float:
        calls = replica.in_flight / (mean_in_flight + 1) + replica.recent_calls / (mean_calls + 1)
        return calls + replica.recent_chars / (mean_chars + 1)

    def best_of(candidates: list[Replica]) -> Replica:
        most = max(held[replica] for replica in candidates)
        enough = most - _NEGLIGIBLE_SHARE * (prompt.length - most)
        return min((replica for replica in candidates if held[replica] >= enough), key=load)

    free = [r for r in replicas if r.in_flight <= _OVER_THE_MEAN * mean_in_flight + _SLACK_CALLS]
    best = best_of(free)
    link = prompt.hash_at(held[best])
    # A second copy of a prefix that few use costs cache and evens out little.
    if held[best] and sum(replica.prefixes.get(link) or 0 for replica in replicas) < _POPULAR_FROM:
        return best
    starved = [r for r in free if r.recent_calls + 0.5 < _STARVED_UNDER * mean_calls]
    fair = [r for r in free if r.recent_calls <= _OVER_THE_MEAN * mean_calls + _SLACK_CALLS]
    return best_of(starved or fair or free)


def count_call(replicas: Sequence[Replica], chosen: Replica, length: int, held: int) -> None:
    decay = 1 - 1 / (_CALLS_REMEMBERED * len(replicas))
    for replica in replicas:
        replica.recent_calls *= decay
        replica.recent_chars *= decay
    chosen.recent_calls += 1
    chosen.recent_chars += length - held
    chosen.num_calls += 1
    chosen.prompt_chars += length
    chosen.held_chars += held
