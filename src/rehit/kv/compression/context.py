"""A context that was compressed once, and the prompts that follow it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rehit.core.errors import InputError
from rehit.kv.compression.history import History

_MIN_REPEATED = 16  # A prompt that shares fewer first tokens with the context may do so by chance.


@dataclass(frozen=True)
class PrefilledContext:
    history: History
    token_ids: list[Tensor]  # of each sequence, without padding

    def follow(self, input_ids: Tensor | None, real: Tensor) -> tuple[History, Tensor]:
        """Fork the history for a batch of prompts, and mask out any repeat of the context in them."""
        batch, num_contexts = len(real), len(self.token_ids)
        if batch % num_contexts:
            raise InputError(
                f"{batch} prompts cannot follow {num_contexts} contexts: give each the same number"
            )
        owners = torch.arange(num_contexts).repeat_interleave(batch // num_contexts)
        history = self.history.fork()
        history.num_columns, history.follows_context = 0, True
        if batch != num_contexts:
            history.select_sequences(owners)
        if input_ids is None:
            return history, real
        real = real.clone()
        for row, owner in enumerate(owners.tolist()):
            columns = real[row].nonzero()[:, 0]
            real[row, columns[: _repeated_length(self.token_ids[owner], input_ids[row, columns])]] = False
        return history, real


def _repeated_length(context: Tensor, prompt: Tensor) -> int:
    overlap = min(len(context), len(prompt))
    shared = int((context[:overlap] == prompt[:overlap]).cumprod(0).sum())
    if shared == len(context) == len(prompt):
        raise InputError("The prompt is only the prefilled context: add at least one token after it")
    if shared == len(context):
        return shared
    if shared >= max(_MIN_REPEATED, len(context) // 2):
        raise InputError(
            f"The prompt begins like the prefilled context but departs from it at token {shared}. "
            "Tokenise the context and the question apart and join the ids, or pass the question alone"
        )
    return 0
