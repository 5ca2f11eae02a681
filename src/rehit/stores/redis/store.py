"""The fleet's store."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from rehit.core.entry import FOREVER, Entry, Selector
from rehit.core.errors import StoreError
from rehit.stores.base import Change, Holding, Purged, Removed, Written
from rehit.stores.changes.feed import removals
from rehit.stores.identity import retired_marks
from rehit.stores.options import StoreOptions
from rehit.stores.persistent import PersistentStore
from rehit.stores.records import RecordCodec
from rehit.stores.redis import scripts
from rehit.stores.redis.address import parse_address
from rehit.stores.redis.documents import RedisDocuments
from rehit.stores.redis.layout import HOME, Layout, pin_label, shard_of, stamp_of, unpack
from rehit.stores.redis.limits import Limits
from rehit.stores.redis.nodes import Nodes
from rehit.stores.redis.puts import OVERTAKEN, PURGED, WRITTEN, Put, RecordWriter
from rehit.stores.redis.session import Session
from rehit.stores.redis.shards import Shards, by_shard
from rehit.stores.size_limit import SizeLimit

_MAINTENANCE_SECONDS = 1.0
_READ_KEYS = 1000
_SCAN_KEYS = 64
_REWRITE_ATTEMPTS = 8


class RedisStore(PersistentStore):
    """Keeps entries in Redis or Valkey, single or clustered, for processes on many hosts."""

    def __init__(self, url: str, options: StoreOptions, secret: bytes, codec: RecordCodec) -> None:
        address = parse_address(url)
        self.codec, self._options, self._clock = codec, options, options.clock
        self._is_cluster = address.is_cluster
        self._layout = Layout(address.prefix, secret)
        self._nodes = Nodes(address, self._layout.bases)
        self._shards = Shards(self._nodes, self._layout)
        self._session = Session(self._shards, f"the store in {address}", secret, codec.keyring, options.clock)
        self.documents = RedisDocuments(self._shards)
        self._limit = SizeLimit(
            self.documents, options, lambda: sum(h.bytes for h in self.holdings().values())
        )
        self._limits = Limits(self._shards, options, self._limit)
        self._record_writer = RecordWriter(self._shards, self._session, self._limits, options.clock)
        self._resurfaced: set[str] = set()  # purged entries that a read found again
        self._maintained_at = time.monotonic()

    def open(self) -> None:
        self._session.join()
        self._limit.renew()

    def get_many(self, keys: Sequence[str]) -> list[Entry | None]:
        """On a cluster, the keys of a node that is down are misses."""
        values = self._read(keys, long_timeout=False)
        found = [self._entry(key, values.get(key)) for key in keys]
        self.touch([entry for entry in found if entry])
        return found

    def touch(self, entries: Sequence[Entry]) -> None:
        self._limits.note_uses(entries)

    def put_many(self, entries: Sequence[Entry]) -> list[bool]:
        if not entries:
            return []
        self._require_joined()
        puts: dict[int, Put] = {}
        for index, entry in enumerate(entries):
            record = self.codec.encode(entry)
            if record and record.size <= min(
                self._options.largest_entry(entry.tenant), self._limit.max_bytes
            ):
                puts[index] = Put(entry, record, entry.created_at + self._session.skew)
        taken = self._record_writer.write_families(puts)
        written = [put for index, put in puts.items() if index in taken]
        self._announce([Written(put.entry.key, put.entry.layer) for put in written])
        evicted: list[Removed] = []
        tenants = {put.entry.tenant for put in written}
        num_bytes = sum(put.record.size for put in written)
        with suppress(StoreError):  # a node is down; the next maintenance makes room
            self._limits.after_put(tenants, num_bytes, self._session.now(), evicted)
        self._announce(evicted)
        return [index in taken for index in range(len(entries))]

    def rewrite(
        self, keys: Sequence[str], change: Callable[[Entry], Entry | None], at: float | None = None
    ) -> int:
        self._require_joined()
        since = FOREVER if at is None else at + self._session.skew
        count = 0
        for _ in range(_REWRITE_ATTEMPTS):
            puts = []
            for key, value in self._read(keys, long_timeout=True).items():
                old = self._entry(key, value)
                if value and old and (entry := change(old)) and (record := self.codec.encode(entry)):
                    puts.append(Put(entry, record, since, stamp_of(value)))
            outcomes = list(zip((put.entry for put in puts), self._record_writer.write(puts), strict=True))
            written = [Written(entry.key, entry.layer) for entry, reply in outcomes if reply == WRITTEN]
            purged = self._shards.erase(entry.key for entry, reply in outcomes if reply == PURGED)
            self._announce([*written, *(gone for gone, _ in purged)])
            count += len(written)
            if not (keys := [entry.key for entry, reply in outcomes if reply == OVERTAKEN]):
                return count
        raise StoreError("an entry in Redis kept changing while it was being rewritten")

    def delete(self, keys: Sequence[str]) -> None:
        self._announce([gone for gone, _ in self._shards.remove(keys)])

    def purge(self, selector: Selector) -> dict[str, int]:
        self._nodes.restore_failed()
        self._require_joined()
        if fault := self._nodes.fault:
            raise StoreError(f"Nothing was purged: {fault}")
        self._session.set_clock()
        terms, now = self._layout.terms_of(selector), self._session.now()
        # The tombstone makes shards refuse late puts, and hides entries that are not yet removed.
        self._session.add_tombstones([(terms, now)])
        self._session.publish([Purged(selector, now)])
        removed = []
        for keys in self._shards.candidates(selector, is_exhaustive=True):
            removed += self._shards.erase(keys, terms)
        self._announce(removals([gone for gone, _ in removed]))
        return dict(Counter(gone.layer for gone, was_live in removed if was_live))

    def scan(self, selector: Selector) -> Iterator[Entry]:
        seen: set[str] = set()
        for page in self._shards.candidates(selector, is_exhaustive=False):
            keys = [key for key in dict.fromkeys(page) if key not in seen]
            seen.update(keys)
            for start in range(0, len(keys), _SCAN_KEYS):
                for key, value in self._read(keys[start : start + _SCAN_KEYS], long_timeout=True).items():
                    if (entry := self._entry(key, value)) and selector.matches(entry):
                        yield entry

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        life = max(1, math.ceil(seconds * 1000))
        command = self._shards.script(scripts.LEASE, shard_of(name), holder, life, name=f"lease:{name}")
        return bool(self._nodes.run([command], long_timeout=False)[0])

    def release_many(self, leases: Sequence[tuple[str, str]]) -> None:
        script = self._shards.script
        self._nodes.run(
            [script(scripts.RELEASE, shard_of(n), holder, name=f"lease:{n}") for n, holder in leases]
        )

    def changes(self, cursor: str | None) -> tuple[str, list[Change]]:
        return self._session.changes(cursor)

    def has_no_news(self, cursor: str) -> bool:
        return self._session.has_no_news(cursor)

    def add_counts(self, amounts: Mapping[str, float]) -> None:
        self._require_joined()
        pairs = [part for name, amount in amounts.items() if math.isfinite(amount) for part in (name, amount)]
        self._nodes.run([self._shards.script(scripts.COUNT, HOME, *pairs, name="counts")])

    def counts(self) -> dict[str, float]:
        (fields,) = self._nodes.run(
            [(HOME, ("HGETALL", self._layout.bases[HOME] + "counts"))], long_timeout=False
        )
        return {name.decode(): float(value) for name, value in zip(fields[::2], fields[1::2], strict=True)}

    def holdings(self) -> dict[str, Holding]:
        expired: list[Removed] = []
        usage = self._limits.measure(None, self._session.now(), expired)
        self._announce(expired)
        return {layer: Holding(count, usage.bytes[layer]) for layer, count in usage.entries.items()}

    def maintain(self) -> None:
        if self._nodes.fault:
            self._nodes.restore_failed()
            if fault := self._nodes.fault:
                raise StoreError(fault)
            self._session.join()
        if time.monotonic() - self._maintained_at < _MAINTENANCE_SECONDS or not self._session.is_joined:
            return
        self._maintained_at = time.monotonic()
        self._session.keep_time()
        self._session.tombstones.forget_old(self._session.now())
        if self._session.has_undone_purges:
            deque(self.scan(Selector()), maxlen=0)  # reading a purged entry notes it
            self._session.has_undone_purges = False
        resurfaced, self._resurfaced = self._resurfaced, set()
        for key, value in self._read(list(resurfaced), long_timeout=True).items():
            self._entry(key, value)  # notes it again, unless it has been written anew
        removed = [gone for gone, _ in self._shards.erase(resurfaced & self._resurfaced)]
        self._limits.keep_up(self._session.now(), removed)
        self._announce(removed)

    def retire_old_keys(self) -> None:
        if self.codec.keyring:
            self._session.drop_marks(retired_marks(self._session.read_marks(), self.codec.keyring))

    def close(self) -> None:
        self._limits.save_uses()
        if self._session.is_joined:
            self._limit.withdraw()
        self._nodes.close()

    def _require_joined(self) -> None:
        if not self._session.is_joined:
            self._session.join()

    def _announce(self, changes: Sequence[Change]) -> None:
        if changes:
            self._session.publish(changes)

    def _read(self, keys: Sequence[str], long_timeout: bool) -> dict[str, bytes | None]:
        if self._is_cluster:
            groups = by_shard(keys, _READ_KEYS)
        else:
            groups = [(HOME, list(keys[i : i + _READ_KEYS])) for i in range(0, len(keys), _READ_KEYS)]
        commands = [(shard, ("MGET", *map(self._layout.name_of, some))) for shard, some in groups]
        replies = self._nodes.run(commands) if long_timeout else self._nodes.attempt(commands)
        values: dict[str, bytes | None] = {}
        for (_, some), reply in zip(groups, replies, strict=True):
            if not isinstance(reply, StoreError):
                values.update(zip(some, reply, strict=True))
        if replies and not values:
            raise StoreError(str(replies[0]))
        return values

    def _entry(self, key: str, value: bytes | None) -> Entry | None:
        try:
            written_at, labels, head, body = unpack(value or b"")
        except ValueError:
            return None
        entry = self.codec.decode(key, head, body)
        pin = pin_label(bool(entry and entry.pinned))
        if self._session.tombstones.matches(labels.decode("latin-1") + pin, written_at):
            self._resurfaced.add(key)
            return None
        return entry if entry and entry.is_kept(self._clock()) else None
