"""Tells a program's own code, which is hashed in full, from installed code, which is hashed by name.

rehit counts as installed. So renaming a class or function that a user's function can hold, such as an
embedder, changes that function's keys. A module that moves needs a line in `_NAMES_IN_KEYS`.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
# These module names are part of the key format, so they stay fixed wherever the code lives.
_NAMES_IN_KEYS = {
    "rehit.kv.block": "rehit.kv.compression.block",
    "rehit.library.cache": "rehit.cache.library.cache",
    "rehit.library.functions.batch": "rehit.cache.library.batch",
    "rehit.library.functions.memoize": "rehit.cache.library.memoize",
    "rehit.library.notices": "rehit.cache.library.notices",
    "rehit.library.vectors.embedder": "rehit.cache.library.embedder",
    "rehit.library.vectors.folders": "rehit.cache.library.folders",
    "rehit.library.vectors.retriever": "rehit.cache.library.retriever",
}


def name_in_keys(module_name: str | None) -> str | None:
    return _NAMES_IN_KEYS.get(module_name or "", module_name)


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
        return name_in_keys(module_name) or ""
    namespace = globals_of(module_name)
    if spec := namespace.get("__spec__"):
        return str(spec.name)
    return os.path.splitext(os.path.basename(namespace.get("__file__") or "__main__"))[0]


def qualified_name(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{module_label(getattr(named, '__module__', None))}.{named.__qualname__}"
