"""Builds the tree of a captured value, and watches everything that it reads on the way."""

import contextvars
import functools
import operator
import os
import pathlib
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rehit.library.fingerprint import objects, origins, usage, values
from rehit.library.fingerprint.bulk import Bulk
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.fingerprint.graph import (
    CONTAINERS,
    NOTHING,
    SCALARS,
    SEQUENCES,
    Node,
    Rules,
    Skeleton,
    hashed,
)
from rehit.library.fingerprint.usage import WHOLE, Uses
from rehit.library.fingerprint.values import Describe, UnstableValueError, plain_digest
from rehit.library.fingerprint.watch import ABSENT, Watch, reference

_SMALL_DICT = 64
_LONGEST_WORD = 1024


class _ResourceError(Exception):
    """Part of an installed package's object holds a connection, a lock or the like."""


class DataWalk:
    """One pass over data and objects. `CodeWalk` adds functions, classes and modules."""

    def __init__(self, rules: Rules, home: str, describe: Describe | None, earlier: dict[Any, Any]) -> None:
        self.watch = Watch()
        self.words: set[str] = set()  # the short texts and the names that were met
        self.kept: dict[Any, Any] = {}  # what the next pass can reuse, as its `earlier`
        self._rules, self._home, self._describe, self._earlier = rules, home, describe, earlier
        self._nodes: dict[Any, tuple[Node, Any]] = {}  # holds each value, so that no id is reused
        self._open: dict[Any, int] = {}
        self._resources: set[int] = set()
        self._is_inside_a_package = False

    def node(self, value: Any, uses: Uses = WHOLE) -> Node:
        kind = type(value)
        if value is ABSENT or not uses or (kind in CONTAINERS and usage.is_only_written(uses)):
            return NOTHING
        if kind in SCALARS:
            if kind is str and len(value) < _LONGEST_WORD:
                self.words.add(value)
            return Node(plain_digest(value), kind=kind, length=len(value) if kind is str else 0)
        key = id(value), WHOLE if kind is types.FunctionType else uses, self._rules
        if key in self._nodes:
            return self._nodes[key][0]
        if key in self._open:
            return Node(b"cycle %d" % (len(self._open) - self._open[key])) if self._rules.code else NOTHING
        self._open[key] = len(self._open)
        try:
            node = self._build(value, uses)
        except _ResourceError:
            raise
        except Exception as error:  # a proxy object may raise anything when it is looked at
            node = self._opaque(
                value, str(error) if isinstance(error, UnstableValueError) else f"reading it raised {error!r}"
            )
        finally:
            del self._open[key]
        node.kind, node.length = kind, len(value) if kind in SEQUENCES else 0
        self._nodes[key] = node, value
        return node

    @staticmethod
    def _digest_of_data(state: Any) -> bytes:
        raise NotImplementedError

    def _definition(self, value: Any, uses: Uses) -> Node | None:
        """The node of a function, class, module or method; None for any other value."""
        raise NotImplementedError

    def _members(self, value: Any, kind: type, uses: Uses) -> dict[Any, Node] | None:
        """The attributes in `uses`, or None if more of the value may be read."""
        raise NotImplementedError

    def _is_own(self, namespace: Mapping[str, Any]) -> bool:
        return origins.is_own(namespace, self._home)

    def _child(self, slot: Any, value: Any, uses: Uses = WHOLE) -> Node:
        """Where code does not count, a function or class still does by name if it is held under another."""
        node = self.node(value, uses)
        if not node.is_definition or self._rules.code or not self._rules.names:
            return node
        if getattr(value, "__name__", None) == slot:
            return node
        return self._parent(plain_digest(origins.outline(value)), {"": node}, is_definition=True)

    def _children(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Node]:
        return {slot: self._child(slot, value) for slot, value in pairs}

    def _parent(self, own: bytes, children: dict[Any, Node], holder: Any = None, **fields: Any) -> Node:
        return Node(own, children, self._rules, place=None if holder is None else reference(holder), **fields)

    @contextmanager
    def _under(self, rules: Rules) -> Iterator[None]:
        """Walk the program's own code, counting only what both these rules and the present ones count."""
        outer = self._rules, self._is_inside_a_package
        self._rules, self._is_inside_a_package = Rules(*map(operator.and_, self._rules, rules)), False
        try:
            yield
        finally:
            self._rules, self._is_inside_a_package = outer

    def _code(self, description: Any) -> bytes:
        return plain_digest(description) if self._rules.code else b""

    def _build(self, value: Any, uses: Uses) -> Node:
        kind, watch = type(value), self.watch
        if kind in CONTAINERS or kind is tuple or kind is frozenset:
            return self._container(value, uses)
        if self._describe is not None and (described := self._describe(value)) is not None:
            if type(attributes := getattr(value, "__dict__", None)) is dict:
                for item in watch.pairs(attributes).values():
                    watch.pairs(item if type(item) is dict else {})
            return self._parent(b"described", {"": self.node(described)})
        if (node := self._definition(value, uses)) is not None:
            return node
        if hasattr(kind, "__cache_key__"):
            held = reference(value)
            key = self.node(watch.equal(lambda: held().__cache_key__()))
            with self._under(Rules(unhashable=False)):  # the key stands for whatever has no hash
                code = self._child("__class__", kind)
            return self._parent(b"", {"__class__": code, "": key})
        if (bulk := Bulk.of(value, self._digest_of_data)) is not None:
            return Node(watch.probe(bulk.digest), place=reference(value), is_bulk=True)
        if value is os.environ:  # its variables are noted as they are read
            return Node(b"environment")
        if objects.is_inert(value):
            if self._is_inside_a_package and objects.is_lock(value):
                raise _ResourceError
            return NOTHING
        if kind is contextvars.ContextVar:
            return self._parent(
                b"context", {value.name: self.node(watch.probe(objects.value_of, value))}, value
            )
        if kind is bytearray:
            return Node(plain_digest(watch.equal(functools.partial(bytes, value))), place=reference(value))
        if isinstance(value, pathlib.PurePath):
            self.words.add(str(value))
        if (members := self._members(value, kind, uses)) is not None:
            return self._parent(b"", members, value)
        if kind is not types.SimpleNamespace and (state := values.fixed_state(value)) is not None:
            if kind is types.MappingProxyType:
                watch.pairs(value)
            return self._parent(b"", self._children([("__class__", kind), ("", state)]))
        return self._object(value)

    def _container(self, value: Any, uses: Uses) -> Node:
        kind, watch, steps = type(value), self.watch, usage.steps_of(uses)
        if kind in (dict, list) and () not in uses and all(type(step) is tuple for step in steps):
            items = {step: watch.probe(_item, value, step[0]) for step in steps}
            return self._parent(
                b"items",
                {step: self._child(step, items[step], usage.below(uses, step)) for step in steps},
                value,
            )
        if kind is dict and len(value) <= _SMALL_DICT and all(type(key) in SCALARS for key in list(value)):
            pairs = watch.pairs(value)
            self.words.update(key for key in pairs if type(key) is str)
            children = self._children(((key,), item) for key, item in pairs.items())
            return self._parent(plain_digest(list(pairs)), children, value)
        skeleton = self._earlier.get(id(value))
        if not (skeleton and skeleton.is_reusable and skeleton.watch.holds()):
            skeleton = Skeleton(value, lambda item: self._child("", item).digest)
        self.kept[id(value)] = skeleton
        if any(skeleton.watch.mark()) and not watch.probe(skeleton.watch.holds):
            watch.never()  # another thread has changed it already
        if len(value) <= _SMALL_DICT:
            self.words.update(item for item in list(value) if type(item) is str and len(item) < _LONGEST_WORD)
        return self._parent(
            skeleton.digest,
            self._children(enumerate(skeleton.embedded)),
            value if kind in CONTAINERS else None,
        )

    def _object(self, value: Any) -> Node:
        kind = type(value)
        is_record = values.field_names(kind) is not None
        if not is_record and not objects.shows_its_state(kind):
            return self._opaque(value)
        state = self._watched_state(value)
        is_record |= kind is types.SimpleNamespace
        is_installed = not self._is_own(origins.globals_of(kind.__module__))
        children = self._children([("__class__", kind)])
        is_network = is_instance(value, "torch.nn", "Module")
        if is_record or is_network or not is_installed or self._is_inside_a_package:
            children |= self._children(state.items())
        else:
            return self._package_object(value, children, state)
        return self._parent(b"", children, value, is_internal=is_installed and not is_record)

    def _watched_state(self, value: Any) -> dict[str, Any]:
        kind, watch = type(value), self.watch
        if (attributes := watch.attribute(value, "__dict__")) is not ABSENT:
            watch.pairs(attributes)
        state = values.attributes_of(value)
        extras = ("__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__")
        stored = [*values.slot_names(kind), *(values.field_names(kind) or ())]
        for name in (*stored, *(extras if values.is_pydantic_model(kind) else ())):
            if attributes is ABSENT or name not in attributes:
                state[name] = watch.attribute(value, name)
        if isinstance(value, dict):
            watch.pairs(value)
        elif isinstance(value, list | set | deque):
            watch.items(value)
        content = values.builtin_content(value)
        return state if content is None else state | {"": content}

    def _package_object(self, value: Any, children: dict[Any, Node], state: dict[str, Any]) -> Node:
        """An installed package's object counts by its state, unless it holds a resource.

        Then its private state changes with use, so only its public settings and its identity count.
        """
        kind = type(value)
        found = {name: self._unless_a_resource(name, item) for name, item in state.items()}
        settings = {name: node for name, node in found.items() if node is not None}
        if len(settings) < len(found):
            settings = {
                name: node
                for name, node in settings.items()
                if not name.startswith("_") or isinstance(getattr(kind, name[1:], None), property)
            }
            children[""] = self._opaque(value)
        return self._parent(b"", children | settings, value, is_internal=True)

    def _unless_a_resource(self, name: str, item: Any) -> Node | None:
        if id(item) in self._resources:
            return None
        mark, num_nodes = self.watch.mark(), len(self._nodes)
        self._is_inside_a_package = True
        try:
            return self._child(name, item)
        except _ResourceError:
            self._resources.add(id(item))
            self.watch.undo(mark)
            while len(self._nodes) > num_nodes:
                self._nodes.popitem()
            return None
        finally:
            self._is_inside_a_package = False

    def _opaque(self, value: Any, cause: str = "") -> Node:
        """A value with no stable hash equals only itself, unless a version stands for it."""
        if self._is_inside_a_package:
            raise _ResourceError
        if not self._rules.unhashable and not cause:  # what could not be read may be plain data
            return Node()
        key = "token", id(value)
        held, token = self._earlier.get(key) or self.kept.get(key) or (None, b"")
        if held is None or held() is not value:
            held, token = reference(value), hashed(os.urandom(16))
        self.kept[key] = held, token
        return Node(token, complaint=cause or f"an object of type {type(value).__qualname__}")


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return ABSENT
