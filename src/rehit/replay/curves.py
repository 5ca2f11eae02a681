"""Hit rate against size, for every policy."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import starmap
from multiprocessing import get_context
from typing import NamedTuple

from rehit.core.eviction.ghosts import scatter
from rehit.core.machine import usable_cores
from rehit.replay.report import Curves, Run
from rehit.replay.simulate import BELADY, Keys, Savings, simulate
from rehit.replay.streams import Chains

MAX_USES = 200_000  # without --capacity, each run samples about this many uses

_NUM_SIZES = 6
_MIN_SAMPLED_CAPACITY = 300
_USES_WORTH_PROCESSES = 1_500_000


class SimulationPlan(NamedTuple):
    policies: Sequence[str]
    capacities: Sequence[int]  # if empty, a range of sizes is chosen
    progress: Callable[[str, int, int], None]


def key_curves(name: str, stream: Keys, num_requests: int, plan: SimulationPlan) -> Curves:
    """Simulates each policy and size. A sampled run scales up the hits that it loses, not those it keeps."""
    uses, costs = stream
    num_keys, total_cost = len(costs), sum(map(costs.__getitem__, uses))
    ceiling = Savings(len(uses) - num_keys, total_cost - sum(costs))
    runs = []
    capacities, note = plan.capacities or _default_capacities(num_keys), ""
    samples: dict[int, tuple[Keys, float, Savings]] = {}
    for capacity in capacities:
        share = 1.0 if plan.capacities else max(MAX_USES / len(uses), _MIN_SAMPLED_CAPACITY / capacity)
        samples[capacity] = _sample(stream, share) if share < 0.8 else (stream, 1.0, ceiling)
        if share < 0.8:
            note = "Estimated from a sample of keys. Sizes given by --capacity are run in full."
    jobs = [(sample, max(round(capacity * share), 1)) for capacity, (sample, share, _) in samples.items()]
    for capacity, all_savings in zip(capacities, _run_all(name, jobs, plan), strict=True):
        _, share, best = samples[capacity]
        for policy, savings in all_savings.items():
            hits = max(ceiling.hits - (best.hits - savings.hits) / share, 0)
            saved = max(ceiling.cost_saved - (best.cost_saved - savings.cost_saved) / share, 0)
            saved_rate = saved / total_cost if total_cost and policy != BELADY else None
            runs.append(Run(policy, capacity, hits / num_requests, saved_rate))
    return _curves("entries", ceiling.hits / num_requests, runs, note)


def chain_curves(chains: Chains, max_blocks: int, plan: SimulationPlan) -> Curves:
    head = chains.head(max_blocks)
    note = f"From the first {len(head):,} prompts of {len(chains):,}." if len(head) < len(chains) else ""
    num_blocks, num_distinct = len(head.blocks), max(head.blocks) + 1
    capacities = plan.capacities or _default_capacities(num_distinct)
    results = _run_all("prefix", [(head, capacity) for capacity in capacities], plan)
    runs = [
        Run(policy, capacity, savings.hits / num_blocks)
        for capacity, all_savings in zip(capacities, results, strict=True)
        for policy, savings in all_savings.items()
    ]
    return _curves("blocks", _leading_reuse(head) / num_blocks, runs, note)


def _leading_reuse(chains: Chains) -> int:
    """Counts the reused leading blocks. Blocks are numbered by first use, so a low number is a known one."""
    reused = num_known = 0
    for chain in chains:
        reused += next((at for at, block in enumerate(chain) if block >= num_known), len(chain))
        num_known = max(num_known, max(chain) + 1)
    return reused


def _curves(unit: str, ceiling: float, runs: list[Run], note: str) -> Curves:
    belady = [run for run in runs if run.policy == BELADY]
    return Curves(unit, ceiling, [run for run in runs if run.policy != BELADY], belady, note)


def _default_capacities(num_keys: int) -> list[int]:
    """Returns a few round sizes below the size that would hold every key."""
    sizes = [step * 10**power for power in range(10) for step in (1, 2, 5)]
    return [size for size in sizes if size < num_keys][-_NUM_SIZES:] or [1]


def _sample(stream: Keys, share: float) -> tuple[Keys, float, Savings]:
    """Samples the keys. Returns their uses, the share actually sampled, and the savings with no limit."""
    limit, costs = share * 2**64, stream.costs
    is_chosen = bytes(scatter(~key) < limit for key in range(len(costs)))
    uses = array("I", filter(is_chosen.__getitem__, stream.uses))
    first_costs = sum(cost for cost, chosen in zip(costs, is_chosen, strict=True) if chosen)
    ceiling = Savings(len(uses) - sum(is_chosen), sum(map(costs.__getitem__, uses)) - first_costs)
    return Keys(uses, costs), sum(is_chosen) / len(costs), ceiling


def _run_all(
    name: str, jobs: Sequence[tuple[Keys | Chains, int]], plan: SimulationPlan
) -> list[dict[str, Savings]]:
    policies = [*plan.policies, BELADY]
    work = [(stream, policy, capacity) for stream, capacity in jobs for policy in policies]
    num_uses = sum(len(stream.uses if isinstance(stream, Keys) else stream.blocks) for stream, _, _ in work)
    num_workers = min(usable_cores(), len(work), 8)
    progress = partial(plan.progress, f"Simulating {name}")
    all_savings: list[Savings] = []
    progress(0, len(work))
    with ExitStack() as stack:
        results: Iterator[Savings] = starmap(simulate, work)
        if num_uses >= _USES_WORTH_PROCESSES and num_workers > 1:
            pool = ProcessPoolExecutor(num_workers, get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(simulate, *zip(*work, strict=True))
        for savings in results:
            all_savings.append(savings)
            progress(len(all_savings), len(work))
    each = iter(all_savings)
    return [{policy: next(each) for policy in policies} for _ in jobs]
