"""Hashes a function by what it does: its bytecode, and the values, functions and classes that it names.

File paths and line numbers are left out. A program's own code is followed through its modules;
an installed package counts by name and version.
"""

import dis
import functools
import importlib
import importlib.util
import inspect
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from rehit.library.fingerprint import definitions, origins
from rehit.library.fingerprint.values import Describe, UnstableValueError, Walker, field_names

_UNBOUND = object()
# Objects of these modules carry no data that a result could depend on.
_INERT_MODULES = frozenset({"logging", "_thread", "threading", "asyncio.locks", "concurrent.futures.thread"})
_class_digests: "weakref.WeakKeyDictionary[type, bytes]" = weakref.WeakKeyDictionary()


def value_digest(value: Any, describe: Describe | None = None) -> str:
    """Raises UnstableValueError, whose message is a noun phrase such as `an object of type Socket`."""
    hasher = ValueHasher(describe)
    hasher.add(value)
    return hasher.hexdigest()


def function_digest(function: Callable[..., Any], describe: Describe | None = None) -> str:
    """Raises UnstableValueError, whose message lists what the function captures that has no hash."""
    fingerprint = FunctionFingerprint(function, describe)
    digest = fingerprint.finish()
    if fingerprint.unstable:
        raise UnstableValueError(", ".join(fingerprint.unstable))
    return digest


class ValueHasher(Walker):
    """Hashes data. A class is hashed once, by its own members; a function, by all that it refers to."""

    def _add_code(self, value: Any, depth: int) -> None:
        if not isinstance(value, type):
            self._write(b"f" + function_digest(value, self._describe).encode())
            return
        if (digest := _class_digests.get(value)) is None:
            digest = _class_digests[value] = _ClassOutline(value).finish().encode()
        self._write(b"k" + digest)


class FunctionFingerprint(Walker):
    """Hashes a function and everything that it refers to.

    The constructor reads the names that are bound now. `finish` reads the rest, such as a helper further down
    the file. The digest is incomplete while `unstable` lists anything.
    """

    def __init__(self, function: Any, describe: Describe | None = None) -> None:
        super().__init__(describe)
        self.unstable: list[str] = []
        self._root = function
        self._home = origins.package_of(getattr(function, "__module__", None))
        self._numbers: dict[int, tuple[int, Any]] = {}  # holds each object, so that no id is reused
        self._queue: deque[Any] = deque()
        self._late: deque[tuple[str, Callable[[], Any], set[str]]] = deque()
        self._capture("the function", function)
        self._drain()

    def finish(self) -> str:
        while self._late:
            label, look_up, names = self._late.popleft()
            value = look_up()
            self._capture(label, ... if value is _UNBOUND else value, names)
            self._drain()
        return self.hexdigest()

    def _add_code(self, value: Any, depth: int) -> None:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbers), value
            self._queue.append(value)
        self._write(b"#%d;" % self._numbers[id(value)][0])

    def _add_rare(self, value: Any, depth: int) -> None:
        if type(value).__module__ in _INERT_MODULES and "local" not in type(value).__name__:
            self.add(type(value).__name__)
        elif callable(value) and not inspect.isfunction(value) and (name := self._installed_name(value)):
            self.add(name)
        else:
            super()._add_rare(value, depth)

    def _installed_name(self, value: Any) -> tuple[str | None, str, str] | None:
        """Compiled functions are of many types, but each is found under its own name in its module."""
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not (isinstance(module, str) and isinstance(name, str)):
            return None
        namespace = origins.globals_of(module)
        is_installed = namespace.get(name) is value and not self._is_read(namespace)
        return (origins.name_in_keys(module), name, origins.release_of(module)) if is_installed else None

    def _drain(self) -> None:
        while self._queue:
            value = self._queue.popleft()
            if isinstance(value, types.FunctionType):
                self._read_function(value)
            elif isinstance(value, type):
                self._read_class(value)
            elif isinstance(value, types.ModuleType):
                self._read_module(value, None)
            else:
                self.add(origins.qualified_name(value))
                if not isinstance(value.__self__, types.ModuleType):
                    self._capture(value.__qualname__, value.__self__)

    def _capture(self, label: str, value: Any, names: set[str] | None = None) -> None:
        """Hash a captured value. For a module, only the attributes in `names` count."""
        self.add(label)
        if issubclass(type(value), types.ModuleType):
            self._read_module(value, names)
            return
        try:
            self.add(value)
        except Exception as error:  # a proxy object may raise anything when it is looked at
            cause = error if isinstance(error, UnstableValueError) else f"reading it raised {error!r}"
            if (complaint := f"{label} ({cause})") not in self.unstable:
                self.unstable.append(complaint)

    def _is_read(self, namespace: Mapping[str, Any]) -> bool:
        package = origins.package_of(namespace.get("__name__"))
        is_home = package == self._home and package != "rehit" and package not in sys.stdlib_module_names
        return is_home or not origins.is_installed(namespace)

    def _read_function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if not self._is_read(namespace):
            module = namespace.get("__name__")
            self.add((origins.name_in_keys(module), code.co_qualname, origins.release_of(module)))
            if hasattr(function, "__wrapped__"):
                self._capture(function.__name__, function.__wrapped__)
                # A decorator's plain arguments count. The rest of its closure is internal state.
                captured = map(_contents, function.__closure__ or ())
                self.add([item for item in captured if type(item) in (str, int, float, bool)])
            else:
                self._read_closure(function, set())
            return
        codes = list(definitions.code_objects(code))
        names = {name for each in codes for name in each.co_names}
        self.add([definitions.bytecode(each) for each in codes])
        self.add((definitions.description(function), definitions.printed_annotations(function)))
        self._capture(f"a default of {function.__name__}", (function.__defaults__, function.__kwdefaults__))
        self._capture(f"an attribute of {function.__name__}", vars(function))
        self._read_closure(function, names)
        self._read_globals(function, codes, names)

    def _read_closure(self, function: types.FunctionType, names: set[str]) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._read_name(function, name, functools.partial(_contents, cell), names)

    def _read_globals(
        self, function: types.FunctionType, codes: list[types.CodeType], names: set[str]
    ) -> None:
        namespace = function.__globals__
        loaded: dict[str, None] = {}
        for each in codes:
            steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
            for index, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    loaded[step.argval] = None
                elif step.opname == "IMPORT_NAME":
                    module = "." * steps[index - 2].argval + step.argval
                    load = functools.partial(self._import_own, module, namespace, steps[index - 1].argval)
                    self._late.append((module, load, names))
        for name in loaded:
            if name not in ("__name__", "__file__"):
                self._read_name(function, name, functools.partial(namespace.get, name, _UNBOUND), names)

    def _read_name(self, function: Any, name: str, look_up: Callable[[], Any], names: set[str]) -> None:
        # While it is being decorated, a function's own name still means its previous definition.
        value = _UNBOUND if function is self._root and name == function.__name__ else look_up()
        if value is _UNBOUND:
            self._late.append((name, look_up, names))
        else:
            self._capture(name, value, names)

    def _import_own(self, name: str, namespace: Mapping[str, Any], members: tuple[str, ...] | None) -> Any:
        """A module that a function imports in its body, if it is the program's own."""
        try:
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            package = origins.package_of(name)
            spec = importlib.util.find_spec(package)
            if spec is None:
                return _UNBOUND
            path = spec.origin if spec.has_location else None
            found = {"__name__": package, "__file__": path, "__path__": spec.submodule_search_locations or ()}
            return __import__(name, fromlist=members or ()) if self._is_read(found) else _UNBOUND
        except (ImportError, ValueError):
            return _UNBOUND

    def _read_module(self, module: types.ModuleType, names: set[str] | None) -> None:
        namespace = vars(module)
        if not self._is_read(namespace):
            self.add((module.__name__, origins.release_of(module.__name__)))
            return
        wanted = sorted(namespace.keys() & (names or ()))
        if names is None or not wanted or names & {"getattr", "vars", "__dict__"}:
            if names is not None:
                self._add_code(module, 0)  # queued, so that modules that import each other are read once
                return
            wanted = sorted(name for name in namespace if not name.startswith("__"))
        for name in wanted:
            label, value = f"{module.__name__}.{name}", namespace[name]
            if isinstance(value, types.ModuleType) and value.__name__ != label:
                self._add_code(value, 0)
            else:
                self._capture(label, value, names)

    def _read_class(self, kind: type) -> None:
        self.add(origins.qualified_name(kind))
        namespace = origins.globals_of(kind.__module__)
        # A schema built at run time, as by `make_dataclass`, is not identified by its name alone.
        is_built = field_names(kind) is not None and kind.__qualname__.partition(".")[0] not in namespace
        if not is_built and not self._is_read(namespace):
            self.add(origins.release_of(kind.__module__))
            return
        self.add(kind.__bases__)
        for name, member in definitions.members(kind):
            self._capture(f"{kind.__name__}.{name}", member)


class _ClassOutline(FunctionFingerprint):
    """A class without the globals that its methods name, which may differ from one moment to the next."""

    def _is_read(self, namespace: Mapping[str, Any]) -> bool:
        # A schema is read even where its program is installed as a package; an array's class is not.
        is_record = field_names(self._root) is not None
        return super()._is_read(namespace) if is_record else not origins.is_installed(namespace)

    def _read_globals(self, *_: Any) -> None:
        pass


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
