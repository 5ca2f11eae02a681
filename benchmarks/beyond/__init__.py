"""Sharded KV, hybrid offload and chunk blending. Each module measures one, and writes its own part."""

from benchmarks.beyond import blending, hybrid, sharding
from benchmarks.report import run_in_parts

MODULES = {"sharding": sharding, "hybrid": hybrid, "blending": blending}


def report(found: dict) -> str:
    return "\n\n".join(module.report(found[name]).strip() for name, module in MODULES.items())


def main() -> None:
    parts = {name: module.measure for name, module in MODULES.items()}
    run_in_parts("beyond", "Beyond one prefix and one process", parts, report)
