"""Hashes a function by what it does: its bytecode, and the values, functions and classes that it uses.

File paths and line numbers are left out. A program's own code is followed through its modules;
an installed package counts by name and version.
"""

import argparse
import functools
import importlib.util
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rehit.library.fingerprint import definitions, objects, origins, usage
from rehit.library.fingerprint.foreign import is_instance
from rehit.library.fingerprint.graph import CONTAINERS, NOTHING, SCALARS, Node, Rules, Subject
from rehit.library.fingerprint.usage import WHOLE, Usage, Uses
from rehit.library.fingerprint.values import Describe, UnstableValueError, Walker, field_names
from rehit.library.fingerprint.walk import DataWalk
from rehit.library.fingerprint.watch import ABSENT, reference

SUBJECT = "__rehit_subject__"  # the attribute by which a memoised function names what it wraps

_OUTLINE = Rules(unhashable=False, globals=False)
_LRU_CACHE = type(functools.cache(print))
_DATA = SCALARS | CONTAINERS | {tuple, frozenset, types.SimpleNamespace, argparse.Namespace}
_READERS = frozenset({"open", "read_text", "read_bytes", "load", "getenv", "environ", "listdir", "glob"})
_class_digests: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()


def value_digest(value: Any, describe: Describe | None = None) -> str:
    """Raises UnstableValueError, whose message is a noun phrase such as `an object of type Socket`."""
    hasher = ValueHasher(describe)
    hasher.add(value)
    return hasher.hexdigest()


def function_digest(function: Callable[..., Any], describe: Describe | None = None) -> str:
    """Raises UnstableValueError, whose message lists what the function captures that has no hash."""
    fingerprint = FunctionFingerprint(function, describe)
    if fingerprint.unstable:
        raise UnstableValueError(", ".join(fingerprint.unstable[:3]))
    return fingerprint.finish()


class ValueHasher(Walker):
    """Hashes data. A class is hashed once, by its own members; a function, by all that it uses."""

    def _add_rare(self, value: Any, depth: int) -> None:
        (self._add_code if type(value) is Subject else super()._add_rare)(value, depth)

    def _add_code(self, value: Any, depth: int) -> None:
        if not isinstance(value, type):
            self._write(b"f" + function_digest(value, self._describe).encode())
            return
        if (digest := _class_digests.get(value)) is None:
            digest = _class_digests[value] = _class_digest(value)
        self._write(b"k" + digest.encode())


def _class_digest(kind: type) -> str:
    # A schema is read even where its program is installed as a package; an array's class is not.
    # One that was built at run time may bear the name of the library that built it.
    is_built = definitions.is_built(kind)
    home = "" if is_built or field_names(kind) is None else origins.package_of(kind.__module__)
    if is_built or origins.is_own(origins.globals_of(kind.__module__), home):
        return CodeWalk(_OUTLINE, home).node(kind).digest.hex()
    return origins.installed_class_digest(kind)


class FunctionFingerprint:
    """A function's hash when first asked for. It is incomplete if `unstable` lists anything."""

    def __init__(self, function: Any, describe: Describe | None = None) -> None:
        self._function, self._describe = function, describe

    @functools.cached_property
    def _root(self) -> Node:
        return CodeWalk(Rules(), "", self._describe).node(self._function)

    @property
    def unstable(self) -> list[str]:
        return self._root.complaints()

    def finish(self) -> str:
        return self._root.digest.hex()


class CodeWalk(DataWalk):
    """One pass over all that a function reaches."""

    def __init__(
        self, rules: Rules, home: str, describe: Describe | None = None, earlier: dict[Any, Any] | None = None
    ) -> None:
        super().__init__(rules, home, describe, earlier or {})
        self.usages: list[Usage] = []
        self.may_import = True
        self.keeps_results = False  # whether something reached has a cache of its own
        self.without_defaults: Any = None

    @staticmethod
    def _digest_of_data(state: Any) -> bytes:
        return bytes.fromhex(value_digest(state))

    def _definition(self, value: Any, uses: Uses) -> Node | None:
        kind = type(value)
        if kind is Subject:
            return self._subject(value)
        if kind is types.MethodType:
            return self.bound(value.__func__, value.__self__)
        if kind is types.FunctionType:
            return self._function(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value, uses)
        if issubclass(kind, type):
            return self._class(value, uses)
        if kind is types.BuiltinFunctionType:
            owner = ABSENT if isinstance(value.__self__, types.ModuleType | None) else value.__self__
            bound = self.node(owner, frozenset({(value.__name__,)}))
            return self._installed(value.__module__, value.__qualname__, {"__self__": bound})
        self.keeps_results |= hasattr(kind, "cache_info")
        if kind is _LRU_CACHE and self._is_own(getattr(value.__wrapped__, "__globals__", vars(functools))):
            return self._lru_cache(value)
        if (name := objects.compiled_name(value)) and not self._is_own(origins.globals_of(name[0])):
            return self._installed(*name, {})
        return None

    def _lru_cache(self, wrapper: Any) -> Node:
        """A helper that loaded something before the call does not read it again, so its results count."""
        start, code = len(self.usages), wrapper.__wrapped__.__code__
        children = {"": self.node(wrapper.__wrapped__)}
        reached = [usage.usage_of(code), *self.usages[start:]]
        takes_arguments = code.co_argcount or code.co_kwonlyargcount
        if not takes_arguments or any(used.words & _READERS for used in reached):
            kept = objects.kept_by(wrapper)
            by_id = {id(item): item for item in kept}  # holding them keeps their ids from being reused
            self.watch.probe(lambda: by_id.keys() == set(map(id, objects.kept_by(wrapper))))
            children["kept"] = self._loaded(wrapper, "results", zip(kept[::2], kept[1::2], strict=True))
        return self._parent(b"", children)

    def _loaded(self, holder: Any, slot: str, results: Iterable[tuple[Any, Any]]) -> Node:
        """The data among some kept results. The function's own calls may add to them."""
        with self._under(Rules(unhashable=False)):
            digests = [
                self.node((_scalars_of(key), result)).digest
                for key, result in results
                if type(result) in _DATA or field_names(type(result)) is not None
            ]
        return self._parent(b"", {slot: Node(b"".join(sorted(digests)))}, holder, is_internal=True)

    def bound(self, function: Any, owner: Any) -> Node:
        """A method of an object, of which only the parts that the method uses count."""
        subject = _subject_of(function)
        plain = subject.function if subject else function
        is_own = isinstance(plain, types.FunctionType) and self._is_own(plain.__globals__)
        uses = usage.first_argument_uses(plain) if is_own else WHOLE
        return self._parent(b"", {"__func__": self.node(function), "self": self.node(owner, uses)})

    def _subject(self, subject: Subject) -> Node:
        with self._under(subject.rules):
            function = self.node(subject.function, usage.CALLED)
            return self._parent((subject.version or "").encode(), {"": function})

    def _installed(self, module: str | None, name: str, children: dict[Any, Node]) -> Node:
        return self._parent(
            self._code((module, name, origins.release_of(module))), children, is_definition=True
        )

    def _function(self, function: types.FunctionType) -> Node:
        watch, namespace = self.watch, function.__globals__
        code = watch.attribute(function, "__code__")
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        attributes = watch.pairs(vars(function))
        if subject := _subject_of(function):
            added = [
                (name, item) for name, item in attributes.items() if not callable(item) and name != SUBJECT
            ]
            children = {"": self.node(subject)} | self._children(added)
            return self._parent(b"", children, function, is_definition=True)
        if not self._is_own(namespace):
            held = {name: objects.value_of(cell) for name, cell in cells.items()}
            if "__wrapped__" in attributes:  # a decorator's plain arguments count, and not its state
                held = {name: item for name, item in held.items() if type(item) in (str, int, float, bool)}
            children = self._children(held.items()) | {"": self.node(attributes.get("__wrapped__", ABSENT))}
            if code.co_qualname.startswith("singledispatch."):
                children["registry"] = self.node(attributes.get("registry", ABSENT))
            return self._installed(namespace.get("__name__"), code.co_qualname, children)
        with self._under(Rules()):
            return self._own_function(function, cells, attributes)

    def _own_function(
        self, function: types.FunctionType, cells: dict[str, Any], attributes: dict[str, Any]
    ) -> Node:
        watch, namespace, used = self.watch, function.__globals__, usage.usage_of(function.__code__)
        self.usages.append(used)
        self.words |= used.words
        children, places = self._children(attributes.items()), {}
        named = watch.attribute(function, "__kwdefaults__") if function.__code__.co_kwonlyargcount else None
        defaults = watch.attribute(function, "__defaults__"), named
        if any(defaults) and function is not self.without_defaults:
            children["a default"] = self.node(defaults)
        for name, cell in cells.items():
            children[name] = self._child(name, watch.probe(objects.value_of, cell), used.of_local(name))
            places[name] = reference(cell)
        if self._rules.globals and not used.words.isdisjoint(("parse_args", "parse_known_args")):
            children["the command line"] = self.node(watch.attribute(sys, "argv"))
        wanted = dict(used.globals) if self._rules.globals else {}
        if not wanted.keys().isdisjoint(("globals", "eval", "exec")):
            wanted = {
                name: WHOLE for name in watch.items(namespace.keys()) if not name.startswith("_")
            } | wanted
        for name, uses in wanted.items():
            if uses and name != "__name__":  # a script's name depends on how it is run
                slot = f"global {name}" if name in children else name
                children[slot] = self._child(name, watch.probe(namespace.get, name, ABSENT), uses)
                places[slot] = reference(namespace)
        for name, members, alias in used.imports if self._rules.globals else ():
            uses = frozenset((member,) for member in members) or (used.of_local(alias) if alias else WHOLE)
            children[name, members] = self._imported(name, namespace, members, uses)
        written = definitions.function_digest(function) if self._rules.code else b""
        return self._parent(written, children, function, places=places, is_definition=True)

    def _imported(
        self, name: str, namespace: Mapping[str, Any], members: tuple[str, ...], uses: Uses
    ) -> Node:
        """A module that a function imports in its body. Only the program's own is imported here."""
        if not self.may_import:
            self.watch.never()
            return NOTHING
        try:
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            package = origins.package_of(name)
            if not self._is_own(origins.unloaded_globals(package)):
                if package in sys.stdlib_module_names and name in sys.modules:
                    return self._parent(b"", self._settings(sys.modules[name], uses))
                return Node(self._code(origins.distribution_release(package)))
            self.watch.probe(sys.modules.get, name) if name in sys.modules else self.watch.never()
            return self.node(__import__(name, fromlist=members), uses)
        except Exception:  # the function meets the same error, if it gets that far
            return NOTHING

    def _module(self, module: types.ModuleType, uses: Uses) -> Node:
        namespace, watch = vars(module), self.watch
        if not self._is_own(namespace):
            return self._installed(module.__name__, "", self._settings(module, uses))
        steps = usage.steps_of(uses)
        if () in uses or "__dict__" in steps or "__getattr__" in namespace:
            items = {name: item for name, item in watch.pairs(namespace).items() if not name.startswith("__")}
            children = self._children(sorted(items.items()))
        else:
            found = {step: watch.probe(namespace.get, step, ABSENT) for step in steps}
            children = {step: self._child(step, found[step], usage.below(uses, step)) for step in steps}
        return self._parent(self._code("module"), children, namespace, is_definition=True)

    def _settings(self, module: types.ModuleType, uses: Uses) -> dict[Any, Node]:
        """The plain values that are read from an installed module, such as `sys.argv`, and its patches."""
        namespace, children = vars(module), {}
        for step in usage.steps_of(uses):
            if step not in namespace or step == "path":
                continue
            kind = type(item := self.watch.probe(namespace.get, step))
            if is_instance(item, "unittest.mock", "NonCallableMock"):
                children[step] = self._opaque(item, "a mock")
            elif kind is types.FunctionType and self._is_patch(item):
                children[step] = self._parent(b"patch", {"": self.node(item)})
            elif kind in SCALARS or kind is list:
                children[step] = self.node(item, usage.below(uses, step))
        return children

    def _is_patch(self, function: types.FunctionType) -> bool:
        # Packages also build functions from text, which has no file.
        return self._is_own(function.__globals__) and "__name__" in function.__globals__

    def _class(self, kind: type, uses: Uses) -> Node:
        name = origins.qualified_name(kind)
        if not definitions.is_built(kind) and not self._is_own(origins.globals_of(kind.__module__)):
            return self._installed(kind.__module__, name, {})
        children = None if "__call__" in usage.steps_of(uses) else self._members(kind, kind, uses)
        if children is None:
            self.watch.pairs(vars(kind))
            children = {("base", index): self.node(base) for index, base in enumerate(kind.__bases__)}
            with self._under(Rules()):
                children |= self._children(definitions.declarations(kind) if self._rules.code else ())
                children |= self._children(definitions.members(kind))
        return self._parent(self._code(name), children, kind, is_definition=True)

    def _members(self, value: Any, kind: type, uses: Uses) -> dict[Any, Node] | None:
        steps, watch = usage.steps_of(uses), self.watch
        if () in uses or any(type(step) is not str for step in steps) or objects.intercepts_attributes(kind):
            return None
        attributes = {} if value is kind else watch.attribute(value, "__dict__")
        found = {
            step: self._look_up(value, kind, {} if attributes is ABSENT else attributes, str(step))
            for step in steps
        }
        if None in found.values():
            return None
        children: dict[Any, Node] = {}
        for step, (item, owner) in found.items():  # type: ignore[misc]
            is_method = owner is not ABSENT
            children[step] = (
                self.bound(item, owner) if is_method else self._child(step, item, usage.below(uses, step))
            )
            if is_method and isinstance(getattr(kind, str(step), None), functools.cached_property):
                stored = [] if attributes is ABSENT else [(None, attributes.get(step, ABSENT))]
                children[step, "kept"] = self._loaded(value, str(step), stored)
        return children

    def _look_up(self, value: Any, kind: type, attributes: Any, name: str) -> tuple[Any, Any] | None:
        """An attribute without running any code, and the object that it is bound to. None if that fails."""
        watch, member = self.watch, ABSENT
        stored = watch.probe(attributes.get, name, ABSENT)
        for base in kind.__mro__:
            if (member := watch.probe(vars(base).get, name, ABSENT)) is not ABSENT:
                break
        if isinstance(member, functools.cached_property):
            self.keeps_results = True
            member = property(member.func)
        if isinstance(member, types.MemberDescriptorType) and value is not kind:
            return watch.attribute(value, name), ABSENT
        if stored is not ABSENT and not hasattr(type(member), "__set__"):
            return stored, ABSENT
        if isinstance(member, staticmethod):
            return member.__func__, ABSENT
        if not hasattr(type(member), "__get__"):
            is_hidden = member is ABSENT and (value is kind or hasattr(kind, "__getattr__"))
            return None if is_hidden else (member, ABSENT)
        if isinstance(member, classmethod):
            member, value = member.__func__, kind
        elif value is kind:
            value = ABSENT
        function = member.fget if isinstance(member, property) else member
        is_own = isinstance(function, types.FunctionType) and (
            _subject_of(function) or self._is_own(function.__globals__)
        )
        return (function, value) if is_own else None


def _scalars_of(key: Any) -> tuple[Any, ...]:
    return tuple(item for item in (key if type(key) is tuple else (key,)) if type(item) in SCALARS)


def _subject_of(function: Any) -> Subject | None:
    """What a memoised function wraps. `functools.wraps` copies the attribute to other decorators."""
    subject = vars(function).get(SUBJECT) if isinstance(function, types.FunctionType) else None
    return subject if subject and subject.function is vars(function).get("__wrapped__") else None
