"""Writes records to their shards, unless a purge matches them, and lists children under their parents."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from rehit.core.entry import FOREVER, Entry
from rehit.core.errors import StoreError
from rehit.stores.records import Record
from rehit.stores.redis import scripts
from rehit.stores.redis.layout import layer_name, pin_label, shard_of
from rehit.stores.redis.limits import Limits
from rehit.stores.redis.session import Session
from rehit.stores.redis.shards import Shards

# What scripts.PUT replies.
WRITTEN: Final = 1
PURGED: Final = 0
OVERTAKEN: Final = -1


class Put(NamedTuple):
    entry: Entry
    record: Record
    since: float  # it is refused if a matching purge came after this time
    stamp: bytes = b""  # if set, it replaces only that version of the entry


class RecordWriter:
    """Writes a batch of records, and keeps the links between parents and children."""

    def __init__(self, shards: Shards, session: Session, limits: Limits, clock: Callable[[], float]) -> None:
        self._shards, self._nodes, self._layout = shards, shards.nodes, shards.layout
        self._session, self._limits, self._clock = session, limits, clock

    def write_families(self, puts: dict[int, Put]) -> set[int]:
        """The indexes of the puts that were written. Parents go first, so that their children find them."""
        parents = {index: put for index, put in puts.items() if not put.entry.parent}
        replies = dict(zip(parents, self.write(list(parents.values())), strict=True))
        children = self._link_children({index: put for index, put in puts.items() if put.entry.parent})
        replies |= zip(children, self.write(list(children.values())), strict=True)
        self._unlink_children([put.entry for index, put in children.items() if replies[index] == PURGED])
        return {index for index, reply in replies.items() if reply == WRITTEN}

    def write(self, puts: Sequence[Put]) -> list[int | None]:
        """None for the puts of a node that is down. Raises if all are."""
        outcomes: list[int | None] = [None] * len(puts)
        groups: dict[int, list[int]] = {}
        arguments: dict[int, list[str | bytes | float]] = {}
        for index, put in enumerate(puts):
            labels = self._layout.labels_of(put.entry) + pin_label(put.entry.pinned)
            if self._session.tombstones.matches(labels, put.since):
                outcomes[index] = PURGED
            else:
                shard = shard_of(put.entry.key)
                groups.setdefault(shard, []).append(index)
                arguments.setdefault(shard, []).extend(self._arguments(put))
        commands = [self._shards.script(scripts.PUT, shard, *arguments[shard]) for shard in groups]
        replies = _unless_all_failed(self._nodes.attempt(commands, long_timeout=True))
        for indexes, reply in zip(groups.values(), replies, strict=True):
            if not isinstance(reply, StoreError):
                for index, outcome in zip(indexes, reply, strict=True):
                    outcomes[index] = outcome
        return outcomes

    def _link_children(self, children: dict[int, Put]) -> dict[int, Put]:
        """List children under their parents. After a purge, a missing parent is taken to have been purged."""
        doubted = {
            index: put.entry.parent
            for index, put in children.items()
            if put.since < self._session.tombstones.latest
        }
        found = self._exist(list(doubted.values()))
        orphans = {index for index, exists in zip(doubted, found, strict=True) if exists != 1}
        children = {index: put for index, put in children.items() if index not in orphans}
        links = [
            self._shards.on_children("SADD", put.entry.parent, put.entry.key) for put in children.values()
        ]
        replies = _unless_all_failed(self._nodes.attempt(links, long_timeout=True))
        return {
            i: put
            for (i, put), reply in zip(children.items(), replies, strict=True)
            if isinstance(reply, int)
        }

    def _unlink_children(self, refused: Sequence[Entry]) -> None:
        """Undo `_link_children`, except for a child whose key an earlier put holds."""
        found = self._exist([child.key for child in refused])
        absent = [child for child, exists in zip(refused, found, strict=True) if exists == 0]
        self._nodes.attempt([self._shards.on_children("SREM", child.parent, child.key) for child in absent])

    def _exist(self, keys: Sequence[str]) -> list[int | StoreError]:
        return self._nodes.attempt([(shard_of(key), ("EXISTS", self._layout.name_of(key))) for key in keys])

    def _arguments(self, put: Put) -> tuple[str | bytes | float, ...]:
        entry, record, since, stamp = put
        now, layer, owner = self._clock(), layer_name(entry.layer), self._layout.owner(entry.tenant)
        is_lasting = entry.pinned or entry.keep_until >= FOREVER
        return (
            entry.key,
            self._layout.pack(entry, record, now + self._session.skew),
            since,
            stamp,
            "" if is_lasting else max(1, math.ceil((entry.keep_until - now) * 1000)),
            "+inf" if is_lasting else entry.keep_until + self._session.skew,
            "+inf" if entry.pinned else self._limits.use_time(),
            f"{record.size} {int(entry.pinned)} {layer} {owner} {entry.parent}",
            layer,
            owner,
        )


def _unless_all_failed(replies: list[Any]) -> list[Any]:
    if replies and all(isinstance(reply, StoreError) for reply in replies):
        raise StoreError(str(replies[0]))
    return replies
