"""KV merging (after KVMerger, arXiv 2407.08454, and D2O, arXiv 2406.13035).

A dropped token's value is folded into the kept token with the most similar key, weighted by that
similarity and by the values' sizes. Keys stay as they are: an average of keys at different positions
shrinks. Only close matches are merged, and never into a sink, whose value nearly every query reads.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rehit.kv.compression.base import Layer, Merger
from rehit.kv.compression.names import NUM_SINKS

_BLOCK = 1024


@dataclass(frozen=True)
class Merge(Merger):
    min_cosine: float = 0.9

    def merge(self, layer: Layer, kept: Tensor) -> Tensor:
        heads = zip(normalize(layer.keys.float(), dim=-1), layer.values.float(), kept, strict=True)
        return torch.stack([self._merge_head(*head) for head in heads]).to(layer.values.dtype)

    def _merge_head(self, keys: Tensor, values: Tensor, kept: Tensor) -> Tensor:
        hosts, dropped = kept.nonzero()[NUM_SINKS:, 0], (~kept).nonzero()[:, 0]
        if not len(hosts) or not len(dropped):
            return values
        sums, totals, sizes = values.clone(), torch.ones_like(values[:, 0]), values.norm(dim=-1)
        for guests in dropped.split(_BLOCK):
            cosine, nearest = (keys[guests] @ keys[hosts].T).max(-1)
            host = hosts[nearest]
            weight = (
                cosine * (cosine >= self.min_cosine) * sizes[guests] / (sizes[guests] + sizes[host] + 1e-9)
            )
            sums.index_add_(0, host, weight[:, None] * values[guests])
            totals.index_add_(0, host, weight)
        return sums / totals[:, None]
