import random
from itertools import accumulate

from rehit.core.eviction.registry import make_policy


def zipf(count, num_keys, exponent=0.8, seed=1):
    weights = list(accumulate((rank + 1) ** -exponent for rank in range(num_keys)))
    return random.Random(seed).choices(range(num_keys), cum_weights=weights, k=count)


def asked_twice(count, gap, seed=1):
    """Each key comes back once and never again, which misleads any policy that counts hits."""
    rng = random.Random(seed)
    events = [(time, key) for key in range(count // 2) for time in (key, key + rng.uniform(0, gap))]
    return [key for _, key in sorted(events)]


def spread_cost(key):
    return 100 ** (key * 0.618034 % 1)


def saved(policy, keys, cost=lambda key: 0, capacity=None):
    policy = make_policy(policy, capacity) if isinstance(policy, str) else policy
    held, total = set(), 0
    for key in keys:
        if key in held:
            total += cost(key) or 1
            policy.touch(key)
            continue
        if len(held) >= policy.capacity:
            held.remove(policy.evict())
        held.add(key)
        policy.add(key, 1, cost(key))
    return total
