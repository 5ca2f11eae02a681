"""Tells a program's own code, which is hashed in full, from installed code, which is hashed by name.

rehit counts as installed. So to rename or move a class or function that a user's function can hold, such as
an embedder or the wrapper of a memoised function, is to change that function's keys.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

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


def release_of(module_name: str | None) -> str:
    """The version of an installed package. rehit's own is left out, so that entries outlive upgrades."""
    package = package_of(module_name)
    return "" if package == "rehit" else str(globals_of(package).get("__version__", ""))


def module_label(module_name: str | None) -> str:
    """A module's name in keys. A script gets its file's name, whether run, imported or spawned."""
    if module_name not in ("__main__", "__mp_main__"):
        return module_name or ""
    namespace = globals_of(module_name)
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    return os.path.splitext(os.path.basename(namespace.get("__file__") or "__main__"))[0]


def qualified_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{module_label(getattr(named, '__module__', None))}.{named.__qualname__}"
