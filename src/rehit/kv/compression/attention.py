"""Attention over keys that differ from head to head. Queries are [B, H, Q, h], keys [B, G, S, h]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rehit.kv.compression.names import QUERY_BLOCK

# A replacement for a layer's attention: (layer, queries, new keys, new values, scaling) -> output.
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
    # Treat the query heads of a group as extra queries of one KV head, so that the keys are read once.
    folded = queries.reshape(batch, keys.shape[1], -1, head_size)
    if visible is not None and num_queries > 1:
        visible = visible.repeat(1, 1, num_heads // keys.shape[1], 1)
    return scaled_dot_product_attention(folded, keys, values, visible, scale=scaling).reshape(queries.shape)


def attend_and_tally(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, real: Tensor | None, scaling: float
) -> tuple[Tensor, Tensor]:
    """Like `attend`, and also sums each key's attention [B, G, S] from the `real` [B, Q] queries."""
    if queries.shape[2] > QUERY_BLOCK:
        assert visible is not None
        blocks = []
        for start in range(0, queries.shape[2], QUERY_BLOCK):
            span = slice(start, start + QUERY_BLOCK)
            own = None if real is None else real[:, span]
            block, mask = queries[:, :, span], visible[:, :, span]
            blocks.append(attend_and_tally(block, keys, values, mask, own, scaling))
        outputs, received = zip(*blocks, strict=True)
        return torch.cat(outputs, dim=2), torch.stack(received).sum(0)
    # This runs for each layer of each new token, where the number of calls is most of the cost.
    batch, num_kv_heads, num_keys, head_size = keys.shape
    folded = (queries * scaling).reshape(batch * num_kv_heads, -1, head_size).float()
    logits = folded.bmm(keys.flatten(0, 1).float().mT).view(
        batch, num_kv_heads, -1, queries.shape[2], num_keys
    )
    if visible is not None:
        logits = logits.masked_fill(~visible[:, :, None], -torch.inf)
    weights = logits.softmax(-1)
    if real is not None:
        weights = weights.masked_fill(~real[:, None, None, :, None], 0)
    output = weights.view(len(folded), -1, num_keys).bmm(values.flatten(0, 1).float())
    return output.view(queries.shape).to(queries.dtype), weights.detach().sum((2, 3))
