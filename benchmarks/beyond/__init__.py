"""Sharded KV, hybrid offload and chunk blending. Each module measures one, and writes its own part."""

from benchmarks.beyond import blending, hybrid, sharding
from benchmarks.report import write_section


def main() -> None:
    parts = [part.markdown().strip() for part in (sharding, hybrid, blending)]
    write_section("beyond", "Beyond one prefix and one process", "\n\n".join(parts))
