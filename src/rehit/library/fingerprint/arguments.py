"""What a key says about a call's arguments."""

import enum
import hashlib
import inspect
import io
import pathlib
import types
from collections.abc import Callable, Collection
from typing import Any

from blake3 import blake3

from rehit.core.errors import ConfigError
from rehit.library import reads
from rehit.library.fingerprint import definitions, objects, origins, values
from rehit.library.fingerprint.functions import CodeWalk, ValueHasher, value_digest
from rehit.library.fingerprint.graph import CONTAINERS, SCALARS, Node
from rehit.library.fingerprint.identity import Tracker
from rehit.library.fingerprint.origins import qualified_name
from rehit.library.fingerprint.sdk_adapter import describe_client
from rehit.library.fingerprint.tables import table_kind
from rehit.library.fingerprint.values import Describe, UnstableValueError
from rehit.library.fingerprint.watch import reference
from rehit.library.notices import warn

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MAX_TRACKERS = 256
_PLAIN = SCALARS | CONTAINERS | {tuple}

Seen = list[tuple[Tracker, str]]  # each tracker, with the digest that went into a key


def describe_argument(value: Any) -> Any:
    """Keys a file by its current content."""
    if isinstance(value, pathlib.Path):
        content = reads.content_digest(str(value))
        return content and ("path", str(value), content)
    if isinstance(value, io.BytesIO | io.BufferedReader) and not value.closed and value.seekable():
        position = value.tell()
        value.seek(0)
        digest = hashlib.file_digest(value, blake3).digest()  # type: ignore[type-var]
        value.seek(position)
        return "file", position, digest
    return describe_client(value)


def argument_digest(value: Any, subject: str, describe: Describe = describe_argument) -> str:
    try:
        return value_digest(value, describe)
    except UnstableValueError as error:
        raise UnstableValueError(
            f"{subject} has no stable key: it holds {error}. "
            "Pass plain data, or give the class a __cache_key__() method."
        ) from None


class ArgumentTrackers:
    """Follows the objects, classes and functions among one function's arguments, as if it captured them."""

    def __init__(self, identity: Tracker) -> None:
        self._identity = identity
        self._known: dict[tuple[int, int], tuple[Callable[[], Any], Tracker]] = {}
        self._has_warned = False
        self.counts_code = identity.rules.code

    def is_own(self, kind: type) -> bool:
        return origins.is_own(origins.globals_of(kind.__module__), self._identity.home)

    def knows(self, value: Any, method: Any) -> bool:
        return (id(value), id(method)) in self._known

    def of(self, value: Any, method: Any = None) -> Tracker:
        """With a `method`, only what that method uses of the value counts."""
        key = id(value), id(method)
        if (known := self._known.get(key)) and known[0]() is value:
            return known[1]
        known_now, identity = self._known, self._identity
        held = reference(value, lambda _: known_now.pop(key, None))

        def root(walk: CodeWalk) -> Node:
            return walk.node(held()) if method is None else walk.bound(method, held())

        rules = identity.rules
        if not isinstance(value, type):  # no version stands for an argument that cannot be hashed
            rules = rules._replace(unhashable=True)
        elif hasattr(value, "__cache_key__"):
            rules = rules._replace(unhashable=False)
        tracker = Tracker(identity.name, root, rules, identity.home, usages=identity.current().usages)
        if len(self._known) >= _MAX_TRACKERS:
            self._known.pop(next(iter(self._known.copy())), None)
        if type(value) not in _PLAIN:
            self._known[key] = held, tracker
        return tracker

    def warn_once(self, unstable: list[str]) -> None:
        if unstable and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._identity.name} is given what has no stable hash: {', '.join(unstable[:3])}. Its "
                "results are reused only with the same object, until this process ends. To keep them, give "
                "its class a __cache_key__() method."
            )


class ArgumentHasher(ValueHasher):
    """Hashes data by value, and code and other objects through their trackers, which it adds to `seen`."""

    def __init__(
        self, trackers: ArgumentTrackers, seen: Seen, describe: Describe = describe_argument
    ) -> None:
        super().__init__(describe)
        self._trackers, self._seen = trackers, seen
        self._classes: set[type] = set()

    def add_argument(self, value: Any, method: Any = None) -> None:
        """`method` is given if the value is its `self`."""
        if type(value) in SCALARS:
            self.add(value)
        elif method is not None and (self._trackers.knows(value, method) or _is_receiver(value)):
            self.add(qualified_name(value))
            self._trackers.warn_once(self._add_tracked(value, method))
        elif _is_object(value, records=False) and self._describe and self._describe(value) is None:
            self._add_stable(value)
        else:
            try:
                self.add(value)
            except UnstableValueError:  # it may hold a cycle or a lock, which a tracker can read
                if objects.is_inert(value) or describe_client(value) is not None:
                    raise
                self._add_stable(value)

    def _add_stable(self, value: Any) -> None:
        if unstable := self._add_tracked(value):
            raise UnstableValueError(unstable[0])

    def _add_tracked(self, value: Any, method: Any = None) -> list[str]:
        tracker = self._trackers.of(value, method)
        snapshot = tracker.current()
        self._seen.append((tracker, snapshot.digest))
        self._write(snapshot.digest.encode())
        return snapshot.unstable

    def _add_code(self, value: Any, depth: int) -> None:
        if not isinstance(value, type):
            self._write(b"f")
            self.add(origins.outline(value))
            if isinstance(value, types.FunctionType) and not self._trackers.counts_code:
                self._write(definitions.function_digest(value))
            self._add_stable(value)
            return
        super()._add_code(value, depth)
        if value not in self._classes:
            self._classes.add(value)
            if self._trackers.is_own(value):
                self._trackers.warn_once(self._add_tracked(value))

    def _add_object(self, value: Any, depth: int) -> None:
        kind = type(value)
        if all(map(self._trackers.is_own, kind.__mro__[:-1])) and objects.shows_its_state(kind):
            self._add_code(kind, depth)
            self.add(values.attributes_of(value), depth)
        elif objects.is_inert(value):
            super()._add_object(value, depth)
        else:
            self._add_stable(value)


def _is_receiver(value: Any) -> bool:
    return isinstance(value, type) or _is_object(value, records=True)


def _is_object(value: Any, records: bool) -> bool:
    """Whether the value is an instance that is known by its attributes."""
    kind = type(value)
    if kind in _PLAIN or hasattr(kind, "__cache_key__") or isinstance(value, enum.Enum):
        return False
    if values.field_names(kind) is not None:
        return records
    is_data = values.builtin_content(value) is not None or table_kind(value) is not None
    return (
        objects.shows_its_state(kind)
        and not is_data
        and not objects.is_inert(value)
        and values.fixed_state(value) is None
    )


def _signature_of(function: Callable[..., Any]) -> tuple[inspect.Signature, bool]:
    """The signature, and whether it is borrowed from beneath a decorator, which may add or fill arguments."""
    try:
        declared = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return inspect.signature(lambda *args, **kwargs: None), False
    try:
        own = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # a compiled wrapper, such as functools.cache
        return declared, True
    if all(item.kind is not item.VAR_POSITIONAL for item in own.parameters.values()):
        return own, False
    return declared, list(own.parameters) != list(declared.parameters)


class Arguments:
    """Names each argument of a call, so that `f(1)`, `f(x=1)` and a default of 1 share a key."""

    def __init__(self, function: Callable[..., Any], identity: Tracker, ignore: Collection[str] = ()) -> None:
        self._function, self._trackers = function, ArgumentTrackers(identity)
        self._function_name = qualified_name(function)
        self._signature, self._is_borrowed = _signature_of(function)
        parameters = self._signature.parameters
        self._keywords = next(
            (item.name for item in parameters.values() if item.kind is item.VAR_KEYWORD), ""
        )
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)
        if not self._keywords and (unknown := self._ignore - parameters.keys()):
            raise ConfigError(
                f"ignore names {min(unknown)!r}, which is no parameter of {self._function_name}"
            )
        is_simple = not self._ignore and all(item.kind in _POSITIONAL for item in parameters.values())
        self._simple_names = tuple(parameters) if is_simple and not self._is_borrowed else None
        self._receiver = next((name for name in list(parameters)[:1] if name in ("self", "cls")), None)
        self._defaults = {name: item.default for name, item in parameters.items()}
        names, defaults = self._simple_names, tuple(self._defaults.values())
        self._labels = names and [values.encode_scalar(name) or b"" for name in names]
        self._rest = {count: defaults[count:] for count in range(len(defaults))}

    def quick_digest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """What `digest` gives, for the common call whose arguments are all texts or numbers. Else None."""
        labels = self._labels
        if not labels:
            return None
        if len(args) != len(labels) or kwargs:
            if not kwargs and len(args) in self._rest:
                args += self._rest[len(args)]
            elif (named := self._bound_quickly(args, kwargs)) is not None:
                args = tuple(named.values())
            else:
                return None
        data = b""
        for label, value in zip(labels, args):  # noqa: B905  # `strict` is slow, and the lengths are equal
            if (encoded := values.encode_scalar(value)) is None:
                return None
            data += label + encoded
        return blake3(data).hexdigest(20)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if (named := self._bound_quickly(args, kwargs)) is not None:
            return named
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            if self._is_borrowed:
                return {"*": args} | self._named_keywords(kwargs)
            raise TypeError(f"{self._function_name}(): {error}") from None
        if not self._is_borrowed:
            bound.apply_defaults()
        named = {name: value for name, value in bound.arguments.items() if name not in self._ignore}
        keywords = named.pop(self._keywords, {})
        return named | self._named_keywords(keywords)

    def _named_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return {f"**{name}": keywords[name] for name in sorted(keywords.keys() - self._ignore)}

    def _bound_quickly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """`Signature.bind` would take a third of a hit's time. Returns None if the call needs it."""
        names = self._simple_names
        if names is None or len(args) > len(names):
            return None
        named, num_used = dict(zip(names, args, strict=False)), 0
        for name in names[len(args) :]:
            num_used += name in kwargs
            if (value := kwargs.get(name, self._defaults[name])) is inspect.Parameter.empty:
                return None
            named[name] = value
        return named if num_used == len(kwargs) else None

    def digest(self, named: dict[str, Any], seen: Seen, describe: Describe = describe_argument) -> str:
        """Adds the trackers of the arguments to `seen`."""
        hasher = ArgumentHasher(self._trackers, seen, describe)
        for name, value in named.items():
            hasher.add(name)
            try:
                hasher.add_argument(value, self._function if name == self._receiver else None)
            except UnstableValueError as error:
                if value is not self._defaults.get(name):  # a default is part of the function's identity
                    name = name.removeprefix("**")
                    raise UnstableValueError(
                        f"argument {name!r} of {self._function_name} has no stable key: it holds {error}. "
                        "Pass plain data or give the class a __cache_key__() method; or, if the result does "
                        f"not depend on it, leave it out with ignore=[{name!r}]."
                    ) from None
                hasher.add(...)
        return hasher.hexdigest()
