"""Keeps a SQLite store within its limits. Each row holds its own history; a policy judges samples of rows."""

import time
from collections import deque
from collections.abc import Collection
from random import Random
from typing import Any

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry
from rehit.core.eviction.base import worth
from rehit.core.eviction.sampled import ROWS_PER_VICTIM, SampledPolicy
from rehit.stores.options import StoreOptions
from rehit.stores.shares import excess_by_layer, low_water
from rehit.stores.size_limit import SizeLimit
from rehit.stores.sqlite.batch import Batch
from rehit.stores.sqlite.database import insert_rows
from rehit.stores.sqlite.schema import IN_LIST, as_json, slot_of

_SEEN_WHOLE = 1000  # entries; a larger group is sampled
_SAMPLE_ROWS = (320, 20_000)
_MAX_UNSAVED_USES = 500_000
_FLOOD_USES, _FLOOD_SHARE = 5000, 1 / 16  # between two saves
_COLUMNS = "printf('%016x', slot), size, cost, hits, round(used_at * 1e6)"  # JSON keeps only 15 digits
_FIELDS = "slots.slot AS slot, size, cost, hits, used_at"


class Evictor:
    """Chooses and removes entries when the store or a tenant is over its limit.

    Any thread may call `note_use`. The rest runs inside a write transaction, so in one thread at a time.
    """

    def __init__(self, options: StoreOptions, limit: SizeLimit) -> None:
        self._options, self._limit = options, limit
        self._policy = SampledPolicy(options.eviction, options.max_bytes)
        self.uses: deque[tuple[int, int, float, float]] = deque(maxlen=_MAX_UNSAVED_USES)
        self._hands: BoundedMap[tuple[str | None, str], int] = BoundedMap(1000)
        self._latest = 0.0
        self._random = Random().random

    def note_use(self, slot: int, entry: Entry) -> None:
        self.uses.append((slot, entry.size, worth(entry.cost, entry.seconds), self._now()))

    def sample_use(self, slot: int, entry: Entry) -> None:
        """As `note_use`, but only now and then in a flood of hits, since saving each rewrites a page."""
        if len(self.uses) < _FLOOD_USES or self._random() < _FLOOD_SHARE:
            self.note_use(slot, entry)

    def history_for(self, slot: int, entry: Entry, size: int) -> tuple[float, int, float]:
        """The cost, hits and time of last use that a new row starts with."""
        cost = worth(entry.cost, entry.seconds)
        now = self._now()
        return cost, self._policy.added(f"{slot:016x}", size, cost, now), now

    def save_uses(self, batch: Batch) -> None:
        uses: dict[int, list[Any]] = {}
        for _ in range(len(self.uses)):
            slot, size, cost, at = self.uses.popleft()
            self._policy.used(f"{slot:016x}", size, cost, at)
            if use := uses.get(slot):
                use[1] += 1
                use[2] = at
            else:
                uses[slot] = [slot, 1, at]
        insert_rows(
            batch.connection,
            "UPDATE OR FAIL slots SET hits = hits + use.column2, used_at = max(used_at, use.column3) "
            "FROM (VALUES {}) AS use WHERE slot = use.column1",
            [uses[slot] for slot in sorted(uses)],
        )

    def make_room(self, batch: Batch, tenants: Collection[str], newcomers: Collection[int]) -> None:
        """Evict until the tenants' quotas and the store's limit hold. `newcomers` are slots just written."""
        spared = {f"{slot:016x}" for slot in newcomers}
        for tenant in tenants:
            if quota := self._options.quota_of(tenant):
                self._fit(batch, tenant, quota, spared)
        if sum(row[3] for row in batch.usage_of(None)) > self._limit.max_bytes:
            self._fit(batch, None, self._limit.confirm(), spared)
        self._policy.resize(self._limit.max_bytes)

    def _now(self) -> float:
        """Strictly rising, so that the order of uses is kept."""
        self._latest = max(time.time(), self._latest + 2e-6)
        return self._latest

    def _fit(self, batch: Batch, tenant: str | None, limit: int, spared: set[str]) -> None:
        usage = batch.usage_of(tenant)
        if sum(row[3] for row in usage) <= limit:
            return
        batch.changes += batch.remove("expires <= ?", (self._options.clock(),), limit=5000)
        self.save_uses(batch)
        while (usage := batch.usage_of(tenant)) and sum(row[3] for row in usage) > limit:
            room = low_water(limit) - sum(size for _, pinned, _, size in usage if pinned)
            held = {layer: size for layer, pinned, _, size in usage if not pinned}
            counts = {layer: count for layer, pinned, count, _ in usage if not pinned}
            excess = excess_by_layer(held, room, self._options.share_of)
            if not excess:
                return  # pinned entries fill it
            layer = max(excess, key=excess.__getitem__)
            rows = self._sample(batch, tenant, layer, counts[layer], excess[layer] / max(held[layer], 1))
            # A new entry has had no chance of a hit, so it is evicted only when nothing older is left.
            rows = [row for row in rows if row[0] not in spared] or rows
            history = [
                (slot, size, cost or 0.0, hits, used_at / 1e6) for slot, size, cost, hits, used_at in rows
            ]
            slots = [int(slot, 16) for slot in self._policy.victims(history, excess[layer], time.time())]
            removed = batch.remove(f"id IN (SELECT entry FROM slots WHERE slot {IN_LIST})", (as_json(slots),))
            if not removed:
                return
            batch.changes += removed

    def _sample(self, batch: Batch, tenant: str | None, layer: str, count: int, fraction: float) -> list[Any]:
        scopes = "SELECT id FROM scopes WHERE layer = ?" + ("" if tenant is None else " AND tenant = ?")
        labels = [layer] if tenant is None else [layer, tenant]
        if count <= _SEEN_WHOLE:
            whole = (
                f"(SELECT {_FIELDS} FROM entries JOIN slots ON slots.slot = entries.slot "
                f"WHERE entries.scope IN ({scopes}) AND layer IS NOT NULL)"
            )
            return batch.rows(_COLUMNS, whole, labels)
        # Slots are hashes, so a run of them is a uniform sample.
        wanted = min(
            max(int(fraction * count + 1) * ROWS_PER_VICTIM, _SAMPLE_ROWS[0]), _SAMPLE_ROWS[1], count
        )
        owned = "" if tenant is None else "AND (SELECT tenant FROM scopes WHERE id = scope) = ?"
        run = (
            f"(SELECT {_FIELDS} FROM slots WHERE layer = ? {owned} "
            "AND slot > ? AND slot <= ? ORDER BY slot LIMIT ?)"
        )
        # A random start, or short-lived processes would all thin out the same run.
        hand = self._hands.get((tenant, layer), slot_of(str(time.time())))
        rows = batch.rows(_COLUMNS, run, [*labels, hand, 2**63 - 1, wanted])
        if len(rows) < wanted:
            rows += batch.rows(_COLUMNS, run, [*labels, -1, hand, wanted - len(rows)])
        if rows:
            self._hands[tenant, layer] = int(rows[-1][0], 16)
        return rows
