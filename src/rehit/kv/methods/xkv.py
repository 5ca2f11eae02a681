"""XKV (arXiv 2412.05896): give each slot to the layer where it retains the most attention.

A layer's gain from its j-th slot is the sum of its heads' j-th best scores. Gains only fall, so handing
out slots one by one equals taking the best gains over all layers. Unlike the paper, every layer is sure of
half the mean budget, since later tokens look elsewhere than the scores say; and the scores come from the
real prefill, not a separate one, so the whole cache exists until that ends.
"""

from torch import Tensor

from rehit.kv.compression.base import PINNED, Budget, Prompt


class XKV(Budget):
    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        num_layers, num_heads, _ = priorities.shape
        floor = min(max(int((priorities[0, 0] >= PINNED).sum()), mean // 2), mean)
        gains = priorities.sort(descending=True).values[..., floor:].sum(1)
        # Slot by slot, so that layers with equal gains get equal budgets.
        order = gains.T.flatten().argsort(descending=True, stable=True)
        won = (order[: (mean - floor) * num_layers] % num_layers).bincount(minlength=num_layers)
        return (floor + won)[:, None].expand(num_layers, num_heads)
