"""Whether a sharded engine gives one process's tokens, with each rank holding only its share."""

from benchmarks.engine.common import MODEL, THREADS, passage
from benchmarks.report import table, verdict
from rehit.engine import Engine

LAYOUTS = {"tensor_parallel": 3, "pipeline_parallel": 2}


def _generate(**layout: int) -> tuple[list[list[int]], int]:
    """The tokens, and the bytes of the first rank's pool. Every rank's is as large."""
    with Engine(MODEL, backend="torch", threads=THREADS, pool_size="100MB", **layout) as engine:
        outputs = engine.generate_batch([passage(64, number) for number in range(2)], 16)
        backend = engine._runtime.backend
        return [output.token_ids for output in outputs], (backend.own if layout else backend).memory.nbytes


def markdown() -> str:
    (truth, whole_bytes), rows = _generate(), []
    for name, ways in LAYOUTS.items():
        token_ids, rank_bytes = _generate(**{name: ways})
        is_same, share = token_ids == truth, rank_bytes * ways / whole_bytes
        sameness, layout = "the same" if is_same else "different", f"`{name}={ways}`"
        rows += [
            (f"{layout}: tokens against one process", sameness, f"the same, {verdict(is_same)}"),
            (f"{layout}: a rank's KV over its share", f"{share:.2f} ×", f"≤ 1.1 ×, {verdict(share <= 1.1)}"),
        ]
    return f"""
{table(("Sharding", "Figure", "Target"), rows)}

{MODEL} runs in real processes over Gloo on loopback, for 16 greedy tokens after each of two prompts.
"""
