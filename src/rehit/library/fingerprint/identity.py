"""What a key says about a function and about a call's arguments."""

import functools
import hashlib
import inspect
import io
import os
import pathlib
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any

from blake3 import blake3

from rehit.core.errors import ConfigError
from rehit.library.fingerprint import FunctionFingerprint, UnstableValueError, ValueHasher, value_digest
from rehit.library.fingerprint.origins import qualified_name
from rehit.library.fingerprint.sdk_adapter import describe_client
from rehit.library.fingerprint.values import Describe
from rehit.library.notices import warn

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

# The identities of the memoised functions that were given a version.
versioned: "weakref.WeakKeyDictionary[Callable[..., Any], str]" = weakref.WeakKeyDictionary()


def describe_captured(value: Any) -> Any:
    """Keys an SDK client by its service and account, and a versioned function by its version."""
    return versioned.get(value) if inspect.isfunction(value) else describe_client(value)


def describe_argument(value: Any) -> Any:
    """Keys a file by its current content."""
    if isinstance(value, pathlib.Path):
        try:
            if not value.is_file():
                return None
            with value.open("rb") as file:
                return "path", str(value), _content_digest(file)
        except OSError:
            return None
    if isinstance(value, io.BytesIO | io.BufferedReader) and not value.closed and value.seekable():
        position = value.tell()
        value.seek(0)
        digest = _content_digest(value)
        value.seek(position)
        return "file", position, digest
    return describe_captured(value)


def argument_digest(value: Any, subject: str, describe: Describe = describe_argument) -> str:
    try:
        return value_digest(value, describe)
    except UnstableValueError as error:
        raise UnstableValueError(
            f"{subject} has no stable key: it holds {error}. "
            "Pass plain data, or give the class a __cache_key__() method."
        ) from None


def _content_digest(file: Any) -> bytes:
    return hashlib.file_digest(file, blake3).digest()  # type: ignore[type-var]


def _outline(function: Any) -> Any:
    """What tells a function from another of the same version: its name, and whatever is bound to it."""
    if isinstance(function, functools.partial):
        keywords = {name: _digest_if_stable(value) for name, value in sorted(function.keywords.items())}
        return _outline(function.func), [_digest_if_stable(value) for value in function.args], keywords
    name = qualified_name(function)
    if name.endswith("<lambda>") and (code := getattr(inspect.unwrap(function), "__code__", None)):
        constants = list(map(_digest_if_stable, code.co_consts))
        return name, code.co_code, code.co_names, code.co_freevars, constants
    owner = getattr(function, "__self__", None if hasattr(function, "__qualname__") else function)
    return name, _digest_if_stable(owner)


def _digest_if_stable(value: Any) -> str | None:
    try:
        return None if inspect.ismodule(value) else value_digest(value, describe_captured)
    except UnstableValueError:
        return None


class FunctionIdentity:
    """Identifies a function in keys: by name and version, or else by name, code and captured values."""

    def __init__(self, function: Any, version: object, *, also: Any = None, option: str = "version") -> None:
        self.name = qualified_name(function)
        self._option = option
        self._lock = threading.RLock()
        self._digest = ""
        self._num_reported = 0
        if version is not None:
            try:
                self._digest = value_digest((_outline(function), version))
            except UnstableValueError as error:
                raise ConfigError(f"version must be plain data, such as text, but it holds {error}") from None
            return
        parts = [function] if also is None else [function, also]
        self._fingerprints = [FunctionFingerprint(part, describe_captured) for part in parts]
        self._report()

    def digest(self) -> str:
        if not self._digest:
            with self._lock:
                if not self._digest:
                    digests = [fingerprint.finish() for fingerprint in self._fingerprints]
                    # What could not be hashed may differ in the next process, or the next closure.
                    salt = os.urandom(16) if self._unstable() else b""
                    self._digest = value_digest((self.name, digests, salt))
                    self._report()
        return self._digest

    def _unstable(self) -> list[str]:
        return [complaint for fingerprint in self._fingerprints for complaint in fingerprint.unstable]

    def _report(self) -> None:
        unstable = self._unstable()
        if len(unstable) > self._num_reported:
            self._num_reported = len(unstable)
            warn(
                f"{self.name} captures what has no stable hash: {', '.join(unstable[:3])}. Its results are "
                f'reused only until this process ends. To keep them, pass {self._option}="…" and change '
                "that whenever the results would."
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

    def __init__(self, function: Callable[..., Any], ignore: Collection[str] = ()) -> None:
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
        self._defaults = {name: item.default for name, item in parameters.items()}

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

    def has_a_file_changed(self, named: dict[str, Any], digest: str) -> bool:
        """Whether a file among the arguments has changed since they were hashed to `digest`."""
        names_a_file = False

        def describe(value: Any) -> Any:
            nonlocal names_a_file
            names_a_file |= isinstance(value, pathlib.Path) and os.path.isfile(value)
            return describe_argument(value)

        try:
            return self.digest(named, describe) != digest and names_a_file
        except Exception:  # the function has closed or spoilt another argument
            return names_a_file

    def digest(self, named: dict[str, Any], describe: Describe = describe_argument) -> str:
        hasher = ValueHasher(describe)
        for name, value in named.items():
            hasher.add(name)
            try:
                hasher.add(value)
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
