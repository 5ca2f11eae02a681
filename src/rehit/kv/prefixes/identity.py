"""Hashes all that a model's keys and values depend on: weights, adapters, settings, code and precision."""

import inspect
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from blake3 import blake3
from torch import Tensor, nn

from rehit.kv.tensors import checksums
from rehit.kv.torch_adapter import has_dropout_on, own_tensors

_PLAIN = (str, int, float, type(None), torch.dtype)
# What torch and transformers keep about a model's origin and use. None of it changes a key or a value.
_INCIDENTAL = frozenset(vars(nn.Module())) | {
    "name_or_path",
    "_name_or_path",
    "_commit_hash",
    "architectures",
}
_INCIDENTAL |= {"generate", "rope_deltas", "_is_hf_initialized", "_output_capturing_hooks_installed"}
_INCIDENTAL |= {"transformers_version", "_weight_conversions", "_loss_function", "hf_device_map"}


class Unsupported(Exception):
    """Says why a generation must run uncached."""


def model_digest(model: Any) -> str:
    """Reads every weight, which takes about as long as decoding one token."""
    parts: list[Any] = [transformers.__version__, torch.get_float32_matmul_precision()]
    parts += _described(model.config.to_dict(), [])
    tensors: list[Tensor] = []
    for name, module in model.named_modules():
        if has_dropout_on(module):
            raise Unsupported("the model has dropout on; call .eval()")
        parts += (name, type(module).__name__, _code_name(type(module).forward))
        settings = {key: value for key, value in vars(module).items() if key not in _INCIDENTAL}
        parts += _described(settings | own_tensors(module), tensors)
    devices = [tensor.device for tensor in tensors]
    if any(device.type == "meta" for device in devices):
        raise Unsupported("some of the model's weights are offloaded")
    kind = model.device.type  # kernels round differently
    parts += (kind, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    parts += devices if len({device for device in devices if device.type != "cpu"}) > 1 else ()
    return blake3(repr(parts).encode() + b"".join(checksums(tensors))).hexdigest()


def max_reusable_tokens(model: Any) -> int | None:
    """Some rotary embeddings change with the length, so a longer sequence has other keys for one prefix."""
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "is_causal", True) is False or getattr(
        config, "use_bidirectional_attention", None
    ) in (
        True,
        "all",
    ):
        raise Unsupported("the model's attention is not causal")
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        each.get("original_max_position_embeddings") or config.max_position_embeddings
        for each in (rope, *rope.values())  # it may be given for each kind of layer
        if isinstance(each, dict) and each.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


def _described(value: Any, tensors: list[Tensor]) -> Iterator[Any]:
    """The plain parts of a module's attribute, such as an adapter's scale. Its tensors join `tensors`."""
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, Tensor):
        tensors.append(value)
    elif isinstance(value, dict):
        for key in sorted(value.keys() - _INCIDENTAL, key=str):
            yield (str(key), *_described(value[key], tensors))
    elif isinstance(value, list | tuple | set):
        for item in sorted(value, key=str) if isinstance(value, set) else value:
            yield tuple(_described(item, tensors))
    elif isinstance(value, transformers.PreTrainedConfig):
        yield value._attn_implementation
    elif isinstance(value, partial):
        yield from _described((value.func, value.args, value.keywords), tensors)
    elif inspect.isroutine(value):
        yield _code_name(value)


def _code_name(function: Any) -> str:
    """Installed code is known by its name. The user's own may read anything, so it cannot be keyed."""
    code = getattr(function, "__code__", None)
    if code is None:
        return str(function.__name__)
    if function.__globals__.get("__name__", "").startswith("rehit."):
        raise Unsupported("another rehit block has changed the model")
    return f"{_file_name(code.co_filename, code.co_qualname)} {code.co_qualname}"


@cache
def _file_name(file: str, function: str) -> str:
    path = Path(file)
    if "transformers_modules" in path.parts:  # a model's remote code
        return blake3(path.read_bytes()).hexdigest()
    homes = [Path(package.__file__ or "").parent for package in (torch, transformers)]
    if {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, homes)):
        return path.name
    raise Unsupported(f"the model runs {function} from {file}, whose effect on the cache cannot be known")
