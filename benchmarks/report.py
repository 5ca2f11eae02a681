"""Writes a benchmark's section of docs/benchmarks.md."""

import fcntl
import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
DATA = ROOT.parent / "shared" / "data"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = " with AVX-512" if "avx512f" in info else ""
    processor = name[1] if name else platform.machine()
    return f"{processor}{vectors}, {os.cpu_count()} cores, Python {platform.python_version()}"


def write_section(name: str, title: str, markdown: str) -> None:
    """Replace the section of the benchmark `name`, or add it. `markdown` holds its figures and method."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    command = f"`make bench ARGS={name}`, on {hardware()}."
    section = f"{start}\n## {title}\n\n{command}\n\n{markdown.strip()}\n{end}"
    print(section)
    with PAGE.open("r+", encoding="utf-8") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        text = page.read()
        before, found, rest = text.partition(start)
        text = before + section + rest.partition(end)[2] if found else f"{text}\n{section}\n"
        page.seek(0)
        page.write(text)
        page.truncate()
