"""XKV (arXiv 2412.05896): give each slot to the layer where it retains the most attention.

A layer's gain from its j-th slot is its heads' j-th best scores, as a share of all its scores. Gains only
fall, so handing out slots one by one equals taking the best gains over all layers. The scores come from
the real prefill, not the paper's separate one, so the whole cache exists until that ends.
"""

from torch import Tensor

from rehit.kv.methods.base import PINNED, Budget, Prompt


class XKV(Budget):
    def counts(self, prompt: Prompt, priorities: Tensor, mean: int) -> Tensor:
        num_layers, num_heads, _ = priorities.shape
        num_pinned = min(int((priorities[0, 0] >= PINNED).sum()), mean)
        gains = priorities.sort(descending=True).values[..., num_pinned:].sum(1)
        gains = gains / gains.sum(-1, keepdim=True).clamp(min=1e-30)
        # Slot by slot, so that layers with equal gains get equal budgets.
        order = gains.T.flatten().argsort(descending=True, stable=True)
        won = (order[: (mean - num_pinned) * num_layers] % num_layers).bincount(minlength=num_layers)
        return (num_pinned + won)[:, None].expand(num_layers, num_heads)
