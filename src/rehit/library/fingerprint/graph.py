"""The tree of all that a function reaches, and the part of building it that concerns data."""

import collections
import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blake3 import blake3

from rehit.library.fingerprint.values import Walker
from rehit.library.fingerprint.watch import Watch

SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
CONTAINERS = frozenset(
    {
        list,
        dict,
        set,
        collections.deque,
        collections.OrderedDict,
        collections.defaultdict,
        collections.Counter,
    }
)

SEQUENCES = (list, tuple, collections.deque)

_MANY_ITEMS = 10_000


class Rules(NamedTuple):
    """What counts in a fingerprint. Plain data always does."""

    code: bool = True
    names: bool = True  # without the code: the names of functions and classes that were picked or passed
    unhashable: bool = True  # by identity, in this process only
    globals: bool = True


class Subject(NamedTuple):
    """A cached function as another function sees it: under its own rules, if it was given a version."""

    function: Any
    version: str | None
    rules: Rules


@dataclass(slots=True, eq=False)
class Node:
    """A value. Its digest is empty if nothing in it counts."""

    own: bytes = b""
    children: "dict[Any, Node]" = field(default_factory=dict)
    rules: Rules = Rules()  # noqa: RUF009
    kind: type = object
    place: Callable[[], Any] | None = None  # a reference to the object that holds the children
    places: dict[Any, Callable[[], Any]] | None = None  # for the children that lie elsewhere
    complaint: str = ""  # why the value has no stable hash
    is_definition: bool = False  # a function, class or module
    is_internal: bool = False  # an installed package's object, which manages its own state
    is_bulk: bool = False
    length: int = 0  # of a text or a sequence
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = self.fold([child.digest for child in self.children.values()])

    def fold(self, digests: list[bytes]) -> bytes:
        """The node's digest if its children had these."""
        if not digests:
            return self.own
        pairs = zip(self.children.items(), digests, strict=True)
        parts = [(slot, child, digest) for (slot, child), digest in pairs if digest]
        if not self.own and not self.rules.code:
            if not parts:
                return b""
            # With a version, wrapping a helper or an object in another does not change the key.
            if len(parts) == 1 and parts[0][1].children and not parts[0][1].own:
                return parts[0][2]
        return hashed(self.own, *(b"%a=%b" % (slot, digest) for slot, _, digest in parts))

    def complaints(self, skipped: "Container[tuple[Node, Any]]" = ()) -> list[str]:
        """Each value in the tree that has no stable hash, with the name that holds it."""
        found: dict[str, None] = {}
        pending, seen = [(self, "")], {self}
        while pending:
            node, label = pending.pop()
            if node.complaint:
                found[f"{label} ({node.complaint})" if label else node.complaint] = None
            for slot, child in reversed(node.children.items()):
                if (child.children or child.complaint) and child not in seen and (node, slot) not in skipped:
                    seen.add(child)
                    name = slot if isinstance(slot, str) and slot.isidentifier() and slot[:2] != "__" else ""
                    is_inner = label and name and name != "self" and not node.is_definition
                    pending.append((child, f"{label}.{name}" if is_inner else name or label))
        return list(found)


NOTHING = Node()


def hashed(*parts: bytes) -> bytes:
    return blake3(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest(20)


class Skeleton(Walker):
    """Hashes and watches the plain data in a container. Other values are set aside in `embedded`."""

    def __init__(self, container: Any, digest_of: Callable[[Any], bytes]) -> None:
        super().__init__()
        self.container, self.watch = container, Watch()
        self.embedded: list[Any] = []
        self.is_reusable = True
        self._digest_of: Callable[[Any], bytes] | None = digest_of
        self._sets_entered = 0
        self.add(container)
        self.digest, self._digest_of = self._hash.digest(20), None
        if self.watch.mark()[2] > _MANY_ITEMS and self.is_reusable and not self.embedded:
            # Comparing with a copy is several times quicker, though it takes 1 for 1.0.
            quick = Watch()
            if quick.probe(operator.eq, container, _copied(container)) and self.watch.holds():
                self.watch = quick

    def add(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in SCALARS or kind is tuple:
            super().add(value, depth)
        elif kind is set or kind is frozenset:
            self._sets_entered += 1
            self._add_set(kind(self.watch.items(value)), depth + 1)
            self._sets_entered -= 1
        elif kind in CONTAINERS:
            self._write(kind.__name__.encode())
            super().add(
                self.watch.pairs(value) if isinstance(value, dict) else self.watch.items(value), depth
            )
            self.add(getattr(value, "default_factory", getattr(value, "maxlen", None)), depth)
        elif self._sets_entered and self._digest_of:  # a set's order differs between processes
            self._write(self._digest_of(value))
            self.is_reusable = False
        else:
            self._write(b"?")
            self.embedded.append(value)


def _copied(value: Any) -> Any:
    """New containers around the same texts and numbers."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in list(value.items())}
    return type(value)(map(_copied, list(value)))
