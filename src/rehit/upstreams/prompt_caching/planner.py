"""Decides which blocks get a breakpoint. No I/O; the time is passed in.

A write costs more than plain input and a read much less, so a prefix is marked when the chance that it
returns in time outweighs the surcharge. That chance is learned for each tenant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from rehit.core.entry import Selector
from rehit.upstreams.prompt_caching.layout import Block, Path
from rehit.upstreams.prompt_caching.options import PromptCacheOptions
from rehit.upstreams.prompt_caching.reuse_statistics import Bet, Habits, Kind
from rehit.upstreams.prompt_memory import Memory, Owner

_PREFIXES_REMEMBERED = 100_000
_TENANTS_REMEMBERED = 10_000
_WRITE_SECONDS = 2.0  # until the first reply has begun, every call with the breakpoint pays for the write
_SURE_ENOUGH_OF_NEW = 0.6  # above break-even: a wrong guess here would tax traffic that never repeats
_NEVER = float("-inf")


class Terms(NamedTuple):
    """A provider's rules."""

    ttl_seconds: float
    long_ttl_seconds: float  # the same, where there is no longer one
    max_breakpoints: int
    marks_the_end: bool  # the provider puts a breakpoint of its own after the last turn


ANTHROPIC = Terms(300, 3600, 4, marks_the_end=False)
OPENAI = Terms(1800, 1800, 3, marks_the_end=True)


class Prefix(msgspec.Struct):
    seen_at: float = _NEVER
    num_returns: int = 0  # in a row, each within the short lifetime
    num_slow_returns: int = 0
    turn: int = 0  # if a prompt ended here, which of its conversation it was
    cached_until: float = _NEVER
    writing_until: float = _NEVER
    is_long: bool = False
    bet: Bet | None = None


class Plan(NamedTuple):
    marks: dict[Path, bool]  # whether each gets the long lifetime
    prefixes: list[Prefix]  # those marked
    expects_read: bool
    terms: Terms

    def settle(self, now: float, is_taken: bool) -> None:
        """The provider has begun its reply, or refused."""
        for prefix in self.prefixes:
            prefix.writing_until = _NEVER
            if is_taken:
                prefix.cached_until = now + (
                    self.terms.long_ttl_seconds if prefix.is_long else self.terms.ttl_seconds
                )


class Planner:
    def __init__(self, options: PromptCacheOptions) -> None:
        self._prefixes: Memory[Prefix] = Memory(_PREFIXES_REMEMBERED)
        self._habits: Memory[Habits] = Memory(_TENANTS_REMEMBERED)
        saving = 1 - options.read_price
        self._needed = dict.fromkeys(Kind, (options.write_price - 1) / saving)
        self._needed[Kind.NEW] = max(self._needed[Kind.NEW], _SURE_ENOUGH_OF_NEW)
        # One read does not repay a long write, so this counts on the reads that follow it.
        self._needed[Kind.SLOW] = (options.long_write_price - 1) / (options.long_write_price - 1 + saving)

    def habits_of(self, owner: Owner) -> Habits:
        habits = self._habits.get(owner.root) or Habits()
        self._habits.put(owner.root, owner, habits)
        return habits

    def plan(self, owner: Owner, blocks: Sequence[Block], terms: Terms, now: float) -> Plan:
        """`blocks` are those that can take a breakpoint and end a prefix long enough to be cached."""
        habits = self.habits_of(owner)
        prefixes = [self._visit(owner, block, habits, terms, now) for block in blocks]
        habits.close_overdue(now, terms.ttl_seconds)
        read = max((at for at, prefix in enumerate(prefixes) if prefix.cached_until > now), default=-1)
        is_being_written = any(prefix.writing_until > now for prefix in prefixes[read + 1 :])
        chosen = {read} if read >= 0 else set()
        for at, kind in _candidates(prefixes).items():
            prefix = prefixes[at]
            if prefix.cached_until > now:
                continue
            prefix.bet = habits.bet(kind, now)
            # Before the read, a breakpoint costs nothing, and keeps a shared prefix alive for others.
            if at < read or (not is_being_written and habits.chance(kind) > self._needed[kind]):
                chosen.add(at)
                prefix.is_long, prefix.writing_until = kind is Kind.SLOW, now + _WRITE_SECONDS
        if terms.marks_the_end:
            chosen.discard(len(blocks) - 1)
        places = sorted(chosen)[-terms.max_breakpoints :]
        # The provider wants long lifetimes first.
        last_long = max((at for at in places if prefixes[at].is_long), default=-1)
        marks = {blocks[at].path: at <= last_long for at in places}
        return Plan(marks, [prefixes[at] for at in places], read in places, terms)

    def forget(self, selectors: Sequence[Selector]) -> None:
        self._prefixes.purge(selectors)
        self._habits.purge(selectors)

    def _visit(self, owner: Owner, block: Block, habits: Habits, terms: Terms, now: float) -> Prefix:
        prefix = self._prefixes.get(block.link)
        if prefix is None or now - prefix.seen_at >= terms.long_ttl_seconds:
            prefix = Prefix()
        else:
            is_soon = now - prefix.seen_at < terms.ttl_seconds
            prefix.num_returns = prefix.num_returns + 1 if is_soon else 0
            prefix.num_slow_returns += not is_soon
            if prefix.bet and (is_soon or prefix.bet.kind is Kind.SLOW):
                habits.win(prefix.bet, now)
        prefix.seen_at, prefix.bet = now, None
        self._prefixes.put(block.link, owner, prefix)
        return prefix


def _candidates(prefixes: Sequence[Prefix]) -> dict[int, Kind]:
    """The end of the prompt, and of the longest prefix of each kind. Notes which turn the prompt is."""
    ends = {kind: at for at, prefix in enumerate(prefixes) if (kind := _kind(prefix))}
    candidates = {at: kind for kind, at in ends.items()}
    previous = next((prefix for prefix in reversed(prefixes[:-1]) if prefix.turn), None)
    last = prefixes[-1]
    last.turn = previous.turn + 1 if previous else 1
    if previous and previous.num_returns:
        candidates.setdefault(len(prefixes) - 1, Kind.SECOND_TURN if last.turn == 2 else Kind.LATER_TURN)
    elif not previous:
        candidates.setdefault(len(prefixes) - 1, Kind.NEW)
    if previous:
        previous.turn = 0  # a second continuation would make it a shared prefix, not a conversation
    return candidates


def _kind(prefix: Prefix) -> Kind | None:
    if prefix.num_slow_returns >= 2 and not prefix.num_returns:
        return Kind.SLOW
    if prefix.num_returns:
        return Kind.SEEN_ONCE if prefix.num_returns == 1 else Kind.SEEN_OFTEN
    return None
