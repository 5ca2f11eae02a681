"""The first forward pass of a generation, read as a batch of prompts that may be computed in parts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from rehit.kv.prefixes.identity import Unsupported

_PER_TOKEN = ("input_ids", "position_ids", "cache_position")
_HARMLESS = (*_PER_TOKEN, "attention_mask", "use_cache", "return_dict", "logits_to_keep")


@dataclass(frozen=True)
class Prompts:
    """The keyword arguments of that pass. Beams and samples repeat a prompt, which is listed once."""

    inputs: dict[str, Any]
    cache_name: str  # it differs between models, and between versions of transformers
    token_ids: list[list[int]]  # of each distinct prompt, without its padding on the left
    owners: list[int]  # for each row of the batch, the index of its prompt

    @classmethod
    def of(cls, inputs: dict[str, Any]) -> "Prompts":
        """Raises unless the keys and values depend on the token ids alone."""
        name = next((name for name, value in inputs.items() if isinstance(value, Cache)), "")
        if type(inputs.get(name)) is not DynamicCache:
            raise Unsupported("the generation does not use a DynamicCache")
        if inputs[name].get_seq_length():
            raise Unsupported("the generation continues a cache of the caller's")
        for other, value in inputs.items():
            if other not in (name, *_HARMLESS) and value is not None and value is not False:
                raise Unsupported(f"the model is given {other}")
        ids, mask, positions = inputs["input_ids"], inputs.get("attention_mask"), inputs.get("position_ids")
        mask = torch.ones_like(ids) if mask is None else mask
        if ids.ndim != 2 or not isinstance(mask, Tensor) or mask.shape != ids.shape:
            raise Unsupported("the attention mask is not one number a token")
        real = mask != 0
        if (real[:, :-1] & ~real[:, 1:]).any():
            raise Unsupported("the batch is not padded on the left")
        if not (real.all() if positions is None else ((positions == real.cumsum(1) - 1) | ~real).all()):
            raise Unsupported("the tokens' positions do not count from the first token")
        distinct: dict[tuple[int, ...], int] = {}
        rows = (tuple(row[own].tolist()) for row, own in zip(ids, real, strict=True))
        owners = [distinct.setdefault(row, len(distinct)) for row in rows]
        return cls(inputs, name, list(map(list, distinct)), owners)

    @property
    def cache(self) -> DynamicCache:
        return self.inputs[self.cache_name]

    @property
    def num_columns(self) -> int:
        return int(self.inputs["input_ids"].shape[1])

    @property
    def paddings(self) -> list[int]:
        return [self.num_columns - len(row) for row in self.token_ids]

    def part(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments that compute these columns, once the cache holds those before them."""
        inputs = dict(self.inputs)
        for name in (*_PER_TOKEN, "attention_mask"):
            if inputs.get(name) is not None:
                inputs[name] = inputs[name][..., start if name in _PER_TOKEN else 0 : stop].contiguous()
        return inputs

    def like(self, token_ids: list[int], cache: DynamicCache) -> "Prompts":
        """The same kind of call, for one other prompt and another cache."""
        device = self.inputs["input_ids"].device
        ids, positions = torch.tensor([token_ids], device=device), torch.arange(len(token_ids), device=device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "cache_position": positions}
        if (given := self.inputs.get("position_ids")) is not None:
            inputs["position_ids"] = positions.expand(*given.shape[:-2], 1, -1)
        inputs = {name: value for name, value in inputs.items() if self.inputs.get(name) is not None}
        return Prompts(self.inputs | inputs | {self.cache_name: cache}, self.cache_name, [token_ids], [0])
