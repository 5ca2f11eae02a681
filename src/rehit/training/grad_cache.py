"""The exact gradient of a large contrastive batch, in the memory of a small one.

After Gao, Zhang, Han and Callan, "Scaling Deep Contrastive Learning Batch Size under Memory Limited
Setup" (arXiv 2101.06983). Each chunk is encoded without a graph; the loss over all chunks gives each
representation's gradient; then each chunk is encoded again, from the same random state, and its part of
that gradient is sent back. Beyond the paper, the two encodings are compared, so a mismatch is an error.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rehit.core.errors import ConfigError, InputError
from rehit.library.checks import checked_count
from rehit.training.randomness import RandomState, devices_of, is_close, uses_batch_statistics


class _Chunk(NamedTuple):
    encoder: nn.Module
    inputs: Any
    state: RandomState
    encoded: Tensor  # a leaf, whose gradient is the cache


def grad_cache_backward(
    loss_fn: Callable[..., Tensor],
    *sides: tuple[nn.Module, Any],
    chunk_size: int,
    pool: Callable[[Any, Any], Tensor] | None = None,
) -> Tensor:
    """Add the gradients of `loss_fn(encoder(batch), ...)`, one argument per side, and return the loss.

    A side is `(encoder, batch)`; a batch is a tensor, or a tuple or dict of the encoder's arguments.
    `pool(output, chunk)` turns an encoder's output into a tensor with one row per example.
    """
    chunk_size = checked_count("chunk_size", chunk_size)
    are_pairs = all(isinstance(side, tuple) and len(side) == 2 for side in sides)
    if not sides or not are_pairs or not all(isinstance(encoder, nn.Module) for encoder, _ in sides):
        raise ConfigError("Pass each side of the loss as a pair: (encoder, batch)")
    for name, module in (pair for encoder, _ in sides for pair in encoder.named_modules()):
        if uses_batch_statistics(module):
            raise ConfigError(
                f"{name} normalises over the batch, which chunks would change. Put it in eval mode"
            )
    devices = devices_of(parameter for encoder, _ in sides for parameter in encoder.parameters())

    def first_pass(encoder: nn.Module, inputs: Any) -> _Chunk:
        state = RandomState(devices)
        with torch.no_grad():
            # A copy, since a slice such as hidden[:, 0] would keep all of its base alive.
            return _Chunk(encoder, inputs, state, _encode(encoder, inputs, pool).clone().requires_grad_())

    by_side = [
        [first_pass(encoder, inputs) for inputs in _split(batch, chunk_size)] for encoder, batch in sides
    ]
    torch.clear_autocast_cache()  # weights cast without a graph must not be used again
    loss = loss_fn(*(torch.cat([chunk.encoded for chunk in chunks]) for chunks in by_side))
    loss.backward()
    state_after = RandomState(devices)
    try:
        _second_pass([chunks for chunks in by_side if chunks[0].encoded.grad is not None], pool)
    finally:
        state_after.restore()
    return loss.detach()


def _second_pass(by_side: Sequence[Sequence[_Chunk]], pool: Callable[[Any, Any], Tensor] | None) -> None:
    last_of = {chunks[-1].encoder: chunks[-1] for chunks in by_side}
    for chunks in by_side:
        for chunk in chunks:
            encoder = chunk.encoder
            # DistributedDataParallel need exchange gradients only once, after the last chunk.
            is_early = hasattr(encoder, "no_sync") and chunk is not last_of[encoder]
            with encoder.no_sync() if is_early else nullcontext():
                chunk.state.restore()
                encoded = _encode(encoder, chunk.inputs, pool)
                if not is_close(chunk.encoded, encoded):
                    raise ConfigError(
                        "An encoder gave two results for one chunk, so its gradient would be wrong. It must "
                        "keep no state between calls, and draw only from torch's default random generators"
                    )
                if not encoded.requires_grad:  # check the output, since `pool` may have weights too
                    break
                encoded.backward(chunk.encoded.grad)


def _encode(encoder: nn.Module, inputs: Any, pool: Callable[[Any, Any], Tensor] | None) -> Tensor:
    if isinstance(inputs, Mapping):
        output = encoder(**inputs)
    else:
        output = encoder(*inputs) if isinstance(inputs, tuple) else encoder(inputs)
    encoded = pool(output, inputs) if pool else output
    if not isinstance(encoded, Tensor):
        raise ConfigError(
            f"An encoder returned a {type(encoded).__name__}. Pass pool= to make a tensor of it"
        )
    return encoded


def _split(batch: Any, size: int) -> list[Any]:
    """Tensors and lists hold one item per example. Any other argument goes to every chunk."""
    values = (
        list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, tuple) else [batch]
    )
    is_batched = [
        isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0) for value in values
    ]
    lengths = {len(value) for value, batched in zip(values, is_batched, strict=True) if batched}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(f"A batch needs tensors of one length above 0, not of lengths {sorted(lengths)}")
    chunks: list[Any] = []
    for start in range(0, lengths.pop(), size):
        cut = [
            each[start : start + size] if batched else each
            for each, batched in zip(values, is_batched, strict=True)
        ]
        if isinstance(batch, Mapping):
            chunks.append(dict(zip(batch, cut, strict=True)))
        else:
            chunks.append(tuple(cut) if isinstance(batch, tuple) else cut[0])
    return chunks
