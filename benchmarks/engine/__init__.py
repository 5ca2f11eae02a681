"""The embedded engine beside llama.cpp and transformers."""

from benchmarks.engine import attention, drafting, quality, speed, starts
from benchmarks.engine.llama import llama_cpp, working_build
from benchmarks.engine.section import report
from benchmarks.report import run_in_parts


def version() -> str:
    with llama_cpp() as call:
        return f"{call('version')} {working_build()[0]}"


PARTS = (
    *(version, quality.divergence, quality.recall, quality.memory),
    *(speed.decode, speed.batch, speed.prefill, speed.first_token, speed.uncached, attention.attention),
    *(speed.large, drafting.drafting, starts.starts),
)


def main() -> None:
    run_in_parts("engine", "The embedded engine", {part.__name__: part for part in PARTS}, report)
