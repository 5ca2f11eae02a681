"""Tells forward hooks that only observe a model from those that change it, as steering does."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import Cache

from rehit.kv.prefixes.identity import Unsupported
from rehit.kv.prefixes.layers import held_tensors
from rehit.kv.tensors import checksums
from rehit.kv.torch_adapter import has_global_hooks, hook_tables

# Set while rehit tries the model on tokens of its own, which no observer should record.
is_muted = ContextVar("is_muted", default=False)


class WatchedHook:
    """Runs a hook, and notes whether it has ever replaced or altered what it was given."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook, self.has_altered = hook, False

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if is_muted.get():
            return None
        if self.has_altered:
            return self.hook(module, *given)
        before = list(_contents(given))
        result = self.hook(module, *given)
        is_passed_on = result is None or result is given[-1] or _same_objects(result, given)
        self.has_altered |= not is_passed_on or before != list(_contents(given))
        return result


def watch_hooks(model: nn.Module) -> list[WatchedHook]:
    """Starts to watch every hook that is not transformers' or rehit's own."""
    if has_global_hooks():
        raise Unsupported("a forward hook is registered for all modules")
    watched = []
    for table in (table for module in model.modules() for table in hook_tables(module)):
        for number, hook in table.items():
            if not isinstance(hook, WatchedHook):
                if str(getattr(hook, "__module__", "")).startswith(("transformers.", "rehit.kv.prefixes.")):
                    continue
                hook = table[number] = WatchedHook(hook)
            watched.append(hook)
    return watched


def unwatch_hooks(model: nn.Module) -> None:
    for table in (table for module in model.modules() for table in hook_tables(module)):
        table.update({number: each.hook for number, each in table.items() if isinstance(each, WatchedHook)})


def _same_objects(result: Any, given: tuple[Any, ...]) -> bool:
    return isinstance(result, tuple) and list(map(id, result)) == list(map(id, given))


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from checksums([value])
    elif isinstance(value, Cache):
        yield [(id(tensor), tensor.shape) for tensor in held_tensors(value)]
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _contents(item)
    else:
        yield id(value)
