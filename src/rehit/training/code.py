"""Follows the user's own code in a training cache: what it is, what it captures, and the files it reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rehit.library.fingerprint import origins
from rehit.library.fingerprint.graph import Rules
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.fingerprint.values import Describe


def is_installed(code: Any) -> bool:
    return origins.is_installed(origins.globals_of(getattr(code, "__module__", None) or "builtins"))


@dataclass
class Code:
    """A function's identity that can be copied and pickled with its cache.

    In training, a version stands only for what cannot be hashed. The code itself always counts.
    """

    function: Any
    has_version: bool
    describe: Describe | None = None

    @cached_property
    def identity(self) -> FunctionIdentity:
        rules = Rules(unhashable=not self.has_version)
        return FunctionIdentity(self.function, rules=rules, describe=self.describe, warns=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "identity"}
