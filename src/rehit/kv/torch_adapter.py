"""All that the KV and training caches use of the private parts of torch and accelerate.

Nothing here has a default, so a renamed part raises and cannot drop out of a key.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data._utils.collate import default_collate_fn_map

BatchNorm = nn.modules.batchnorm._BatchNorm
_Dropout = nn.modules.dropout._DropoutNd
PLAIN_TORCH_FUNCTION = torch._C._disabled_torch_function_impl  # operations return ordinary tensors


def forward_hooks(module: nn.Module) -> list[tuple[int, Any]]:
    """The hooks that run before and after `forward`, each with its handle's id."""
    return [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The module's own tables of those hooks, which may be changed in place."""
    return module._forward_pre_hooks, module._forward_hooks


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def has_dropout_on(module: nn.Module) -> bool:
    """Layers such as attention and LSTM keep their rate as a plain attribute."""
    if not module.training:
        return False
    if isinstance(module, _Dropout):
        return bool(module.p > 0)
    return any(
        name.endswith("dropout") and type(rate) is float and rate > 0 for name, rate in vars(module).items()
    )


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, without its children's. Much faster than `named_parameters`."""
    named = (*module._parameters.items(), *module._buffers.items())
    return {name: each for name, each in named if each is not None}


def has_children(module: nn.Module) -> bool:
    return bool(module._modules)


def is_compile_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def register_collate(kind: type, collate: Any) -> None:
    default_collate_fn_map[kind] = collate  # how PyTorch documents extending default_collate


def is_accelerate_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return bool(state and state.PartialState._shared_state)
