"""The semantic cache's hits and errors, beside GPTCache, a cosine threshold and vCache's rule."""

import os

from benchmarks.report import run_in_parts


def main() -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in the gateway
    from benchmarks.semantic.parts import PARTS
    from benchmarks.semantic.section import report

    run_in_parts("semantic", "Semantic cache", PARTS, report)
