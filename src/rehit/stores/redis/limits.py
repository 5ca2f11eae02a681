"""Keeps a Redis store within its size limit, shares and quotas, by dropping what was used longest ago."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from rehit.core.entry import Entry
from rehit.stores import lifecycle
from rehit.stores.base import Removed
from rehit.stores.options import StoreOptions
from rehit.stores.redis import scripts
from rehit.stores.redis.layout import SHARDS, shard_of
from rehit.stores.redis.nodes import Command
from rehit.stores.redis.shards import Shards
from rehit.stores.shares import excess_by_layer, low_water
from rehit.stores.size_limit import SizeLimit

_MAX_UNSAVED_USES = 200_000
_IDLE_SECONDS = 600.0  # Redis drops expired entries itself, so an idle process seldom tidies their indexes


class Usage(NamedTuple):
    """What a tenant or the whole store holds, by layer."""

    entries: Counter[str]
    bytes: Counter[str]
    pinned: Counter[str]


class Limits:
    """Measures what the store holds, and evicts the least recently used entries when it is too much."""

    def __init__(self, shards: Shards, options: StoreOptions, limit: SizeLimit) -> None:
        self._shards, self._options, self._limit = shards, options, limit
        self._measured_at = time.monotonic()
        self._uses: deque[tuple[str, str, str, float]] = deque(maxlen=_MAX_UNSAVED_USES)
        self._latest = 0.0
        self._has_put = False
        self._evicting = threading.Lock()
        self._added_bytes = 0  # all that this process has put
        self._other_bytes = math.inf  # what the store held at the last measurement, less `_added_bytes`
        lifecycle.on_fork(child=self._reset_in_child)

    def _reset_in_child(self) -> None:
        self._evicting = threading.Lock()

    def use_time(self) -> float:
        self._latest = max(time.time(), self._latest + 1e-6)
        return self._latest

    def note_uses(self, entries: Sequence[Entry]) -> None:
        self._uses.extend([(entry.key, entry.layer, entry.tenant, self.use_time()) for entry in entries])

    def save_uses(self) -> None:
        uses = {}
        while self._uses:
            try:
                key, layer, tenant, at = self._uses.popleft()
            except IndexError:
                break
            uses[key, layer, tenant] = at
        lists: dict[tuple[int, str | None, str], list[str | float]] = {}
        for (key, layer, tenant), at in uses.items():
            for whose in (None, tenant):
                lists.setdefault((shard_of(key), whose, layer), []).extend((at, key))
        layout = self._shards.layout
        commands: list[tuple[int, Command]] = [
            (shard, ("ZADD", layout.bases[shard] + layout.lru_name(whose, layer), "XX", "GT", *pairs))
            for (shard, whose, layer), pairs in lists.items()
        ]
        self._shards.nodes.attempt(commands, long_timeout=True)

    def measure(self, tenant: str | None, now: float, removed: list[Removed]) -> Usage:
        """What a tenant, or everyone, holds. Expired entries go first, and are added to `removed`."""
        shards, owner = self._shards, self._shards.layout.owner(tenant)
        added_before = self._added_bytes  # another thread's put may come too late to be measured
        replies = shards.nodes.run([shards.script(scripts.USAGE, shard, now, owner) for shard in SHARDS])
        removed += (gone for gone, _ in shards.unlink([row for rows, _ in replies for row in rows]))
        usage = Usage(Counter(), Counter(), Counter())
        for _, fields in replies:
            for name, amount in zip(fields[::2], fields[1::2], strict=True):
                kind, _, layer = name.decode().partition(" ")
                getattr(usage, kind)[unquote(layer)] += int(amount)
        if tenant is None:
            self._other_bytes = usage.bytes.total() - added_before
            self._measured_at = time.monotonic()
        return usage

    def after_put(self, tenants: Collection[str], num_bytes: int, now: float, removed: list[Removed]) -> None:
        self._added_bytes += num_bytes
        self._has_put = True
        self._limit.note_write()
        for tenant in tenants:
            if quota := self._options.quota_of(tenant):
                self._fit(tenant, quota, now, removed)
        if self._added_bytes + self._other_bytes > self._limit.max_bytes:
            self._fit(None, self._limit.max_bytes, now, removed)

    def keep_up(self, now: float, removed: list[Removed]) -> None:
        """Only writers evict, because a process that just reads stats may have a smaller limit set."""
        self._limit.renew()
        self.save_uses()
        if self._has_put:
            self._has_put = False
            self._fit(None, self._limit.max_bytes, now, removed)
        elif time.monotonic() - self._measured_at > _IDLE_SECONDS:
            self.measure(None, now, removed)

    def _fit(self, tenant: str | None, limit: int, now: float, removed: list[Removed]) -> None:
        with self._evicting:  # or two threads would each free the same excess
            self._evict(tenant, limit, now, removed)

    def _evict(self, tenant: str | None, limit: int, now: float, removed: list[Removed]) -> None:
        shards = self._shards
        while (usage := self.measure(tenant, now, removed)).bytes.total() > limit:
            if tenant is None and usage.bytes.total() <= (limit := self._limit.confirm()):
                return
            self.save_uses()
            room = low_water(limit) - usage.pinned.total()
            has_candidates = False
            evictable = usage.bytes - usage.pinned
            for layer, excess in excess_by_layer(evictable, room, self._options.share_of).items():
                count = min(1 + excess * usage.entries[layer] // usage.bytes[layer], 500)
                name = shards.layout.lru_name(tenant, layer)
                lists = shards.nodes.run([shards.script(scripts.OLDEST, s, name, count) for s in SHARDS])
                oldest = sorted((row for rows in lists for row in rows), key=lambda row: float(row[0]))
                victims = []
                for _, key, size in oldest:
                    if excess > 0:
                        victims.append(key.decode())
                        excess -= int(size)
                removed += (gone for gone, _ in shards.remove(victims))
                has_candidates |= bool(victims)
            if not has_candidates:
                return
