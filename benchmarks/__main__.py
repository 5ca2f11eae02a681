"""Runs the named benchmarks, or all, each in a process of its own."""

import subprocess
import sys

from benchmarks.report import ROOT

NAMES = (
    "gateway",
    "run",
    "engine",
    "beyond",
    "reuse",
    "semantic",
    "federated",
    "library",
    "tensors",
    "stores",
    "routing",
    "prompt_caching",
    "policies",
    "replay",
    "compression",
    "training",
    "encoders",
)


def main() -> None:
    """What follows a single name is passed on to that benchmark, as the parts to measure."""
    arguments = sys.argv[1:] or list(NAMES)
    if arguments[0] not in NAMES:
        sys.exit(f"There is no benchmark {arguments[0]!r}. Choose from: {', '.join(NAMES)}")
    names, own = (arguments, []) if set(arguments) <= set(NAMES) else (arguments[:1], arguments[1:])
    failed = [name for name in names if _run(name, own)]
    if failed:
        sys.exit(f"These benchmarks failed, and their figures were left as they were: {', '.join(failed)}")


def _run(name: str, arguments: list[str]) -> int:
    program = f"from benchmarks.{name} import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT).returncode


if __name__ == "__main__":
    main()
