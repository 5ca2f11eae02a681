"""The semantic cache's targets, beside GPTCache, a cosine threshold and vCache's rule.

`python -m benchmarks semantic [PART…]` measures the named parts again, or all, and keeps the others' last figures.
"""

import json
import os
import sys

from benchmarks.report import ROOT


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the gateway
    from benchmarks.semantic.parts import PARTS
    from benchmarks.semantic.section import write

    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= set(PARTS):
        sys.exit(f"The parts are: {', '.join(PARTS)}")
    kept = {name: ROOT / ".peers" / f"semantic-{name}.json" for name in PARTS}
    for name in names:
        print(f"Measuring {name}", flush=True)
        figures = json.dumps(PARTS[name]())
        kept[name].parent.mkdir(exist_ok=True)
        kept[name].write_text(figures)
    if missing := [name for name in PARTS if not kept[name].exists()]:
        print(f"The section is written once these have been measured too: {', '.join(missing)}")
    else:
        write({name: json.loads(kept[name].read_text()) for name in PARTS})
