"""What a hit costs, beside diskcache and LangChain's own caches."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import peer_environment
from benchmarks.report import table, verdict

METHOD = """
Each side runs in a process of its own, one after the other; a figure is the median of five passes.
`memoize` cycles through 1,000 keys with a result of three small dicts, rehit and diskcache evicting by LRU.
The peers' figures are for the plain function, since they look at nothing that a function captures or reads.
A LangChain hit is a whole `invoke` of a stub chat model; with LangChain's own memory cache that takes {floor}.
The embeddings have 384 dimensions. "From disk" has the memory tier off, and rehit's times include
the writes that it defers.
"""


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def timings(python: Path | str, side: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(
            subprocess.check_output([python, Path(__file__).with_name("timings.py"), side, folder])
        )


def import_seconds(python: Path | str, statement: str) -> float:
    source = f"import time; started = time.perf_counter(); {statement}; print(time.perf_counter() - started)"
    return statistics.median(float(subprocess.check_output([python, "-c", source])) for _ in range(5))


def at_most(name: str, ours: float, peer: str, theirs: float, limit: float | None) -> list[str]:
    target = "" if limit is None else f"≤ {limit:g} ×: {verdict(ours <= limit * theirs)}"
    return [name, duration(ours), f"{peer}, {duration(theirs)}", f"{ours / theirs:.2f} × its time", target]


def faster(name: str, ours: float, peer: str, theirs: float, factor: float | None) -> list[str]:
    target = "" if factor is None else f"≥ {factor:g} ×: {verdict(theirs >= factor * ours)}"
    return [name, duration(ours), f"{peer}, {duration(theirs)}", f"{theirs / ours:.1f} × faster", target]


def report() -> str:
    python = (
        peer_environment(
            "library", "diskcache", "joblib", "langchain-community", "langchain-classic", "httpx"
        )
        / "python"
    )
    ours, peers = timings(sys.executable, "ours"), timings(python, "peers")
    httpx = "`import httpx`", import_seconds(python, "import httpx")
    diskcache, sqlite = ("diskcache", peers["memoize"]), ("SQLiteCache", peers["langchain"])
    files = "CacheBackedEmbeddings", peers["embeddings"]
    opening = import_seconds(sys.executable, "import rehit; rehit.Cache('memory')")
    rows = [
        at_most("`memoize` hit from memory", ours["memoize memory"], *diskcache, 0.25),
        at_most("The same", ours["memoize memory"], "joblib", peers["joblib"], 0.1),
        at_most("The same, with a helper that uses globals", ours["with_helper"], *diskcache, 0.25),
        at_most("The same, reading an environment variable", ours["with_variable"], *diskcache, None),
        at_most("The same, capturing an array of 100 MB", ours["with_array"], *diskcache, None),
        at_most("`memoize` hit from disk", ours["memoize disk"], *diskcache, 0.4),
        at_most("The same", ours["memoize disk"], "joblib", peers["joblib"], None),
        faster("LangChain hit", ours["langchain memory"], *sqlite, 2),
        faster("The same from disk", ours["langchain disk"], *sqlite, None),
        faster("10,000 cached embeddings from disk, as an array", ours["embeddings disk"], *files, 10),
        faster("The same from memory", ours["embeddings memory"], *files, None),
        faster("From disk, as LangChain's lists of floats", ours["embeddings lists"], *files, None),
        at_most("`import rehit`", import_seconds(sys.executable, "import rehit"), *httpx, 2),
        at_most("The same, and opening a cache", opening, *httpx, None),
    ]
    method = METHOD.format(floor=duration(peers["langchain memory"]))
    return table(["", "rehit", "Peer", "Ratio", "Target"], rows) + "\n" + method
