"""The one training loop behind fine-tuning and conversion."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rehit.core.errors import ConfigError


def descend(
    model: torch.nn.Module,
    parameters: list[Tensor],
    loss_of: Callable[[list[int]], Tensor],
    samples: list[list[int]],
    steps: int,
    learning_rate: float,
) -> Iterator[float]:
    """Train `parameters` on one sample a step, with the rest of `model` frozen. Yields each step's loss."""
    optimiser = torch.optim.AdamW(parameters, learning_rate, betas=(0.9, 0.98), weight_decay=0)
    random, warm_up = torch.Generator().manual_seed(0), max(steps // 10, 1)
    order: list[int] = []
    were_trainable = {weight: weight.requires_grad for weight in model.parameters()}
    model.requires_grad_(False)
    for weight in parameters:
        weight.requires_grad_(True)
    try:
        for step in range(steps):
            order = order or torch.randperm(len(samples), generator=random).tolist()
            loss = loss_of(samples[order.pop()])
            optimiser.zero_grad()
            loss.backward()
            if not torch.nn.utils.clip_grad_norm_(parameters, 1.0).isfinite():
                raise ConfigError(f"Training diverged at step {step + 1}: lower the learning rate")
            optimiser.param_groups[0]["lr"] = learning_rate * min((step + 1) / warm_up, 1 - step / steps)
            optimiser.step()
            yield loss.item()
    finally:
        for weight, was_trainable in were_trainable.items():
            weight.requires_grad_(was_trainable)
