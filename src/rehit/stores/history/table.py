"""One day's figures, or all time's, by labels. A table is bounded, and can forget a party's labels."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from rehit.core.entry import FOREVER, INTERNAL_TAG, USER_TAG, Entry, Selector
from rehit.core.prices import Price, Usage
from rehit.stores.records import RecordCodec

OTHER = "(other)"  # stands for labels that were erased, or that found no room

_MAX_ROWS = (400, 500, 600, 900)  # with all labels, then without tags, namespaces and tenants
_MAX_LABEL_CHARS = 1000  # of one row
_MAX_USAGES = 24
_MAX_ROUTES = 40
_MAX_USERS = 3
_MANY_USERS = "*"


class Labels(NamedTuple):
    layer: str
    model: str
    tenant: str = OTHER
    namespace: str = OTHER
    tags: tuple[str, ...] = ()  # users' tags, and those of the tenant's credentials


class Row(msgspec.Struct, array_like=True):
    """Tokens are kept and not money, so that a price that is given later applies to them too."""

    hits: int = 0
    misses: int = 0
    bypassed: int = 0
    # By kind of event, model version and size class (-1 if the usage is unknown): calls and their usage.
    usages: dict[tuple[str, str, int], tuple[int, Usage]] = {}
    routes: dict[str, int] = {}  # of the bypassed requests
    users: frozenset[str] = frozenset()  # the tags of the end users behind it; "" stands for none
    prices: dict[str, Price] = {}  # by version: what the last writer's `[prices]` said

    def add_usage(self, key: tuple[str, str, int], calls: int, usage: Usage) -> None:
        if key not in self.usages and len(self.usages) >= _MAX_USAGES:
            key = (key[0], "", key[2])
        if old := self.usages.get(key):
            calls, usage = calls + old[0], Usage(*map(sum, zip(astuple(usage), astuple(old[1]), strict=True)))
        self.usages[key] = (calls, usage)

    def add_route(self, route: str, count: int) -> None:
        route = route if route in self.routes or len(self.routes) < _MAX_ROUTES else OTHER
        self.routes[route] = self.routes.get(route, 0) + count

    def add(self, other: "Row") -> None:
        self.hits += other.hits
        self.misses += other.misses
        self.bypassed += other.bypassed
        for key, (calls, usage) in other.usages.items():
            self.add_usage(key, calls, usage)
            self.prices.pop(key[1], None)
        versions = {version for _, version, _ in self.usages}
        self.prices |= {version: price for version, price in other.prices.items() if version in versions}
        for route, count in other.routes.items():
            self.add_route(route, count)
        self.users |= other.users
        if len(self.users) > _MAX_USERS or _MANY_USERS in self.users:
            self.users = frozenset((_MANY_USERS,))


class Table(dict[Labels, Row]):
    """Adds up rows by their labels. When it is full, a new row loses labels until it finds a place."""

    def add(self, labels: Labels, row: Row) -> None:
        for coarser, max_rows in zip(_coarser(labels), _MAX_ROWS, strict=True):
            # Failed requests can name any model, and must leave room for the models that cost money.
            has_room = len(self) < (max_rows if row.usages else max_rows * 3 // 4)
            if coarser in self or (
                has_room and sum(map(len, (*coarser[:4], *coarser.tags))) <= _MAX_LABEL_CHARS
            ):
                break
        else:
            coarser = Labels(labels.layer, OTHER)
        own = self.setdefault(coarser, Row())
        own.add(row)
        if coarser.tenant == OTHER:
            own.users = frozenset()

    def add_all(self, other: "Table") -> "Table":
        for labels, row in other.items():
            self.add(labels, row)
        return self

    def by_model(self) -> "Table":
        totals = Table()
        for labels, row in self.items():
            totals.add(Labels(labels.layer, labels.model), row)
        return totals

    def erase(self, selector: Selector) -> bool:
        """Take a purged party's labels off its figures, which stay in the totals. Returns whether any did."""
        users = {tag for tag in selector.tags if tag.startswith(USER_TAG)}
        tags = set(selector.tags) - users
        matching = [
            labels
            for labels, row in self.items()
            if labels.tenant != OTHER
            and selector.tenant in (None, labels.tenant)
            and selector.namespace in (None, labels.namespace)
            and tags.issubset(labels.tags)
            and users <= row.users
        ]
        for labels, row in [(labels, self.pop(labels)) for labels in matching]:
            row.users -= users
            if not selector.is_erasure:  # a purge by a user's tag, which is all that it names
                kept = (tag for tag in labels.tags if tag not in tags or tag.startswith(INTERNAL_TAG))
                labels = labels._replace(tags=tuple(kept))
            elif not (users and row.users):  # labels that other end users share do not identify this one
                labels = Labels(labels.layer, labels.model)
            self.add(labels, row)
        return bool(matching)

    def encode(self, codec: RecordCodec) -> bytes:
        """As a record, so that the store's encryption covers it."""
        value = msgspec.msgpack.encode(list(self.items()))
        entry = Entry(key="history", layer="", value=value, created_at=0, fresh_until=0, keep_until=FOREVER)
        record = codec.encode(entry)
        assert record is not None, "any bytes can be encoded"
        return msgspec.msgpack.encode(record[:2])

    @classmethod
    def decode(cls, codec: RecordCodec, data: bytes | None) -> "Table":
        """Empty if it cannot be read. A table from before the store was encrypted is still read."""
        try:
            record = msgspec.msgpack.decode(data or b"", type=tuple[bytes, bytes])
            entry = codec.decode("history", *record) or RecordCodec().decode("history", *record)
            return cls(_decode_rows(entry.value) if entry else ())
        except msgspec.DecodeError:
            return cls()


_decode_rows = msgspec.msgpack.Decoder(list[tuple[Labels, Row]]).decode


def names_a_party(selector: Selector) -> bool:
    """Whether a purge takes labels out of the history. One by key, layer or model does not."""
    return (selector.key, selector.layer, selector.model, selector.pinned) == (None,) * 4


def _coarser(labels: Labels) -> Iterator[Labels]:
    yield labels
    yield (
        untagged := labels._replace(tags=tuple(tag for tag in labels.tags if tag.startswith(INTERNAL_TAG)))
    )
    yield untagged._replace(namespace=OTHER)
    yield Labels(labels.layer, labels.model)
