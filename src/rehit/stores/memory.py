"""A store in this process's memory."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import islice

import msgspec

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry, Selector
from rehit.core.eviction.base import Policy, worth
from rehit.core.eviction.registry import make_policy
from rehit.stores import lifecycle
from rehit.stores.base import Change, Holding, Lost, Purged, Removed, Store, Written
from rehit.stores.changes.feed import MAX_REMOVALS, removals
from rehit.stores.changes.tombstones import Tombstones, with_tags
from rehit.stores.options import StoreOptions
from rehit.stores.shares import excess_by_layer

_MAX_LEASES = 500_000


class _Account:
    """What one tenant with a quota, or the whole store, holds."""

    def __init__(self, limit: int, eviction: str) -> None:
        self.limit = limit
        self.bytes = 0
        self.evictable: Counter[str] = Counter()
        self.policies: defaultdict[str, Policy[str]] = defaultdict(lambda: make_policy(eviction, limit))

    def add(self, entry: Entry) -> None:
        self.bytes += entry.size
        if not entry.pinned:
            self.evictable[entry.layer] += entry.size
            self.policies[entry.layer].add(entry.key, entry.size, worth(entry.cost, entry.seconds))

    def remove(self, entry: Entry, replaced: bool) -> None:
        self.bytes -= entry.size
        if not entry.pinned:
            self.evictable[entry.layer] -= entry.size
            if not replaced:
                self.policies[entry.layer].remove(entry.key)


class MemoryStore(Store):
    """Keeps entries in a dictionary, with the same limits, purges and feed as the other stores."""

    is_remote = False
    is_shared = False

    def __init__(self, options: StoreOptions | None = None) -> None:
        self._options = options = options or StoreOptions()
        self._clock = options.clock
        self._lock = threading.RLock()
        self._entries: dict[str, Entry] = {}
        self._children: defaultdict[str, set[str]] = defaultdict(set)
        self._expiries: list[tuple[float, str]] = []
        self._whole = _Account(options.max_bytes, options.eviction)
        self._tenants: dict[str, _Account] = {}
        self._layer_entries: Counter[str] = Counter()
        self._layer_bytes: Counter[str] = Counter()
        self._tombstones = Tombstones()
        self._leases: BoundedMap[str, tuple[str, float]] = BoundedMap(_MAX_LEASES)
        self._lease_ends: list[tuple[float, str]] = []
        self._changes: deque[Change] = deque(maxlen=2 * MAX_REMOVALS)
        self._num_changes = 0
        self._counts: defaultdict[str, float] = defaultdict(float)
        lifecycle.on_fork(before=self._before_fork, parent=self._after_fork, child=self._after_fork)

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        now = self._clock()
        found = [entry if entry and entry.is_kept(now) else None for entry in map(self._entries.get, keys)]
        self.touch([entry for entry in found if entry])
        return found

    def touch(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            for entry in entries:
                self._whole.policies[entry.layer].touch(entry.key)
                if account := self._tenants.get(entry.tenant):
                    account.policies[entry.layer].touch(entry.key)

    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        with self._lock:
            self._expire()
            return [self._put(entry) for entry in entries]

    def add_tags(self, keys: Sequence[str], tags: Sequence[str], at: float | None = None) -> None:
        with self._lock:
            for entry in map(self._entries.get, keys):
                if entry and (tagged := with_tags(entry, tags)) is not entry:
                    if at is not None and self._tombstones.matches(tagged, at):
                        self._erase([entry.key])
                    else:
                        self._entries[entry.key] = tagged
                        self._announce([Written(entry.key, entry.layer)])

    def set_pinned(self, key: str, pinned: bool) -> bool:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or not entry.is_kept(self._clock()):
                return False
            self._insert(msgspec.structs.replace(entry, pinned=pinned))
            return True

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            self._announce(self._remove(keys))

    def purge(self, selector: Selector) -> dict[str, int]:
        with self._lock:
            self._expire()
            purge = Purged(selector, self._clock())
            self._tombstones.add(purge)
            self._announce([purge])
            return dict(Counter(gone.layer for gone in self._erase([e.key for e in self._pick(selector)])))

    def scan(self, selector: Selector) -> Iterator[Entry]:
        with self._lock:
            picked = self._pick(selector)
        now = self._clock()
        return (entry for entry in reversed(picked) if entry.is_kept(now))

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        with self._lock:
            now = self._clock()
            owner, until = self._leases.get(name, (holder, now))
            if owner != holder and until > now:
                return False
            self._leases[name] = (holder, now + seconds)
            heappush(self._lease_ends, (now + seconds, name))
            if len(self._lease_ends) > 2 * len(self._leases) + 64:
                self._lease_ends = sorted((until, name) for name, (_, until) in self._leases.items())
            return True

    def release(self, name: str, holder: str) -> None:
        with self._lock:
            if name in self._leases and self._leases[name][0] == holder:
                del self._leases[name]

    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        with self._lock:
            missed = 0 if cursor is None else self._num_changes - int(cursor)
            if not 0 <= missed <= len(self._changes):
                return str(self._num_changes), [Lost()]
            return str(self._num_changes), list(islice(reversed(self._changes), missed))[::-1]

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def counts(self) -> dict[str, float]:
        with self._lock:
            return dict(self._counts)

    def holdings(self) -> dict[str, Holding]:
        with self._lock:
            self._expire()
            return {
                layer: Holding(n, self._layer_bytes[layer]) for layer, n in self._layer_entries.items() if n
            }

    def maintain(self) -> None:
        with self._lock:
            self._expire()
            now = self._clock()
            while self._lease_ends and self._lease_ends[0][0] <= now:
                name = heappop(self._lease_ends)[1]
                if name in self._leases and self._leases[name][1] <= now:
                    del self._leases[name]

    def close(self) -> None:
        pass

    def _before_fork(self) -> None:
        self._lock.acquire()

    def _after_fork(self) -> None:
        self._lock.release()

    def _put(self, entry: Entry) -> bool:
        began = entry.created_at
        if entry.size > self._options.largest_entry(entry.tenant) or self._tombstones.matches(entry, began):
            return False
        if entry.parent and entry.parent not in self._entries and self._tombstones.any_since(began):
            return False
        if entry.key not in self._entries:
            self._make_room(entry, entry.size)  # before adding, so the policy cannot evict the new entry
        self._insert(entry)
        self._make_room(entry, 0)
        return True

    def _make_room(self, entry: Entry, needed: int) -> None:
        for account in self._accounts(entry.tenant):
            if account.bytes + needed <= account.limit:
                continue
            room = account.limit - account.bytes + account.evictable.total()
            held = account.evictable + Counter({entry.layer: needed})
            excess = excess_by_layer(held, room, self._options.share_of)
            for layer in sorted(excess, key=excess.__getitem__, reverse=True):
                policy, allowed = account.policies[layer], account.evictable[layer] - excess[layer]
                while (
                    len(policy)
                    and account.evictable[layer] > allowed
                    and account.bytes + needed > account.limit
                ):
                    self._announce(self._remove([policy.evict()]))

    def _accounts(self, tenant: str) -> tuple[_Account, ...]:
        quota = self._options.quota_of(tenant)
        if quota is None:
            return (self._whole,)
        if tenant not in self._tenants:
            self._tenants[tenant] = _Account(quota, self._options.eviction)
        return self._tenants[tenant], self._whole

    def _insert(self, entry: Entry) -> None:
        old = self._entries.get(entry.key)
        alike = old and (old.layer, old.tenant, old.pinned) == (entry.layer, entry.tenant, entry.pinned)
        self._remove([entry.key], replaced=bool(alike))
        self._entries[entry.key] = entry
        self._layer_entries[entry.layer] += 1
        self._layer_bytes[entry.layer] += entry.size
        for account in self._accounts(entry.tenant):
            account.add(entry)
        if entry.parent:
            self._children[entry.parent].add(entry.key)
        if not entry.pinned:
            heappush(self._expiries, (entry.keep_until, entry.key))
        if len(self._expiries) > 2 * len(self._entries) + 64:
            self._expiries = [(e.keep_until, e.key) for e in self._entries.values() if not e.pinned]
            heapify(self._expiries)
        self._announce([Written(entry.key, entry.layer)])

    def _remove(self, keys: Iterable[str], replaced: bool = False) -> list[Removed]:
        removed = []
        for key in keys:
            if entry := self._entries.pop(key, None):
                self._layer_entries[entry.layer] -= 1
                self._layer_bytes[entry.layer] -= entry.size
                for account in self._accounts(entry.tenant):
                    account.remove(entry, replaced)
                    if account is not self._whole and not (account.bytes or replaced):
                        del self._tenants[entry.tenant]
                if entry.parent:
                    self._children[entry.parent].discard(key)
                    if not self._children[entry.parent]:
                        del self._children[entry.parent]
                removed.append(Removed(key, entry.layer))
        return removed

    def _erase(self, keys: list[str]) -> list[Removed]:
        removed = []
        while keys:
            removed += self._remove(keys)
            keys = [child for key in keys for child in self._children.get(key, ())]
        self._announce(removals(removed))
        return removed

    def _pick(self, selector: Selector) -> list[Entry]:
        if selector.key is None:
            return list(filter(selector.matches, self._entries.values()))
        keys = [*self._children.get(selector.key, ()), selector.key]
        return [entry for entry in map(self._entries.get, keys) if entry and selector.matches(entry)]

    def _expire(self) -> None:
        now = self._clock()
        while self._expiries and self._expiries[0][0] <= now:
            entry = self._entries.get(heappop(self._expiries)[1])
            if entry and not entry.is_kept(now):
                self._announce(self._remove([entry.key]))

    def _announce(self, changes: Sequence[Change]) -> None:
        self._changes.extend(changes)
        self._num_changes += len(changes)
