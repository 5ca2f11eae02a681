"""Attention over keys that differ from head to head. Queries are [B, H, Q, h], keys [B, G, S, h]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rehit.kv.methods.base import QUERY_BLOCK

# What stands in for a layer's attention: (layer, queries, new keys, new values, scaling) to its output.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def causal_mask(num_queries: int, num_keys: int, device: torch.device) -> Tensor:
    """[1, 1, Q, S], for queries that belong to the last keys."""
    return torch.ones(1, 1, num_queries, num_keys, dtype=torch.bool, device=device).tril(
        num_keys - num_queries
    )


def visibility(queries: Tensor, keys: Tensor, valid: Tensor | None) -> Tensor | None:
    """The mask for `attend`, given which slots [B, G or 1, S] hold a key."""
    num_queries, num_keys = queries.shape[2], keys.shape[2]
    if valid is None and num_queries in (1, num_keys):
        return None
    if valid is None:
        return causal_mask(num_queries, num_keys, keys.device)
    if num_queries == 1:
        return valid[:, :, None]
    return valid[:, :, None] & causal_mask(num_queries, num_keys, keys.device)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, scaling: float) -> Tensor:
    """`visible` is [B or 1, G or 1, Q, S]. None means one query, or a whole prompt under the causal rule."""
    batch, num_heads, num_queries, head_size = queries.shape
    if num_queries > 1 and (visible is None or visible.shape[1] == 1):
        return scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=visible is None, scale=scaling, enable_gqa=True
        )
    # A group's heads go in as more queries of their KV head, so that its keys are read once.
    folded = queries.reshape(batch, keys.shape[1], -1, head_size)
    if visible is not None and num_queries > 1:
        visible = visible.repeat(1, 1, num_heads // keys.shape[1], 1)
    return scaled_dot_product_attention(folded, keys, values, visible, scale=scaling).reshape(queries.shape)


def attend_and_tally(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, real: Tensor | None, scaling: float
) -> tuple[Tensor, Tensor]:
    """As `attend`, with the weights [B, G, S] that each key gets from its `real` [B, Q] queries."""
    outputs, received = [], []
    for start in range(0, queries.shape[2], QUERY_BLOCK):
        span = slice(start, start + QUERY_BLOCK)
        block = queries[:, :, span]
        logits = (block * scaling).reshape(*keys.shape[:2], -1, keys.shape[3]).float() @ keys.float().mT
        by_query = logits.unflatten(2, (-1, block.shape[2]))
        if visible is not None:
            by_query = by_query.masked_fill(~visible[:, :, None, span], -torch.inf)
        weights = by_query.softmax(-1)
        if real is not None:
            weights = weights.masked_fill(~real[:, None, None, span, None], 0)
        weights = weights.flatten(2, 3)
        outputs.append((weights @ values.float()).view(block.shape))
        received.append(weights.detach().sum(2))
    return torch.cat(outputs, dim=2).to(queries.dtype), sum(received[1:], received[0])
