"""Hashes what a frozen module computes: its weights, its code and its settings at each call."""

import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rehit.core.errors import ConfigError
from rehit.kv.torch_adapter import forward_hooks, has_children, has_dropout_on, num_writes, own_tensors
from rehit.library.fingerprint import FunctionFingerprint, UnstableValueError, origins, value_digest
from rehit.library.notices import warn
from rehit.training.hooks import hook_parts, is_installed
from rehit.training.randomness import uses_batch_statistics

Members = list[tuple[str, nn.Module]]  # each module is hashed without its children

_SAMPLES = 16
_ARRAY_SAMPLES = 1024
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
        self._samples: list[Tensor] = []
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

    def digest(self) -> str:
        """The module's hash. Hashing reads every weight, so it is redone only if a cheap check fails."""
        signature, samples = self._quick_signature()
        is_same = signature == self._signature and all(map(torch.equal, samples, self._samples))
        if not is_same:
            self.check()
            self._digest, self._signature, self._samples = self._hash(), signature, samples
        return self._digest

    def accept_attributes(self) -> None:
        """Accept attributes that the module set in its forward pass, such as a call count."""
        self._signature = self._quick_signature()[0]

    def _quick_signature(self) -> tuple[list[Any], list[Tensor]]:
        """Cheap signs of change. Sampled weights catch writes through `.data`, which bump no version."""
        signature: list[Any] = []
        pieces: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        configs = {}
        for _, module in self._members():
            signature += (id(module), *(number for number, _ in forward_hooks(module)))
            signature += map(_outline, hook_parts(module))
            for name, value in vars(module).items():
                if name == "config":
                    configs[id(value)] = getattr(value, "__dict__", value)
                elif name not in _MACHINERY:
                    signature.append(value if type(value) in _PLAIN else _outline(value))
            for tensor in own_tensors(module).values():
                signature += (id(tensor), tensor.requires_grad, num_writes(tensor))
                if tensor.layout == torch.strided and tensor.is_contiguous():
                    sample = tensor.view(-1)[:: tensor.numel() // _SAMPLES | 1]
                    pieces.setdefault((tensor.device, tensor.dtype), []).append(sample)
        signature += [_outline(config) for config in configs.values()] + [*pieces]
        return signature, [torch.cat(each).view(torch.uint8) for each in pieces.values()]

    def _hash(self) -> str:
        parts: list[Any] = [self._version]
        unstable: list[str] = []
        classes: dict[type, str] = {}
        for name, module in self._members():
            kind = type(module)
            if kind not in classes:
                code = None if is_installed(kind) else FunctionFingerprint(kind, _describe)
                classes[kind] = code.finish() if code else value_digest(kind)
                unstable += code.unstable if code else ()
            parts += (name, classes[kind], value_digest([*hook_parts(module)], _describe))
            settings = {
                key: value for key, value in vars(module).items() if key not in _MACHINERY | _INCIDENTAL
            }
            for key, value in sorted((settings | own_tensors(module)).items()):
                try:
                    parts += (key, value_digest(value, _describe))
                except UnstableValueError as error:
                    unstable.append(f"{name or kind.__name__}.{key} ({error})")
        if unstable and self._version is None:
            warn(
                f"The frozen module uses {unstable[0]}, which has no stable hash, so its features are not "
                "shared with other runs. To share them, pass version= and change it when that object changes."
            )
            parts.append(self._private_name)
        return value_digest(parts)


def _outline(value: Any, depth: int = 2) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return id(value), num_writes(value)
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:: value.size // _ARRAY_SAMPLES | 1].tobytes()
    is_record = not isinstance(value, dict | types.ModuleType) and not callable(value)  # such as a dataclass
    if depth and is_record and getattr(value, "__dict__", None):
        return id(value), _outline(vars(value), depth)
    if depth and isinstance(value, dict | list | tuple | set) and len(value) < 1000:
        return [_outline(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value)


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
