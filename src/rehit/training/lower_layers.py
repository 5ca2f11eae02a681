"""Caches the output of a transformers model's lower layers, inside the model's own forward pass."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import InitVar, dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from rehit.core.entry import FOREVER, Layer
from rehit.core.errors import ConfigError
from rehit.training.features import FeatureCache
from rehit.training.storage import Counted, Storage
from rehit.training.weights import Members, ModuleFingerprint

_NEED_EVERY_LAYER = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
_UNUSED = (*_NEED_EVERY_LAYER, "return_dict", "num_items_in_batch", "labels", "shift_labels")


def cache_lower_layers(
    model: nn.Module,
    num_layers: int,
    store: Any = None,
    *,
    max_size: str | int | None = None,
    ignore_padding: bool = True,
    version: str | None = None,
    tags: Iterable[str] = (),
) -> "LowerLayers":
    """Make `model` run its first `num_layers` layers once per example.

    Those layers and the embeddings must be frozen, and are kept in eval mode. The result counts hits and
    misses; its `remove()`, or the end of a `with` block, puts the model back as it was.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under a PEFT wrapper
    base, config = getattr(model, "base_model", model), getattr(model, "config", None)
    depth = getattr(config, "num_hidden_layers", None)
    stacks = [each for each in base.modules() if isinstance(each, nn.ModuleList) and len(each) == depth]
    if not stacks or getattr(config, "is_encoder_decoder", False) or model.main_input_name != "input_ids":
        raise ConfigError(
            "cache_lower_layers takes a transformers text model with one stack of layers. For any other, "
            "make its lower part a module and wrap that in FrozenFeatures"
        )
    if not isinstance(num_layers, int) or not 1 <= num_layers <= len(stacks[0]):
        raise ConfigError(f"num_layers must be from 1 to {depth}, not {num_layers!r}")
    if isinstance(base.forward, LowerLayers):
        raise ConfigError("This model's lower layers are cached already. Call remove() on that cache first")
    storage = Storage(store, max_size, Layer.FEATURE, type(base).__name__, FOREVER, tags)
    return LowerLayers(base, stacks[0], num_layers, storage, ignore_padding, version)


@dataclass(eq=False, repr=False)
class LowerLayers(Counted, AbstractContextManager["LowerLayers"]):
    """Replaces the base model's `forward` with a cached one. Weights keep their names in checkpoints."""

    _base: nn.Module
    _stack: nn.ModuleList
    _count: int
    _storage: Storage
    ignores_padding: InitVar[bool]
    version: InitVar[str | None]

    def __post_init__(self, ignores_padding: bool, version: str | None) -> None:
        self.__wrapped__: Callable[..., Any] = self._base.forward
        self._had_own_forward = "forward" in vars(self._base)
        self._names = self._trace()
        weights = ModuleFingerprint(self._members, version)
        self._features = FeatureCache(weights, self._storage, ignores_padding)
        self._base.forward = self

    def remove(self) -> None:
        if self._base.forward is self:
            del self._base.forward
            if self._had_own_forward:
                self._base.forward = self.__wrapped__

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __cache_key__(self) -> object:
        return self._count

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= zip(inspect.signature(self.__wrapped__).parameters, args, strict=False)
        inputs = {name: value for name, value in kwargs.items() if value is not None and name not in _UNUSED}
        is_whole = bool(inputs.keys() & {"past_key_values", "cache"})
        is_whole |= any(kwargs.get(name) for name in _NEED_EVERY_LAYER)
        is_whole |= any(getattr(self._base.config, name, False) for name in _NEED_EVERY_LAYER[1:])
        members = [module for _, module in self._members()]
        # Modules such as the base model also hold upper layers, so their mode is restored afterwards.
        above = {module: module.training for module in members if self._stack in module.modules()}
        for module in members:
            module.training = False
        try:
            lower = None if is_whole else self._features.call(self._run_lower, (), inputs)
        finally:
            for module, mode in above.items():
                module.training = mode
        if lower is None:
            return self.__wrapped__(**kwargs)
        with self._layers_replaced(lower):
            return self.__wrapped__(**kwargs | {"use_cache": False})

    def _run_lower(self, **inputs: Any) -> Any:
        def stop(_: nn.Module, __: Any, output: Any) -> None:
            raise _StopForward(output)

        with self._stack[self._count - 1].register_forward_hook(stop):
            try:
                self.__wrapped__(**inputs, use_cache=False)
            except _StopForward as reached:
                return reached.args[0]
        raise ConfigError(f"The model never ran its layer {self._count}, so its output cannot be cached")

    @contextmanager
    def _layers_replaced(self, output: Any) -> Iterator[None]:
        layers = list(self._stack)[: self._count]
        try:
            for index, layer in enumerate(layers):
                self._stack[index] = _CachedLayer(layer, output)
            yield
        finally:
            for index, layer in enumerate(layers):
                self._stack[index] = layer

    def _members(self) -> Members:
        """All modules of the lower layers, even those added later, and any others that the trace found."""
        lower = {module for layer in list(self._stack)[: self._count] for module in layer.modules()}
        return [pair for pair in self._base.named_modules() if pair[1] in lower or pair[0] in self._names]

    def _trace(self) -> set[str]:
        """The modules that run, or whose tensors are read, up to the last cached layer."""
        modules = dict(self._base.named_modules())
        called = {self._base}
        hooks = [
            each.register_forward_pre_hook(lambda module, _: called.add(module)) for each in modules.values()
        ]
        modes = {module: module.training for module in modules.values()}
        try:
            self._base.eval()
            token_ids = torch.ones((1, 2), dtype=torch.long, device=next(self._base.parameters()).device)
            with torch.no_grad(), _TensorsRead() as read:
                self._run_lower(input_ids=token_ids, attention_mask=torch.ones_like(token_ids))
        finally:
            for hook in hooks:
                hook.remove()
            for module, mode in modes.items():
                module.training = mode
        return {
            name
            for name, module in modules.items()
            if module in called
            or any(id(each) in read.ids for each in (*module.parameters(False), *module.buffers(False)))
        }


class _StopForward(Exception):
    """Carries the last lower layer's output out of the model."""


class _CachedLayer(nn.Module):
    def __init__(self, layer: nn.Module, output: Any) -> None:
        super().__init__()
        self._held = layer, output

    def forward(self, *_: Any, **__: Any) -> Any:
        return self._held[1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._held[0], name)  # some models ask each layer which kind of attention it has


class _TensorsRead(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (*args, *(kwargs or {}).values()):
            self.ids.update(map(id, value if isinstance(value, list | tuple) else (value,)))
        return function(*args, **kwargs or {})
