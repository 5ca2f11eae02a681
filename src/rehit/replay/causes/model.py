"""Runs a trace through a model of the cache, with any set of fixes applied."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rehit.core.eviction.registry import make_policy
from rehit.core.reasons import Reason
from rehit.protocols.ignore import IgnoreRule
from rehit.replay.causes import fixes
from rehit.replay.causes.findings import Cost
from rehit.replay.causes.fixes import Fix
from rehit.replay.causes.trace import Part, Shape, Trace, Use

_MAX_PARTS = 10  # headers and fields to try a fix for
_ENOUGH = 0.95  # a TTL is long enough if it wins back this share of what expiry loses
_HEADROOM = 1.25
_PROVIDER_TTL = 300


class Limits(NamedTuple):
    ttl: float = math.inf
    max_bytes: float = math.inf
    eviction: str = "auto"


class CacheModel:
    """Finds the fixes that a trace might gain from, and counts its hits under any set of them."""

    def __init__(self, trace: Trace, limits: Limits) -> None:
        self._trace, self._shapes, self._limits = trace, trace.shapes, limits
        self.has_times = all(use.time is not None for use in trace.uses)
        self._uses = sorted(trace.uses, key=lambda use: use.time or 0) if self.has_times else trace.uses
        self._parts: dict[Fix, Part] = {}
        self._rules: dict[Fix, list[IgnoreRule]] = {}
        self._ttls: dict[Fix, float] = {}
        self._sizes: dict[Fix, int] = {}
        self._systems: dict[tuple[IgnoreRule, ...], Sequence[int]] = {}
        self._hits: dict[frozenset[Fix], Cost] = {}
        self._find_key_fixes()
        self._find_size()
        self._find_ttl()

    @property
    def fixes(self) -> list[Fix]:
        return [*self._rules, *self._parts, *self._ttls, *self._sizes]

    def hits(self, applied: Collection[Fix]) -> Cost:
        name = frozenset(applied)
        if name not in self._hits:
            total = self._hits[name] = Cost()
            for use, is_hit in self._run(name):
                if is_hit:
                    total.add(self._shapes[use.shape].tokens, self._shapes[use.shape].money)
        return self._hits[name]

    def without_settings(self) -> dict[Fix, Cost]:
        """The repeats that only a change to the requests could turn into hits."""
        costs: defaultdict[Fix, Cost] = defaultdict(Cost)
        seen: set[int] = set()
        for use in self._uses:
            if obstacle := (shape := self._shapes[use.shape]).obstacle:
                if use.shape in seen:
                    fix = (
                        fixes.REMOTE_CONTENT
                        if obstacle == Reason.REMOTE_CONTENT
                        else fixes.for_route(obstacle)
                    )
                    costs[fix].add(shape.tokens, shape.money)
                elif use.may_store:
                    seen.add(use.shape)
        return costs

    def prefix_saving(self, applied: Collection[Fix]) -> Cost:
        """What breakpoints would save on the remaining misses, net of writes, in full-price tokens."""
        options, total = self._trace.prompt_cache, Cost()
        if options is None or not any(shape.prefixes for shape in self._shapes):
            return total
        last_used: dict[int, float] = {}
        paid_for: set[int] = set()
        for use, is_hit in self._run(frozenset(applied)):
            shape, now = self._shapes[use.shape], use.time or 0.0
            if is_hit or not shape.prefixes:
                continue
            warm = [
                each for each in shape.prefixes if now - last_used.get(each[0], -math.inf) < _PROVIDER_TTL
            ]
            if warm:
                name, tokens = warm[-1]
                saved = tokens * (1 - options.read_price - (options.write_price - 1) * (name not in paid_for))
                total.add(saved, None if shape.input_price is None else saved * shape.input_price)
                paid_for.add(name)
            paid_for -= {name for name, _ in shape.prefixes} - {name for name, _ in warm}
            last_used.update((name, now) for name, _ in shape.prefixes)
        return total

    def _run(self, applied: frozenset[Fix]) -> Iterator[tuple[Use, bool]]:
        """Each use, and whether it hits."""
        keys, shapes = self._keys(applied), self._shapes
        ttl = max([self._limits.ttl, *(self._ttls.get(fix, 0) for fix in applied)])
        room = max([self._limits.max_bytes, *(self._sizes.get(fix, 0) for fix in applied)])
        sizes = self._sizes_by_key(keys)
        policy = make_policy(self._limits.eviction, int(room)) if sum(sizes.values()) > room else None
        fresh_until: dict[int, float] = {}
        for use in self._uses:
            key, now = keys[use.shape], (use.time or 0.0) * self.has_times
            if key is None:
                yield use, False
                continue
            is_held = key in fresh_until
            is_hit = is_held and use.may_read and now < fresh_until[key]
            yield use, is_hit
            if policy is not None and is_held:
                policy.touch(key)
            if is_hit or not use.may_store:
                continue
            if policy is not None and not is_held:
                if sizes[key] > self._limits.max_bytes:
                    continue
                while room < sizes[key]:
                    evicted = policy.evict()
                    room += sizes[evicted]
                    del fresh_until[evicted]
                room -= sizes[key]
                policy.add(key, int(sizes[key]), shapes[use.shape].money or 0.0)
            fresh_until[key] = now + (ttl if use.ttl is None else use.ttl)

    def _keys(self, applied: Collection[Fix]) -> list[int | None]:
        """The number of each shape's key, or None if it bypasses the cache."""
        rules = tuple(rule for fix, own in self._rules.items() if fix in applied for rule in own)
        if rules not in self._systems:
            self._systems[rules] = self._trace.prompts.merged_by(rules)
        systems, left_out = self._systems[rules], {self._parts.get(fix) for fix in applied}
        shares_samples = fixes.SAMPLED in applied
        numbers: dict[object, int] = {}

        def key(shape: Shape) -> int | None:
            if shape.obstacle or (shape.is_sampled and not shares_samples):
                return None
            parts = shape.parts and tuple([pair for pair in shape.parts if pair[0] not in left_out])
            return numbers.setdefault((shape.base, systems[shape.system], parts), len(numbers))

        return list(map(key, self._shapes))

    def _sizes_by_key(self, keys: list[int | None]) -> dict[int, float]:
        return {key: shape.size for key, shape in zip(keys, self._shapes, strict=True) if key is not None}

    def _find_key_fixes(self) -> None:
        """Looks at what differs between requests that ask the same thing."""
        latest: dict[int, Shape] = {}
        differing: Counter[Part] = Counter()
        prompts: dict[tuple[int, int], None] = {}
        for shape in self._shapes:
            earlier, latest[shape.base] = latest.get(shape.base, shape), shape
            if earlier.parts != shape.parts:
                differing.update(dict(sorted(set(earlier.parts) ^ set(shape.parts))).keys())
            if earlier.system != shape.system:
                prompts[earlier.system, shape.system] = None
        for kind, rules in self._trace.prompts.rules_for(prompts).items():
            self._rules[fixes.for_prompt(kind, rules)] = rules
        if any(shape.is_sampled for shape in self._shapes):
            self._parts[fixes.SAMPLED] = ("sampled", "")
        for part, _ in differing.most_common(_MAX_PARTS):
            self._parts[self._fix_for(part)] = part

    def _fix_for(self, part: Part) -> Fix:
        match part:
            case "header", name:
                return fixes.for_header(name)
            case "field", name:
                return fixes.for_field(name)
            case "keys", _:
                return fixes.for_keys(self._keys_rotate())
        return fixes.END_USER if part[0] == "end-user" else fixes.SAMPLED

    def _keys_rotate(self) -> bool:
        """Whether most tenants are done before the next one is half way through."""
        spans: dict[str, list[int]] = {}
        for at, use in enumerate(self._uses):
            spans.setdefault(self._shapes[use.shape].tenant, [at, at])[1] = at
        handovers = [one[1] < sum(following) / 2 for one, following in pairwise(spans.values())]
        return 2 * sum(handovers) > len(handovers)

    def _find_size(self) -> None:
        def needed(applied: Collection[Fix]) -> float:
            return sum(self._sizes_by_key(self._keys(applied)).values())

        if (num_bytes := needed(self.fixes)) > self._limits.max_bytes:
            size = fixes.round_size(num_bytes * _HEADROOM)
            self._sizes[fixes.for_size(size)] = size

    def _find_ttl(self) -> None:
        span = (self._uses[-1].time or 0) - (self._uses[0].time or 0) if self.has_times and self._uses else 0
        if span < self._limits.ttl:
            return
        others = self.fixes
        self._ttls = {fixes.for_ttl(name): ttl for name, ttl in fixes.longer_ttls(self._limits.ttl).items()}
        now, most = self.hits(others).requests, self.hits(self.fixes).requests
        enough = (
            fix for fix in self._ttls if self.hits([*others, fix]).requests - now >= _ENOUGH * (most - now)
        )
        best = next(enough)
        self._ttls = {best: self._ttls[best]}
