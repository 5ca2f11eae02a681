"""Each tenant's records and learner, kept in step with the store."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from rehit.core.entry import Entry, Layer, Selector
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.learning.learner import TRAINING_RECORDS, Learner
from rehit.semantic.learning.wording import CANNED, Cluster, WordingModel, fit_wording
from rehit.semantic.options import SemanticOptions
from rehit.semantic.records import RECORD_PREFIX, Record, record_key, value_of
from rehit.semantic.stats import TenantStatus, publish_status
from rehit.stores.changes.follower import Follower, Later
from rehit.stores.tiered.store import TieredStore

_FIRST_REBUILD = 60
_REBUILD_GROWTH = 0.4
_PURGE_WEIGHT = 5  # a purged record counts as this many new ones toward the next rebuild
_PUBLISH_EVERY = 20


class Tenant:
    """One tenant's records, and the learner that is built from them. Hold `lock` for any access."""

    def __init__(self, name: str, scaled: Callable[[float], float], later: Later | None) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.records: dict[str, Record] = {}
        self.verdicts: Counter[bool] = Counter()  # the random audits' verdicts; True is wrong
        self.published: TenantStatus | None = None
        self.is_judge_failing = False
        self._scaled, self._later = scaled, later
        self._learner: Learner | None = None
        self._until_rebuild = _FIRST_REBUILD
        self._is_rebuilding = False
        self._was_purged = False  # since the last rebuild

    @property
    def learner(self) -> Learner:
        if self._learner is None:
            records = self._begin_rebuild()
            self._learner = self._replay(records, *self._fit_wording(records))
        return self._learner

    def add(self, record: Record) -> str:
        """Adds the record. Returns its group, or an empty name if the learner is not built yet."""
        self.remove(record.key, is_purge=False)
        group = self._learner.add(record) if self._learner else ""
        self.records[record.key] = record
        self.count(record, 1)
        self._until_rebuild -= 1
        return group

    def remove(self, key: str, is_purge: bool) -> None:
        if (record := self.records.pop(key, None)) is not None:
            self.count(record, -1)
            if self._learner:
                self._learner.remove(key, is_purge)
            self._until_rebuild -= _PURGE_WEIGHT * is_purge
            self._was_purged |= is_purge

    def count(self, record: Record, step: int) -> None:
        if record.role == "audit" and record.was_wrong is not None:
            self.verdicts[record.was_wrong] += step

    def rebuild_if_due(self) -> None:
        """Rebuilds the learner once enough records have changed. The old learner serves meanwhile."""
        if self._until_rebuild <= 0 and self._learner and not self._is_rebuilding:
            self._is_rebuilding = True
            if self._later:
                self._later(self._rebuild)
            else:
                self._rebuild()

    def _begin_rebuild(self) -> list[Record]:
        self._until_rebuild = max(_FIRST_REBUILD, int(_REBUILD_GROWTH * len(self.records)))
        return sorted(self.records.values(), key=lambda record: record.time)

    def _rebuild(self) -> None:
        try:
            with self.lock:
                records, current = self._begin_rebuild(), self.learner
                must_forget, self._was_purged = self._was_purged, False
            wording, clusters = self._fit_wording(records)
            if wording is None and not must_forget:
                return
            if wording is CANNED and not must_forget and current.wording in (None, CANNED):
                current.wording = wording  # the groups stay as they are
                return
            learner = self._replay(records, wording, clusters)
            with self.lock:
                for key in learner.records.keys() - self.records.keys():
                    learner.remove(key, is_purge=True)
                for key, record in self.records.items():
                    if learner.records.get(key) is not record:
                        learner.add(record, is_replay=True)
                self._learner = learner
        finally:
            self._is_rebuilding = False

    def _fit_wording(self, records: list[Record]) -> tuple[WordingModel | None, list[Cluster]]:
        return fit_wording([record for record in records[-TRAINING_RECORDS:] if record.gist], self._scaled)

    def _replay(
        self, records: list[Record], wording: WordingModel | None, clusters: list[Cluster]
    ) -> Learner:
        """Adds the records in order, so that each label uses only earlier ones, as in live traffic."""
        groups, ignoring_facts, taken = dict[str, str](), set(), set()
        for members, ignores_facts in sorted(clusters, key=lambda cluster: -len(cluster.members)):
            # A group keeps its old name where possible, since older records refer to that name.
            context, known = members[0].context, Counter(member.group or member.digest for member in members)
            name = next(
                (name for name, _ in known.most_common() if (context, name) not in taken), members[0].key
            )
            taken.add((context, name))
            groups.update((member.key, name) for member in members)
            if ignores_facts:
                ignoring_facts.add(name)
        learner = Learner(self._scaled, wording, ignoring_facts)
        for record in records[:-TRAINING_RECORDS]:
            learner.add_without_label(record)
        for record in records[-TRAINING_RECORDS:]:
            learner.add(record, groups.get(record.key, ""), is_replay=True)
        return learner


class Tenants:
    """Holds every tenant's records in memory, and applies the store's changes to them."""

    def __init__(
        self,
        store: TieredStore,
        options: SemanticOptions,
        embedder: Embedder,
        soon: Later | None,
        later: Later | None,
    ) -> None:
        self._store, self._options, self._embedder, self._later = store, options, embedder, later
        self._tenants: dict[str, Tenant] = {}
        self._owners: dict[str, str] = {}  # the tenant of each record's entry
        self.follower = Follower(store, self, Selector(layer=Layer.SEMANTIC), RECORD_PREFIX, soon)

    def find(self, name: str) -> Tenant | None:
        return self._tenants.get(name)

    def get(self, name: str) -> Tenant:
        return self._tenants.get(name) or self._tenants.setdefault(name, self._new(name))

    def put(self, record: Record, entry: Entry) -> bool:
        self._owners[entry.key] = record.tenant
        return self.follower.put(entry)

    def publish(self, tenant: Tenant, is_forced: bool = False) -> None:
        """Stores the tenant's status for stats to read. The caller must hold the tenant's lock."""
        if not tenant.records:
            return
        budget = self._options.budget_of(tenant.name) if self._options.similarity is None else None
        status = TenantStatus(
            learning=budget is not None and tenant.learner.cut_off(budget) == 0,
            max_error=budget,
            questions=len(tenant.records),
            labels=len(tenant.learner.risk.labels),
            audits=tenant.verdicts.total(),
            audits_wrong=tenant.verdicts[True],
        )
        last = tenant.published
        has_changed = last is None or (last.learning, last.audits) != (status.learning, status.audits)
        is_stale = last and abs(status.questions - last.questions) >= min(_PUBLISH_EVERY, last.questions / 10)
        if is_forced or has_changed or is_stale:
            tenant.published = status
            publish_status(self._store, status, record_key(next(reversed(tenant.records))))

    def publish_all(self) -> None:
        for tenant in list(self._tenants.values()):
            with tenant.lock:
                self.publish(tenant)

    def reset(self, entries: Iterable[Entry]) -> None:
        tenants: dict[str, Tenant] = {}
        owners = {}
        for record in self._readable_records(entries):
            if record.tenant not in tenants:
                tenants[record.tenant] = self._new(record.tenant)
            tenants[record.tenant].add(record)
            owners[record_key(record.key)] = record.tenant
        self._tenants, self._owners = tenants, owners
        if self._later:
            self._later(self.publish_all)

    def take(self, entries: list[Entry]) -> None:
        for record in self._readable_records(entries):
            tenant = self.get(record.tenant)
            with tenant.lock:
                self._owners[record_key(record.key)] = record.tenant
                tenant.add(record)
                tenant.rebuild_if_due()
                if record.role == "complaint":
                    self.publish(tenant, is_forced=True)

    def drop(self, keys: list[str], is_purge: bool) -> None:
        by_tenant = defaultdict(list)
        for key in keys:
            by_tenant[self._owners.pop(key, None)].append(key.removeprefix(RECORD_PREFIX))
        for name, dropped in by_tenant.items():
            if name is not None and (tenant := self.find(name)):
                with tenant.lock:
                    for key in dropped:
                        tenant.remove(key, is_purge)
                    if not tenant.records:
                        self._tenants.pop(name, None)
                    tenant.rebuild_if_due()
                    self.publish(tenant, is_forced=is_purge)

    def _new(self, name: str) -> Tenant:
        return Tenant(name, self._embedder.scaled, self._later)

    def _readable_records(self, entries: Iterable[Entry]) -> Iterable[Record]:
        """Yields this embedder's records. Other embedders' records stay stored, for other workers."""
        for entry in entries:
            record = value_of(entry, Record)
            if record and record.tenant == entry.tenant and self._embedder.made(record.space):
                record.space = self._embedder.space
                yield record
