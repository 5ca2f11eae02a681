"""Hashes what a frozen module computes: its weights, its code and its settings at each call."""

import types
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from xxhash import xxh3_128_digest

from rehit.core.errors import ConfigError
from rehit.kv.tensors import checksums
from rehit.kv.torch_adapter import forward_hooks, has_children, has_dropout_on, own_tensors
from rehit.library.fingerprint import UnstableValueError, origins, value_digest
from rehit.library.fingerprint.identity import FunctionIdentity
from rehit.library.notices import warn
from rehit.training.code import Code, is_installed
from rehit.training.randomness import uses_batch_statistics

Members = list[tuple[str, nn.Module]]  # each module is hashed without its children

_MAX_DEPTH = 12  # of the objects inside an attribute that are watched for changes
_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_BARE = frozenset(vars(nn.Module()))
_MACHINERY = _BARE - {"training"}
# What torch and transformers keep about a model's origin, task and training. None of it changes an output.
_INCIDENTAL = frozenset(
    {"name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures", "id2label"}
    | {"label2id", "problem_type", "finetuning_task", "use_cache", "generation_config", "warnings_issued"}
    | {"gradient_checkpointing", "_gradient_checkpointing_func", "_is_hf_initialized", "_weight_conversions"}
    | {"_require_grads_hook", "_require_grads_hooks", "_output_capturing_hooks_installed", "_loss_function"}
    | {"_flat_weight_refs", "_compiled_call_impl"}
)


class ModuleFingerprint:
    """Keeps a frozen module's hash up to date, and checks that the module is safe to cache."""

    def __init__(self, members: Callable[[], Members], version: str | None) -> None:
        self._members, self._version = members, version
        self._digest = ""
        self._signature: list[Any] = []
        self._checksums: list[bytes] = []
        self._code = Code((), version is not None, _describe)
        self._reported: set[str] = set()
        self._private_name = uuid.uuid4().hex
        self.check()

    def check(self) -> None:
        for name, module in self._members():
            where = f"{name or 'The module'} ({type(module).__name__})"
            if any(each.requires_grad for each in module.parameters(recurse=False)):
                raise ConfigError(
                    f"{where} is trainable, so its cached outputs would go stale. "
                    "Freeze it with .requires_grad_(False), or cache only the layers below it"
                )
            if has_dropout_on(module):
                raise ConfigError(
                    f"{where} has dropout on, and a cache would repeat one mask. Call .eval() on it"
                )
            if uses_batch_statistics(module):
                raise ConfigError(
                    f"{where} normalises over the batch, so examples affect each other. Call .eval()"
                )

    def tensors(self) -> Iterator[Tensor]:
        for _, module in self._members():
            yield from own_tensors(module).values()

    def may_be_time_major(self) -> bool:
        return any(vars(module).get("batch_first") is False for _, module in self._members())

    @property
    def code(self) -> FunctionIdentity:
        """The classes, hooks and functions in the module that are the user's own, as of the last `digest`."""
        return self._code.identity

    def digest(self) -> str:
        """The module's hash. Every weight is checked at each call, and hashed again if anything changed."""
        signature, sums = self._current_signature(), checksums(self.tensors())
        if (signature, sums) != (self._signature, self._checksums):
            self.check()
            self._digest, self._signature, self._checksums = self._hash(), signature, sums
        own_code = tuple({id(code): code for code in _own_code(self._members())}.values())
        if list(map(id, own_code)) != list(map(id, self._code.function)):
            self._code = Code(own_code, self._version is not None, _describe)
        if not own_code:
            return self._digest
        self._report(self.code.unstable)
        return f"{self._digest} {self.code.digest()}"

    def accept_attributes(self) -> None:
        """Accept attributes that the module set in its forward pass, such as a call count."""
        self._signature = self._current_signature()

    def _current_signature(self) -> list[Any]:
        """All of the module but its weights' values, in a form that is quick to compare."""
        signature: list[Any] = []
        seen: set[int] = set()
        for _, module in self._members():
            signature += (id(module), *(number for number, _ in forward_hooks(module)))
            signature += (tensor.requires_grad for tensor in own_tensors(module).values())
            for name, value in vars(module).items():
                if name not in _MACHINERY:
                    signature.append(value if type(value) in _PLAIN else _outline(value, seen, _MAX_DEPTH))
        return signature

    def _report(self, unstable: list[str]) -> None:
        if unstable and self._version is None and unstable[0] not in self._reported:
            self._reported.add(unstable[0])
            warn(
                f"The frozen module uses {unstable[0]}, which has no stable hash, so its features are not "
                "shared with other runs. To share them, pass version= and change it when that object changes."
            )

    def _hash(self) -> str:
        parts: list[Any] = [self._version]
        unstable: list[str] = []
        own_hooks = [hook for _, module in self._members() for hook in _own_hooks(module)]
        for name, module in self._members():
            kind = type(module)
            hooks = [own_hooks.index(hook) for hook in _own_hooks(module)]  # `code` covers what they do
            parts += (
                name,
                value_digest(kind) if is_installed(kind) else kind.__qualname__,
                value_digest(hooks),
            )
            settings = {
                key: value for key, value in vars(module).items() if key not in _MACHINERY | _INCIDENTAL
            }
            for key, value in sorted((settings | own_tensors(module)).items()):
                try:
                    parts += (key, value_digest(value, _describe))
                except UnstableValueError as error:
                    unstable.append(f"{name or kind.__name__}.{key} ({error})")
        self._report(unstable)
        return value_digest([*parts, self._private_name] if unstable and self._version is None else parts)


def _own_hooks(module: nn.Module) -> list[Any]:
    hooks = [hook for _, hook in forward_hooks(module)]
    return [hook for hook in hooks if not is_installed(hook.func if isinstance(hook, partial) else hook)]


def _own_code(members: Members) -> Iterator[Any]:
    for _, module in members:
        functions = (each for each in vars(module).values() if isinstance(each, types.FunctionType | partial))
        for code in (type(module), *functions):
            if not is_installed(code.func if isinstance(code, partial) else code):
                yield code
        yield from _own_hooks(module)


def _outline(value: Any, seen: set[int], depth: int) -> Any:
    """An attribute's contents. `seen` holds the objects met so far, since many layers share one."""
    if type(value) in _PLAIN:
        return value
    if id(value) in seen or not depth or isinstance(value, nn.Module | nn.Parameter | types.ModuleType):
        return id(value)
    seen.add(id(value))
    if isinstance(value, Tensor):
        return checksums([value])
    if isinstance(value, np.ndarray):
        return value.shape, xxh3_128_digest(value.tobytes())
    if isinstance(value, dict):
        return [(key, _outline(item, seen, depth - 1)) for key, item in list(value.items())]
    if isinstance(value, list | tuple | set):
        return [_outline(item, seen, depth - 1) for item in value]
    fields = None if isinstance(value, type) else getattr(value, "__dict__", None)
    return id(value), fields and _outline(fields, seen, depth)


def _describe(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return value.detach()
    if isinstance(value, nn.Module) and is_installed(type(value)) and vars(value).keys() <= _BARE:
        is_bare = not (has_children(value) or own_tensors(value))  # as transformers wraps a plain function
        return (origins.qualified_name(value), origins.release_of(value.__module__)) if is_bare else None
    if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
        return "method", value.__func__
    if isinstance(value, types.FunctionType) and is_installed(value) and not value.__closure__:
        return origins.qualified_name(value), origins.release_of(value.__module__)
    if hasattr(value, "to_diff_dict") and not isinstance(value, type):  # a transformers configuration
        return sorted((name, item) for name, item in vars(value).items() if name not in _INCIDENTAL)
    return None
