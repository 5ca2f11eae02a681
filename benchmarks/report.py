"""Writes a benchmark's section of docs/benchmarks.md, and the overview of them all."""

import fcntl
import os
import platform
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "benchmarks.md"
DATA = ROOT.parent / "shared" / "data"

_STARTED = time.monotonic()  # each benchmark has a process of its own
_SECTION = re.compile(r"<!-- (\w+) -->\n## (.*?)\n(.*?)<!-- /\1 -->", re.DOTALL)
_MET = re.compile(r"\bmet(?= \||\))")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = " with AVX-512" if "avx512f" in info else " without AVX-512" if "avx2" in info else ""
    processor = name[1] if name else platform.machine()
    return f"{processor}{vectors}, {os.cpu_count()} cores, Python {platform.python_version()}"


def write_section(name: str, title: str, markdown: str) -> None:
    """Replace the section of the benchmark `name`, or add it. `markdown` holds its figures and method."""
    minutes = max(1, round((time.monotonic() - _STARTED) / 60))
    command = f"`make bench ARGS={name}`, in about {minutes} min on {hardware()}."
    section = f"## {title}\n\n{command}\n\n{markdown.strip()}"
    print(section)
    with PAGE.open("r+", encoding="utf-8") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        text = _with_part(page.read(), name, section)
        page.seek(0)
        page.write(_with_part(text, "overview", _overview(text)))
        page.truncate()


def _with_part(page: str, name: str, markdown: str) -> str:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    part = f"{start}\n{markdown}\n{end}"
    before, found, rest = page.partition(start)
    return before + part + rest.partition(end)[2] if found else f"{page}\n{part}\n"


def _overview(page: str) -> str:
    rows = []
    for _, title, body in _SECTION.findall(page):
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        rows.append((f"[{title}](#{anchor})", len(_MET.findall(body)), body.count(verdict(False))))
    return table(("Section", "Checks met", "Missed"), rows)
