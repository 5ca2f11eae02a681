"""Whether a sharded engine gives one process's tokens, with each rank holding only its share."""

from benchmarks.engine.common import MODEL, THREADS, passage
from benchmarks.report import at_most, check
from rehit.engine import Engine

LAYOUTS = {"tensor_parallel": 3, "pipeline_parallel": 2}


def _generate(**layout: int) -> tuple[list[list[int]], int]:
    """The tokens, and the bytes of the first rank's pool. Every rank's is as large."""
    with Engine(MODEL, backend="torch", threads=THREADS, pool_size="100MB", **layout) as engine:
        outputs = engine.generate_batch([passage(64, number) for number in range(2)], 16)
        backend = engine._runtime.backend
        return [output.token_ids for output in outputs], (backend.own if layout else backend).memory.nbytes


def measure() -> dict:
    (truth, whole_bytes), same, shares = _generate(), [], []
    for name, ways in LAYOUTS.items():
        token_ids, rank_bytes = _generate(**{name: ways})
        same.append(token_ids == truth)
        shares.append(rank_bytes * ways / whole_bytes)
    return {"is_same": all(same), "share": max(shares)}


def report(found: dict) -> str:
    tokens = "the same" if found["is_same"] else "different"
    check("Sharded tokens against one process's", tokens, "the same", found["is_same"])
    at_most("A rank's KV ÷ its share", found["share"], 1.1)
    layouts = " or ".join(f"`{name}={ways}`" for name, ways in LAYOUTS.items())
    return f"""
**Sharding.** With {layouts}, {MODEL.partition("/")[2]} gives {tokens} greedy tokens
as in one process, and each rank holds {found["share"]:.2f} × its share of the KV cache.
"""
