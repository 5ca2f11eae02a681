"""Finds what a forward hook's effect depends on: its code, and the numbers and tensors that it reads."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any

from torch import Tensor, nn

from rehit.kv.torch_adapter import forward_hooks
from rehit.library.fingerprint import origins

_SETTINGS = (str, int, float, type(None), Tensor)


def is_installed(code: Any) -> bool:
    return origins.is_installed(origins.globals_of(getattr(code, "__module__", None) or "builtins"))


def hook_parts(module: nn.Module) -> Iterator[Any]:
    """The values to hash for a module's hooks.

    Containers and names that a hook assigns to are left out, because hooks record their results there.
    """
    for _, hook in forward_hooks(module):
        bound: list[Any] = []
        while isinstance(hook, partial):
            bound += (*hook.args, *hook.keywords, *hook.keywords.values())
            hook = hook.func
        if is_installed(hook):
            continue
        function = getattr(hook, "__func__", hook) if hasattr(hook, "__code__") else type(hook).__call__
        code = getattr(function, "__code__", None)
        if code is None:
            yield type(hook).__qualname__
            continue
        owner = getattr(getattr(hook, "__self__", hook), "__dict__", {})
        scopes = function.__globals__, owner
        known = {name: scope[name] for scope in scopes for name in code.co_names if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                known[name] = cell.cell_contents
        read = [value for name, value in known.items() if name not in _assigned(code)]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from (code.co_code, *code.co_names)
        for value in (*code.co_consts, *bound, *defaults, *read):
            if isinstance(value, _SETTINGS):
                yield value


@lru_cache(maxsize=256)
def _assigned(code: CodeType) -> frozenset[str]:
    stores = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in stores)
