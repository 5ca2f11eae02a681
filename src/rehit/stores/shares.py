"""How layers divide a full store. Any layer may use free space, and one within its share is not evicted."""

import math
from collections.abc import Callable, Mapping

_MAX_SLACK_BYTES = 256_000


def low_water(limit: int) -> int:
    """The bytes that a full store evicts down to, so that it need not evict on every put."""
    return limit - min(limit // 200, _MAX_SLACK_BYTES)


def excess_by_layer(held: Mapping[str, int], room: int, share_of: Callable[[str], float]) -> dict[str, int]:
    """The bytes that each layer must give up for all to fit in `room`, by weighted max-min fairness."""
    excess = {}
    left = float(max(room, 0))
    waiting = sorted(held, key=lambda layer: held[layer] / share_of(layer))
    for position, layer in enumerate(waiting):
        allowed = left * share_of(layer) / sum(map(share_of, waiting[position:]))
        if held[layer] > allowed + 1e-3:
            excess[layer] = math.ceil(held[layer] - allowed - 1e-3)
        left -= min(held[layer], allowed)
    return excess
