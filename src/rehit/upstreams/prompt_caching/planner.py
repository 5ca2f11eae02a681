"""Decides which blocks get a breakpoint. No I/O; the time is passed in.

A write costs more than plain input and a read much less, so a prefix is marked when the chance that it
returns in time outweighs the surcharge. That chance is learned for each tenant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rehit.core.entry import Selector
from rehit.protocols.prompt_cache import Block, Path, ProviderRules
from rehit.upstreams.prompt_caching.options import PromptCacheOptions
from rehit.upstreams.prompt_caching.reuse_statistics import Prediction, PrefixKind, ReuseStatistics
from rehit.upstreams.prompt_memory import Memory, Owner

_PREFIXES_REMEMBERED = 100_000
_TENANTS_REMEMBERED = 10_000
_WRITE_SECONDS = 2.0  # until the first reply has begun, every call with the breakpoint pays for the write
_MIN_CHANCE_OF_NEW = 0.6  # above break-even, so that traffic which never repeats pays for no writes
_NEVER = float("-inf")


class Prefix(msgspec.Struct):
    seen_at: float = _NEVER
    num_returns: int = 0  # consecutive reuses, each within the short TTL
    num_slow_returns: int = 0
    turn: int = 0  # if a prompt ended here, that prompt's turn number in its conversation
    cached_until: float = _NEVER
    writing_until: float = _NEVER
    is_long: bool = False
    prediction: Prediction | None = None


class BreakpointPlan(NamedTuple):
    marks: dict[Path, bool]  # whether each breakpoint gets the long TTL
    prefixes: list[Prefix]  # the prefixes that got a breakpoint
    expects_read: bool
    rules: ProviderRules

    def settle(self, now: float, is_taken: bool) -> None:
        """Records that the provider has begun its reply (`is_taken`) or has refused the request."""
        for prefix in self.prefixes:
            prefix.writing_until = _NEVER
            if is_taken:
                ttl_seconds = self.rules.long_ttl_seconds if prefix.is_long else self.rules.ttl_seconds
                prefix.cached_until = now + ttl_seconds


class Planner:
    """Remembers the prefixes that each tenant has sent, and picks those that are worth a breakpoint."""

    def __init__(self, options: PromptCacheOptions) -> None:
        self._prefixes: Memory[Prefix] = Memory(_PREFIXES_REMEMBERED)
        self._statistics: Memory[ReuseStatistics] = Memory(_TENANTS_REMEMBERED)
        saving = 1 - options.read_price
        self._min_chance = dict.fromkeys(PrefixKind, (options.write_price - 1) / saving)
        self._min_chance[PrefixKind.NEW] = max(self._min_chance[PrefixKind.NEW], _MIN_CHANCE_OF_NEW)
        # One read does not repay a long-TTL write, so this threshold assumes that more reads follow.
        surcharge = options.long_write_price - 1
        self._min_chance[PrefixKind.SLOW] = surcharge / (surcharge + saving)

    def statistics_of(self, owner: Owner) -> ReuseStatistics:
        statistics = self._statistics.get(owner.root) or ReuseStatistics()
        self._statistics.put(owner.root, owner, statistics)
        return statistics

    def plan(self, owner: Owner, blocks: Sequence[Block], rules: ProviderRules, now: float) -> BreakpointPlan:
        """Places breakpoints. Each of `blocks` can take one, and ends a prefix long enough to be cached."""
        statistics = self.statistics_of(owner)
        prefixes = [self._visit(owner, block, statistics, rules, now) for block in blocks]
        statistics.close_overdue(now, rules.ttl_seconds)
        read = max((at for at, prefix in enumerate(prefixes) if prefix.cached_until > now), default=-1)
        is_being_written = any(prefix.writing_until > now for prefix in prefixes[read + 1 :])
        chosen = {read} if read >= 0 else set()
        for at, kind in _candidates(prefixes).items():
            prefix = prefixes[at]
            if prefix.cached_until > now:
                continue
            prefix.prediction = statistics.predict(kind, now)
            # A breakpoint inside the cached prefix is free, and keeps a shared prefix cached.
            if at < read or (not is_being_written and statistics.chance(kind) > self._min_chance[kind]):
                chosen.add(at)
                prefix.is_long, prefix.writing_until = kind is PrefixKind.SLOW, now + _WRITE_SECONDS
        if rules.marks_the_end:
            chosen.discard(len(blocks) - 1)
        places = sorted(chosen)[-rules.max_breakpoints :]
        # The provider requires long-TTL breakpoints to come before short ones.
        last_long = max((at for at in places if prefixes[at].is_long), default=-1)
        marks = {blocks[at].path: at <= last_long for at in places}
        return BreakpointPlan(marks, [prefixes[at] for at in places], read in places, rules)

    def forget(self, selectors: Sequence[Selector]) -> None:
        self._prefixes.purge(selectors)
        self._statistics.purge(selectors)

    def _visit(
        self, owner: Owner, block: Block, statistics: ReuseStatistics, rules: ProviderRules, now: float
    ) -> Prefix:
        prefix = self._prefixes.get(block.link)
        if prefix is None or now - prefix.seen_at >= rules.long_ttl_seconds:
            prefix = Prefix()
        else:
            is_soon = now - prefix.seen_at < rules.ttl_seconds
            prefix.num_returns = prefix.num_returns + 1 if is_soon else 0
            prefix.num_slow_returns += not is_soon
            if prefix.prediction and (is_soon or prefix.prediction.kind is PrefixKind.SLOW):
                statistics.confirm(prefix.prediction, now)
        prefix.seen_at, prefix.prediction = now, None
        self._prefixes.put(block.link, owner, prefix)
        return prefix


def _candidates(prefixes: Sequence[Prefix]) -> dict[int, PrefixKind]:
    """Returns the prompt's end and the end of each kind's longest prefix. Also sets the turn number."""
    ends = {kind: at for at, prefix in enumerate(prefixes) if (kind := _kind(prefix))}
    candidates = {at: kind for kind, at in ends.items()}
    previous = next((prefix for prefix in reversed(prefixes[:-1]) if prefix.turn), None)
    last = prefixes[-1]
    last.turn = previous.turn + 1 if previous else 1
    if previous is None:
        candidates.setdefault(len(prefixes) - 1, PrefixKind.NEW)
    else:
        if previous.num_returns:
            turn = PrefixKind.SECOND_TURN if last.turn == 2 else PrefixKind.LATER_TURN
            candidates.setdefault(len(prefixes) - 1, turn)
        previous.turn = 0  # a second continuation would make it a shared prefix, not a conversation
    return candidates


def _kind(prefix: Prefix) -> PrefixKind | None:
    if prefix.num_slow_returns >= 2 and not prefix.num_returns:
        return PrefixKind.SLOW
    if prefix.num_returns:
        return PrefixKind.SEEN_ONCE if prefix.num_returns == 1 else PrefixKind.SEEN_OFTEN
    return None
