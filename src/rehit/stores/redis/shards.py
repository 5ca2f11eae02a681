"""Operations on keys that may lie in any shard."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from rehit.core.entry import Selector
from rehit.stores.base import Removed
from rehit.stores.redis import scripts
from rehit.stores.redis.layout import SHARDS, Layout, shard_of
from rehit.stores.redis.nodes import Command, Nodes

_KEYS_PER_SCRIPT = 200  # the server does nothing else meanwhile


def by_shard(keys: Iterable[str], at_most: int = _KEYS_PER_SCRIPT) -> list[tuple[int, list[str]]]:
    groups: dict[int, list[str]] = {}
    for key in keys:
        groups.setdefault(shard_of(key), []).append(key)
    return [
        (shard, keys[i : i + at_most]) for shard, keys in groups.items() for i in range(0, len(keys), at_most)
    ]


class Shards:
    """Runs scripts, removals and scans over all shards."""

    def __init__(self, nodes: Nodes, layout: Layout) -> None:
        self.nodes, self.layout = nodes, layout

    def script(
        self, source: str, shard: int, *arguments: str | bytes | float, name: str = ""
    ) -> tuple[int, Command]:
        return shard, ("EVAL", source, 1, self.layout.bases[shard] + name, *arguments)

    def on_children(self, verb: str, parent: str, *arguments: str) -> tuple[int, Command]:
        shard = shard_of(parent)
        return shard, (verb, f"{self.layout.bases[shard]}c:{parent}", *arguments)

    def remove(self, keys: Iterable[str], terms: str = "") -> list[tuple[Removed, bool]]:
        """Remove the keys that have all the terms. Each comes back with whether it was still live."""
        commands = [self.script(scripts.REMOVE, shard, terms, *some) for shard, some in by_shard(keys)]
        return self.unlink([row for rows in self.nodes.run(commands) for row in rows])

    def erase(self, keys: Iterable[str], terms: str = "") -> list[tuple[Removed, bool]]:
        """Remove entries, and the entries that describe them."""
        removed = generation = self.remove(keys, terms)
        while generation:
            generation = self.remove(self.children_of([gone.key for gone, _ in generation]))
            removed = removed + generation
        return removed

    def unlink(self, rows: Sequence[Any]) -> list[tuple[Removed, bool]]:
        """Take entries that a script removed out of their parents' lists."""
        self.nodes.run([self.on_children("SREM", row[2].decode(), row[0]) for row in rows if row[2]])
        return [
            (Removed(key.decode(), unquote(layer.decode())), bool(was_live))
            for key, layer, _, was_live in rows
        ]

    def children_of(self, keys: Sequence[str]) -> list[str]:
        replies = self.nodes.run([self.on_children("SMEMBERS", key) for key in keys])
        return [child.decode() for children in replies for child in children]

    def candidates(self, selector: Selector, is_exhaustive: bool) -> Iterator[list[str]]:
        """Candidate keys, which include all that the selector matches. Some may come twice."""
        if selector.key is not None:
            yield [selector.key, *self.children_of([selector.key])]
        elif selector.layer is not None and not is_exhaustive:
            name = self.layout.lru_name(selector.tenant, selector.layer)
            for page in self._pages({shard: ("ZSCAN", self.layout.bases[shard] + name) for shard in SHARDS}):
                yield [key.decode() for key in page[::2]]
        else:
            starts: dict[int, Command] = dict.fromkeys(self.nodes.one_shard_each(), ("SCAN",))
            for page in self._pages(starts, "MATCH", self.layout.entry_pattern):
                yield [key for key in map(self.layout.key_in, page) if key is not None]

    def _pages(self, commands: dict[int, Command], *options: str) -> Iterator[list[bytes]]:
        cursors = dict.fromkeys(commands, b"0")
        while cursors:
            shards = list(cursors)
            replies = self.nodes.run(
                [(s, (*commands[s], cursors[s], *options, "COUNT", 1000)) for s in shards]
            )
            cursors = {
                shard: reply[0] for shard, reply in zip(shards, replies, strict=True) if reply[0] != b"0"
            }
            yield [item for _, page in replies for item in page]
