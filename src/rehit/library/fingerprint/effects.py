"""Keeps a function's own side effects out of its key.

When a value changes while the function runs, and the function is the cause, the new content is recorded as
standing for the old. Once any other code changes that value, its real content counts again. A history,
which the function both adds to and reads, always counts.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rehit.library.fingerprint.graph import SEQUENCES, Node
from rehit.library.fingerprint.usage import Usage

_MAX_RECORDS = 1024
# Several functions often log to one list or counter, so they share the record of such a value.
_TALLIES = (list, int, float, collections.deque)

Place = tuple[Callable[[], Any] | None, Any]  # a reference to an object, and a slot of that object


@dataclass(slots=True)
class _Record:
    holder: Callable[[], Any]
    after: bytes  # the value's digest as its writers left it
    before: dict[Any, bytes]  # what that stands for, by writer


_records: dict[tuple[Any, ...], _Record] = {}


class Effects:
    """The side effects of the function called `name` on one tree. Callers take turns."""

    def __init__(self, name: str, root: Node, usages: Sequence[Usage]) -> None:
        """`usages` are of all the code that may run, and start with the function's own."""
        self._root = root
        # Lambdas, and a notebook's old and new definitions, share a name and not their effects.
        self._writer = name, *(frozenset(usage.words | usage.written) for usage in usages[:1])
        self._written: set[Any] = set().union(*(usage.written for usage in usages))
        self._passed: set[Any] = set()
        if any(usage.changes_an_argument for usage in usages):
            self._passed.update(*(usage.passed for usage in usages))
        self._grown: set[Any] = set().union(*(usage.grown for usage in usages))
        self._consulted: set[Any] = set().union(*(usage.consulted for usage in usages))
        if not any(usage.has_a_history_argument for usage in usages):  # a log may be passed to its writer
            self._consulted -= self._passed - self._written - self._grown
        self._digests: dict[tuple[Node, Any], bytes] = {}  # of a parent's child, without own effects
        self.stand_ins: set[tuple[Node, Any]] = set()
        self.fills_a_cache = False

    def digest(self) -> bytes:
        """The tree's digest without the function's own effects."""
        return self._settle(self._root, {}) if _records else self._root.digest

    def _settle(self, node: Node, done: dict[Node, bytes]) -> bytes:
        if node.children and node not in done:
            digests = []
            for slot, child in node.children.items():
                if (before := self._stand_in(node, slot, child)) is not None:
                    self.stand_ins.add((node, slot))
                digests.append(self._settle(child, done) if before is None else before)
                self._digests[node, slot] = digests[-1]
            is_same = digests == [child.digest for child in node.children.values()]
            done[node] = node.digest if is_same else node.fold(digests)
        return done.get(node, node.digest)

    def _may_write(self, parent: Node, slot: Any, child: Node, is_writable: bool) -> bool:
        if slot in self._written or (child.kind is list and slot in self._passed):
            return True
        # A model's weights do not change in a forward pass, but may in another thread's training.
        return not child.is_bulk and not parent.is_definition and (is_writable or parent.is_internal)

    def _is_history(self, slot: Any, old: Node, new: Node) -> bool:
        if slot not in self._consulted or old.kind is not new.kind:
            return False
        holds_items = new.kind in SEQUENCES or issubclass(new.kind, dict)
        return new.length > old.length or (holds_items and slot in self._grown)

    def _stand_in(self, parent: Node, slot: Any, child: Node) -> bytes | None:
        for holder, name in ((child.place, None), _place_of(parent, slot)):
            record = holder and _records.get(self._key(holder, name, child))
            if record and record.after == child.digest and record.holder() is not None:
                return record.before.get(self._writer)
        return None

    def _key(self, holder: Callable[[], Any], slot: Any, node: Node) -> tuple[Any, ...]:
        return id(holder()), slot, self._root.rules, None if node.kind in _TALLIES else self._writer

    def record_since(self, earlier: "Effects", is_alone: bool) -> None:
        """Record what has changed since the earlier tree, if the function can have changed it.

        With `is_alone`, no other thread or task has run meanwhile, so every change is the function's.
        """
        pending, seen = [(earlier._root, self._root, False)], set()
        while pending:
            old, new, is_writable = pending.pop()
            for slot, child in new.children.items():
                former = old.children.get(slot)
                if former is None or former.digest == child.digest or (new, slot) in seen:
                    continue
                seen.add((new, slot))
                if self._is_history(slot, former, child):
                    continue
                may_write = self._may_write(new, slot, child, is_writable)
                is_same_object = _held(former.place) is _held(child.place) and former.kind is child.kind
                is_same_shape = former.own == child.own and former.children.keys() == child.children.keys()
                holder, name = (child.place, None) if child.place and is_same_object else _place_of(new, slot)
                if is_same_object and is_same_shape and (old, slot) not in earlier.stand_ins:
                    pending.append((former, child, may_write))
                elif holder and (is_alone or may_write or self._adds_written(former, child)):
                    self._record(
                        holder, name, former, child, earlier._digests.get((old, slot), former.digest)
                    )

    def _adds_written(self, old: Node, new: Node) -> bool:
        """Whether all that differs between two states of an object is something that the function sets."""
        slots = old.children.keys() | new.children.keys()
        before, after = ({slot: child.digest for slot, child in node.children.items()} for node in (old, new))
        changed = {slot for slot in slots if before.get(slot) != after.get(slot)}
        return bool(changed) and old.kind is new.kind and (changed <= self._written or new.is_internal)

    def _record(self, holder: Callable[[], Any], slot: Any, old: Node, node: Node, before: bytes) -> None:
        key = self._key(holder, slot, node)
        known = _records.pop(key, None)
        is_unbroken = known and known.holder() is not None and known.after in (old.digest, node.digest)
        others = known.before if known and is_unbroken else {}
        _records[key] = _Record(holder, node.digest, others | {self._writer: before})
        self.fills_a_cache |= node.kind not in _TALLIES
        if len(_records) > _MAX_RECORDS:
            del _records[next(iter(_records))]


def _place_of(parent: Node, slot: Any) -> Place:
    return (parent.places or {}).get(slot, parent.place), slot


def _held(place: Callable[[], Any] | None) -> Any:
    return place and place()
