"""Each tenant's records and learner, kept in step with the store."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rehit.core.entry import Entry, Layer, Selector
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.judging.account import JudgeAccount
from rehit.semantic.learning.learner import Learner
from rehit.semantic.learning.risk import MIN_LABELS
from rehit.semantic.options import AUTO_JUDGE, SemanticOptions
from rehit.semantic.records import RECORD_PREFIX, Record, record_key, value_of
from rehit.semantic.stats import TenantStatus, publish_status
from rehit.stores.changes.follower import Follower, Later
from rehit.stores.tiered.store import TieredStore

_MIN_REBUILD_CHANGES = 60
_REBUILD_GROWTH = 0.4
_PURGE_WEIGHT = 5  # a purged record counts as this many new ones toward the next rebuild
_PUBLISH_EVERY = 20
_FIRST_QUESTIONS = 200  # a tenant with more questions and still few verdicts lacks paraphrases, not time


class Tenant:
    """One tenant's records, and the learner that is built from them. Hold `lock` for any access."""

    def __init__(self, name: str, scaled: Callable[[float], float], later: Later | None) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.records: dict[str, Record] = {}
        self.verdicts: Counter[bool] = Counter()  # the random audits' verdicts; True is wrong
        self.published: TenantStatus | None = None
        self.is_judge_failing = False  # of a judge function
        self.judge: JudgeAccount | None = None  # of the judge model that the latest request used
        self._scaled, self._later = scaled, later
        self._learner: Learner | None = None
        self._changes_since_purge = 0  # stays 0 until the learner holds traces of a purged record
        self._is_rebuilding = False

    @property
    def learner(self) -> Learner:
        if self._learner is None:
            self._learner = self._replay(self.records.values())
        return self._learner

    def add(self, record: Record) -> str:
        """Adds the record. Returns its group, or an empty name if the learner is not built yet."""
        self.remove(record.key, is_purge=False)
        group = self._learner.add(record) if self._learner else ""
        self.records[record.key] = record
        self.count(record, 1)
        self._changes_since_purge += bool(self._changes_since_purge)
        return group

    def remove(self, key: str, is_purge: bool) -> None:
        if (record := self.records.pop(key, None)) is not None:
            self.count(record, -1)
            if self._learner:
                self._learner.remove(key, is_purge)
                self._changes_since_purge += _PURGE_WEIGHT * is_purge

    def count(self, record: Record, step: int) -> None:
        if record.role == "audit" and record.was_wrong is not None:
            self.verdicts[record.was_wrong] += step

    def rebuild_if_due(self) -> None:
        """Rebuilds the learner after a purge, to forget its traces. The old one serves meanwhile."""
        is_due = self._changes_since_purge >= max(_MIN_REBUILD_CHANGES, _REBUILD_GROWTH * len(self.records))
        if is_due and self._learner and not self._is_rebuilding:
            self._is_rebuilding = True
            if self._later:
                self._later(self._rebuild)
            else:
                self._rebuild()

    def _replay(self, records: Iterable[Record]) -> Learner:
        return Learner(self._scaled, sorted(records, key=lambda record: record.time))

    def _rebuild(self) -> None:
        try:
            with self.lock:
                records, self._changes_since_purge = list(self.records.values()), 0
            learner = self._replay(records)
            with self.lock:
                for key in learner.records.keys() - self.records.keys():
                    learner.remove(key, is_purge=True)
                for key, record in self.records.items():
                    if learner.records.get(key) is not record:
                        learner.add(record, is_replay=True)
                self._learner = learner
        finally:
            self._is_rebuilding = False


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
        learner = tenant.learner
        is_canned = learner.is_canned(self._options.budget_of(tenant.name))
        uses_model = self._options.has_judge_model and not (is_canned and self._options.judge == AUTO_JUDGE)
        notice = tenant.judge.notice if uses_model and tenant.judge else ""
        if uses_model:
            labels = len(learner.verdicts.labels)
            is_learning = labels < MIN_LABELS and len(tenant.records) < _FIRST_QUESTIONS and not notice
        else:
            labels, is_learning = (
                len(learner.risk.labels),
                budget is not None and learner.risk.cut_off(budget) == 0,
            )
        status = TenantStatus(
            learning=budget is not None and is_learning,
            max_error=budget,
            questions=len(tenant.records),
            labels=labels,
            audits=tenant.verdicts.total(),
            audits_wrong=tenant.verdicts[True],
            judge="model" if uses_model else "function" if self._options.has_judge_function else "local",
            canned=is_canned,
            notice=notice,
        )
        last = tenant.published
        has_changed = last is None or status != replace(last, questions=status.questions, labels=labels)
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
