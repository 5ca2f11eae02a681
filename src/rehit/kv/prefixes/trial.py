"""Tries a model once before any of its pages are stored.

Some models keep state outside their cache, or continue it correctly only one token at a time.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Entry, Layer
from rehit.kv.patching import replaced
from rehit.kv.prefixes import layers
from rehit.kv.prefixes.hooks import is_muted
from rehit.kv.prefixes.identity import Unsupported
from rehit.kv.prefixes.layers import PAGE_TOKENS
from rehit.kv.prefixes.prompt import Prompts

_LENGTH = PAGE_TOKENS + 4
_STATES = ("conv_states", "recurrent_states")

_verdicts = BoundedMap[str, bool](64)


def check_restorable(model: Any, digest: str, prompts: Prompts) -> None:
    """Raises unless a restored page gives the logits of a cold run. The prompts' cache must be empty."""
    if digest not in _verdicts:
        token = is_muted.set(True)
        try:
            _verdicts[digest] = _agrees(model, prompts)
        finally:
            is_muted.reset(token)
    if not _verdicts[digest]:
        raise Unsupported("in a trial, the model gave other logits from a restored cache")


def _agrees(model: Any, prompts: Prompts) -> bool:
    token_ids = (max(prompts.token_ids, key=len) * _LENGTH)[:_LENGTH]

    def fresh() -> Prompts:
        return prompts.like(token_ids, deepcopy(prompts.cache))

    first = fresh()
    recorder = layers.Recorder(first.cache)
    with replaced(first.cache, "update", recorder):
        model.forward(**first.part(0, PAGE_TOKENS))
    value, meta = layers.PagePacker(recorder.take(PAGE_TOKENS), 0, 0)(0)
    page = Entry(key="", layer=Layer.KV, value=value, meta=meta, created_at=0, fresh_until=0, keep_until=0)

    def continued(spoiled: str = "") -> Tensor:
        warm, unpacker = fresh(), layers.PageUnpacker(1, PAGE_TOKENS)
        unpacker.add(page, 0, 0)
        unpacker.fill(warm.cache, [0], PAGE_TOKENS, None)
        layers.restore_snapshot(warm.cache, layers.take_snapshot(first.cache), 1, None)
        for state in _states(warm.cache, spoiled):
            state.fill_(torch.nan)
        return model.forward(**warm.part(PAGE_TOKENS, _LENGTH)).logits[0, -1].float()

    # Rounding can hide a state that the model ignores. A state of NaN must show in the logits.
    if any(_states(first.cache, name) and not continued(name).isnan().any() for name in _STATES):
        return False
    truth = model.forward(**fresh().inputs).logits[0, -1].float()
    is_rough = model.dtype.itemsize < 4 or torch.is_autocast_enabled(model.device.type)
    is_rough |= torch.get_float32_matmul_precision() != "highest"
    return bool((continued() - truth).norm() <= (0.1 if is_rough else 0.001) * truth.norm())


def _states(cache: Any, name: str) -> list[Tensor]:
    held = (vars(layer).get(name) for layer in layers.recurrent_layers(cache))
    states = (state for each in held for state in (each.values() if isinstance(each, dict) else [each]))
    return [state for state in states if isinstance(state, Tensor) and state.is_floating_point()]
