"""Times a model's own forward passes. It imports only torch, so a peer's environment can use it too."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

NEW_TOKENS = 32


class Speed(NamedTuple):
    prefill_seconds: float  # with the compression
    tokens_per_second: float


@torch.no_grad()
def time_generation(model: Any, token_ids: list[int], prefill: Callable[..., Any] | None = None) -> Speed:
    """Greedy decoding after one prompt. `prefill` is called for the prompt in place of the model."""
    started = time.perf_counter()
    output = (prefill or model)(input_ids=torch.tensor([token_ids], device=model.device), logits_to_keep=1)
    cache_name = "cache" if "cache" in output else "past_key_values"
    token = int(output.logits[0, -1].argmax())  # Reading it waits for the device.
    prefilled = time.perf_counter()
    for position in range(len(token_ids), len(token_ids) + NEW_TOKENS):
        ids, positions = torch.tensor([[[token]], [[position]]], device=model.device)
        output = model(input_ids=ids, position_ids=positions, **{cache_name: output[cache_name]})
        token = int(output.logits[0, -1].argmax())
    return Speed(prefilled - started, NEW_TOKENS / (time.perf_counter() - prefilled))
