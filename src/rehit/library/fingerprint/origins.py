"""Tells a program's own code, which is hashed in full, from installed code, which is hashed by name."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from blake3 import blake3

from rehit.library.fingerprint.values import Walker, plain_digest

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_installed_path(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_FOLDER)


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals belongs to Python, to an installed package or to rehit."""
    package, path = package_of(namespace.get("__name__")), namespace.get("__file__")
    if package == "rehit":
        return True
    if isinstance(path, str):
        return is_installed_path(path)
    return package in sys.stdlib_module_names or any(map(is_installed_path, namespace.get("__path__", ())))


def globals_of(module_name: str | None) -> Mapping[str, Any]:
    return getattr(sys.modules.get(module_name or ""), "__dict__", None) or {"__name__": module_name}


def is_own(namespace: Mapping[str, Any], home: str) -> bool:
    """Whether a module is the program's. The package `home` is, even if the program is installed."""
    package = package_of(namespace.get("__name__"))
    is_home = package == home and package not in ("", "rehit") and package not in sys.stdlib_module_names
    return is_home or not is_installed(namespace)


def calling_package() -> str:
    """The package of the code that is calling rehit."""
    frame = inspect.currentframe()
    while frame is not None and package_of(frame.f_globals.get("__name__")) == "rehit":
        frame = frame.f_back
    return package_of(frame.f_globals.get("__name__")) if frame else ""


def unloaded_globals(package: str) -> Mapping[str, Any]:
    """Enough of a package's globals to tell where it lies, without importing it."""
    if package in sys.modules:
        return globals_of(package)
    if (spec := importlib.util.find_spec(package)) is None:
        raise ImportError(package)
    path = spec.origin if spec.has_location else None
    return {"__name__": package, "__file__": path, "__path__": spec.submodule_search_locations or ()}


def release_of(module_name: str | None) -> str:
    """The version of an installed package. rehit's own is left out, so that entries outlive upgrades."""
    package = package_of(module_name)
    version = globals_of(package).get("__version__") if package != "rehit" else ""
    return distribution_release(package) if version is None else str(version)


@functools.cache
def distribution_release(package: str) -> str:
    """The version that the installer recorded or, if there is none, a hash of the package's source."""
    if package in ("", "rehit") or package in sys.stdlib_module_names:
        return ""
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    if names := _distributions().get(package):
        return " ".join(sorted(set(map(metadata.version, names))))
    try:
        found = unloaded_globals(package)
        files = [file for folder in found.get("__path__", ()) for file in Path(folder).rglob("*.py")]
        sources = sorted(files or [Path(found["__file__"])])
        return plain_digest([blake3(file.read_bytes()).digest() for file in sources]).hex()
    except (ImportError, OSError, KeyError, TypeError, ValueError):  # it has no files
        return ""


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    from importlib import metadata

    return metadata.packages_distributions()


def installed_class_digest(kind: type) -> str:
    """Stored keys of arrays, tensors and paths depend on this exact form."""
    walker = Walker()
    walker.add("the function")
    if globals_of(kind.__module__).get(kind.__name__) is kind:
        walker.add((kind.__module__, kind.__name__, release_of(kind.__module__)))
    else:
        walker._write(b"#0;")
        walker.add(qualified_name(kind))
        walker.add(release_of(kind.__module__))
    return walker.hexdigest()


def outline(function: Any) -> Any:
    """What tells a function from another where code does not count: its name, or a lambda's code.

    Stored keys of functions with a version depend on this exact form.
    """
    if isinstance(function, functools.partial):
        return outline(function.func)
    name = function.__name__ if inspect.ismodule(function) else qualified_name(function)
    if name.endswith("<lambda>") and (code := getattr(inspect.unwrap(function), "__code__", None)):
        constants = [_constant_digest(constant) for constant in code.co_consts]
        return name, code.co_code, code.co_names, code.co_freevars, constants
    return name, _constant_digest(None)


def _constant_digest(constant: Any) -> str | None:
    is_plain = isinstance(constant, str | bytes | int | float | None)
    if isinstance(constant, tuple | frozenset):
        is_plain = all(isinstance(item, str | bytes | int | float | None) for item in constant)
    return plain_digest(constant).hex() if is_plain else None


def module_label(module_name: str | None) -> str:
    """A module's name in keys. A script gets its file's name, whether run, imported or spawned."""
    if module_name not in ("__main__", "__mp_main__"):
        return module_name or ""
    namespace = globals_of(module_name)
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    return os.path.splitext(os.path.basename(namespace.get("__file__") or "__main__"))[0]


def qualified_name(value: Any) -> str:
    if isinstance(value, functools.partial):
        return qualified_name(value.func)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{module_label(getattr(named, '__module__', None))}.{named.__qualname__}"
