"""Turns a process's events into tables, and adds them to the store's."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice, repeat

from msgspec.structs import astuple

from rehit.core.counters import Counters, Event, EventRow
from rehit.core.entry import USER_TAG, Scope, Selector
from rehit.core.errors import StoreError
from rehit.core.prices import Price, Usage, find_price, size_class_of
from rehit.stores import lifecycle
from rehit.stores.base import Change, Purged
from rehit.stores.documents import Documents
from rehit.stores.history.table import Labels, Row, Table, names_a_party
from rehit.stores.records import RecordCodec

DAY_SECONDS = 86_400
KEPT_DAYS = 92

_PREFIX = "history.1."  # followed by a day's number since 1970, or by `total`
_TOTAL = _PREFIX + "total"
_CPU_SHARE = 0.005  # saving is put off for long enough to take no more than this
_MAX_PAUSE_SECONDS = 10.0
_MAX_WAITING_EVENTS = 20_000
_STEP_EVENTS = 1000  # a row for each of all waiting events would take much memory
_MAX_AMOUNT = 10**12  # an upstream can report any usage, and a stored number has 64 bits
_NO_USAGE = Usage()

_RowName = tuple[str, str, Scope, tuple[Purged, ...]]


class History:
    """Keeps a table for each of the last days, and one of all time by model, among the store's documents."""

    def __init__(
        self, counters: Counters, documents: Documents, codec: RecordCodec, clock: Callable[[], float]
    ) -> None:
        self.prices: Mapping[str, Price] = {}  # this process's `[prices]`
        self.credential_names: Mapping[str, str] = {}  # by a credential's tag, what the settings call it
        self._events, self._documents, self._codec, self._clock = counters.events, documents, codec, clock
        self._purges: deque[Purged] = deque(maxlen=256)
        self._save_at = 0.0
        self._pruned_on = 0
        self._reset()
        lifecycle.on_fork(child=self._reset)

    def save(self, when_due: bool = False) -> None:
        """Add what this process has counted to the store. Raises StoreError, and keeps what is unsaved."""
        if when_due and time.monotonic() < self._save_at and len(self._events) < _MAX_WAITING_EVENTS:
            return
        began = time.thread_time()
        self._collect()
        if not (self._unsaved or self._late):
            return
        with self._saving:
            while self._late:  # the last save may have crossed a purge
                self._erase_stored(self._late[0], [_name_of(self._today())])
                self._late.popleft()
            for name in list(self._unsaved):
                self._save(name)
            if self._pruned_on != self._today():
                for name in set(self._day_names()) - set(map(_name_of, self._days(KEPT_DAYS))):
                    if int(name.removeprefix(_PREFIX)) < self._today():
                        self._documents.update(name, lambda _: None)
                self._pruned_on = self._today()
        self._save_at = time.monotonic() + min((time.thread_time() - began) / _CPU_SHARE, _MAX_PAUSE_SECONDS)

    def days(self, count: int) -> dict[int, Table]:
        """The tables of the last days that have one, today included, by their number since 1970."""
        days = self._days(count)
        tables = zip(days, self._read(list(map(_name_of, days))), strict=True)
        return {day: table for day, table in tables if table}

    def totals(self) -> Table:
        """All time, by layer and model. While the store fails, only what this process has not saved."""
        with suppress(StoreError):
            return self._read([_TOTAL])[0]
        with self._lock:
            return Table().add_all(self._unsaved.get(_TOTAL, Table()))

    def erase(self, selector: Selector) -> None:
        """Take a party's labels out of the store. Call it before the purge, which clears the traces."""
        if names_a_party(selector):
            with self._saving:
                self._erase_unsaved(selector)
                self._erase_stored(selector, self._day_names())

    def note_change(self, change: Change) -> None:
        if isinstance(change, Purged) and names_a_party(change.selector):
            self._erase_unsaved(change.selector)
            self._purges.append(change)
            if self._saving.locked() or time.monotonic() - self._saved_at < 1:
                self._late.append(change.selector)

    def reseal(self) -> None:
        """Write every table again, under the current encryption key."""
        for name in [_TOTAL, *self._day_names()]:
            self._documents.update(name, lambda data: data and self._merged(Table(), data))

    def _reset(self) -> None:
        self._lock = threading.Lock()  # guards `_unsaved`, and is never held during I/O
        self._saving = threading.Lock()
        self._unsaved: defaultdict[str, Table] = defaultdict(Table)
        self._late: deque[Selector] = deque(maxlen=256)
        self._saved_at = float("-inf")
        self._events.clear()

    def _today(self) -> int:
        return int(self._clock() // DAY_SECONDS)

    def _days(self, count: int) -> range:
        return range(self._today() - min(count, KEPT_DAYS) + 1, self._today() + 1)

    def _day_names(self) -> list[str]:
        return [name for name in self._documents.names() if name.startswith(_PREFIX) and name != _TOTAL]

    def _read(self, names: list[str]) -> list[Table]:
        self._collect()
        with self._saving:
            tables = [Table.decode(self._codec, data) for data in self._documents.read(names)]
            with self._lock:
                return [t.add_all(self._unsaved.get(n, Table())) for n, t in zip(names, tables, strict=True)]

    def _save(self, name: str) -> None:
        with self._lock:
            table = self._unsaved.pop(name)
        try:
            self._documents.update(name, partial(self._merged, table))
            self._saved_at = time.monotonic()
        except BaseException:
            for selector in list(self._late):
                table.erase(selector)
            with self._lock:
                self._unsaved[name] = table.add_all(self._unsaved[name])
            raise

    def _merged(self, table: Table, data: bytes | None) -> bytes:
        return Table.decode(self._codec, data).add_all(table).encode(self._codec)

    def _erase_unsaved(self, selector: Selector) -> None:
        self._collect()
        with self._lock:
            for table in self._unsaved.values():
                table.erase(selector)

    def _erase_stored(self, selector: Selector, names: list[str]) -> None:
        def erased(data: bytes | None) -> bytes | None:
            table = Table.decode(self._codec, data)
            # A table that cannot be read may hold the labels too.
            return table.encode(self._codec) if table.erase(selector) else data if table else None

        for name in names:
            self._documents.update(name, erased)

    def _collect(self) -> None:
        if not self._events:
            return
        with self._lock:
            taken = map(deque.popleft, repeat(self._events, len(self._events)))
            counted = iter(Counter[EventRow](taken).items())
            steps = iter(lambda: list(islice(counted, _STEP_EVENTS)), [])
            fresh = Table()
            for (layer, model, scope, purges), row in chain.from_iterable(map(self._rows_of, steps)):
                if not purges:
                    fresh.add(_labels_of(layer, model, scope), row)
                    continue
                one = Table({_labels_of(layer, model, scope): row})
                for purge in purges:
                    one.erase(purge.selector)
                fresh.add_all(one)
            self._unsaved[_name_of(self._today())].add_all(fresh)
            self._unsaved[_TOTAL].add_all(fresh.by_model())

    def _rows_of(self, events: Iterable[tuple[EventRow, int]]) -> Iterable[tuple[_RowName, Row]]:
        """Rows by layer, model, scope, and the purges that came while their requests were under way."""
        groups: defaultdict[tuple[str, str, str, str, Scope, tuple[Purged, ...], int], list[tuple[int, ...]]]
        groups, purges = defaultdict(list), tuple(self._purges)
        for (kind, layer, model, version, scope, usage, began_at, count), times in events:
            crossed = (
                tuple(p for p in purges if p.at > began_at) if purges and purges[-1].at > began_at else ()
            )
            amounts = (count, *astuple(usage or _NO_USAGE))
            group = groups[kind, layer, model, version, scope, crossed, size_class_of(usage) if usage else -1]
            group.append(amounts if times == 1 else tuple(amount * times for amount in amounts))
        rows: defaultdict[_RowName, Row] = defaultdict(Row)
        for (kind, layer, model, version, scope, crossed, size_class), group in groups.items():
            count, *tokens = (max(0, min(sum(column), _MAX_AMOUNT)) for column in zip(*group, strict=True))
            row = rows[layer, _storable(model), scope, crossed]
            row.users = frozenset([tag for tag in scope.tags if tag.startswith(USER_TAG)] or [""])
            self._count(row, kind, model, _storable(version), size_class, count, Usage(*tokens))
        return rows.items()

    def _count(
        self, row: Row, kind: str, model: str, version: str, size_class: int, count: int, usage: Usage
    ) -> None:
        if kind == Event.MISS:
            row.misses += count
        elif kind == Event.BYPASS:
            row.bypassed += count
            row.add_route(version, count)
        elif size_class >= 0 or kind in (Event.SPENT, Event.OVERHEAD):
            row.add_usage((Event.SAVED if kind == Event.HIT else kind, version, size_class), count, usage)
            if price := find_price(self.prices, model) or find_price(self.prices, version):
                row.prices[version] = price
        if kind == Event.HIT:
            row.hits += count


def _name_of(day: int) -> str:
    return f"{_PREFIX}{day}"


def _labels_of(layer: str, model: str, scope: Scope) -> Labels:
    if not scope.may_store:
        return Labels(layer, model)
    tags = sorted(_storable(tag) for tag in scope.tags if not tag.startswith(USER_TAG))
    return Labels(layer, model, scope.tenant, _storable(scope.namespace), tuple(tags))


def _storable(label: str) -> str:
    return label[:256].encode(errors="replace").decode()
