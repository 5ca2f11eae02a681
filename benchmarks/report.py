"""Figures and methods go to docs/benchmarks.md. Targets, verdicts and further detail go to the terminal."""

import fcntl
import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
DATA = ROOT.parent / "shared" / "data"
RESULTS = ROOT / ".peers" / "results"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = ("|" + "".join(f" {cell} |" for cell in line) for line in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *body])


def check(what: str, measured: object, target: str, met: bool) -> None:
    print(f"{'met' if met else 'MISSED':<6}  {what}: {measured} (target: {target})", flush=True)


def at_least(what: str, value: float, target: float, form: str = ".3g") -> None:
    check(what, f"{value:{form}}", f"≥ {target:{form}}", value >= target)


def at_most(what: str, value: float, target: float, form: str = ".3g") -> None:
    check(what, f"{value:{form}}", f"≤ {target:{form}}", value <= target)


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = " with AVX-512" if "avx512f" in info else " without AVX-512" if "avx2" in info else ""
    processor = name[1] if name else platform.machine()
    return f"{processor}{vectors}, {os.cpu_count()} cores, Python {platform.python_version()}"


def write_section(name: str, title: str, markdown: str) -> None:
    """Replaces the section with this title, or adds it."""
    section = f"## {title}\n\n`make bench ARGS={name}`, on {hardware()}.\n\n{markdown.strip()}"
    print(f"\n{section}", flush=True)
    with PAGE.open("r+", encoding="utf-8") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        sections = {text.partition("\n")[0]: text.strip() for text in re.split(r"(?m)^(?=## )", page.read())}
        page.seek(0)
        page.write("\n\n".join((sections | {f"## {title}": section}).values()) + "\n")
        page.truncate()


def run_in_parts(
    name: str, title: str, parts: Mapping[str, Callable[[], Any]], report: Callable[[dict[str, Any]], str]
) -> None:
    """Measures the parts that the command line names, or all, and writes the section.

    Each part's figures are saved as JSON, so a part that fails can be repeated without the others.
    `report` gets the latest figures of every part, prints the verdicts and returns the section's text.
    """
    chosen, failed = sys.argv[1:] or list(parts), []
    if not set(chosen) <= set(parts):
        sys.exit(f"The parts of this benchmark are: {', '.join(parts)}")
    paths = {part: RESULTS / f"{name}-{part}.json" for part in parts}
    RESULTS.mkdir(parents=True, exist_ok=True)
    for part in chosen:
        began = time.monotonic()
        try:
            figures = parts[part]()
        except Exception:
            traceback.print_exc()
            failed.append(part)
        else:
            paths[part].write_text(json.dumps(figures))
            print(f"{part}, in {time.monotonic() - began:.0f} s: {json.dumps(figures)}", flush=True)
    if missing := [part for part, path in paths.items() if part in failed or not path.exists()]:
        print(f'To finish the section, run: make bench ARGS="{name} {" ".join(missing)}"')
        sys.exit(bool(failed))
    write_section(name, title, report({part: json.loads(path.read_text()) for part, path in paths.items()}))
