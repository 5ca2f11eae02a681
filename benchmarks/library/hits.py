"""What a hit costs, beside diskcache and LangChain's own caches."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import peer_environment
from benchmarks.report import at_least, at_most, table

PEERS = ("diskcache", "joblib", "langchain-community", "langchain-classic", "httpx")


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


def measure() -> dict[str, dict[str, float]]:
    python = peer_environment("library", *PEERS) / "python"
    ours, peers = timings(sys.executable, "ours"), timings(python, "peers")
    ours["import"] = import_seconds(sys.executable, "import rehit")
    ours["open"] = import_seconds(sys.executable, "import rehit; rehit.Cache('memory')")
    peers["import"] = import_seconds(python, "import httpx")
    return {"ours": ours, "peers": peers}


def report(found: dict[str, dict[str, float]]) -> str:
    ours, peers = found["ours"], found["peers"]
    at_most("memoize hit from memory ÷ diskcache", ours["memoize memory"] / peers["memoize"], 0.25)
    at_most("The same with a helper and globals", ours["with_helper"] / peers["memoize"], 0.25)
    at_most("memoize hit from disk ÷ diskcache", ours["memoize disk"] / peers["memoize"], 0.4)
    for tier in ("memory", "disk"):
        at_most(f"memoize hit from {tier} ÷ joblib", ours[f"memoize {tier}"] / peers["joblib"], 0.1)
    at_least("SQLiteCache ÷ LangChain hit", peers["langchain"] / ours["langchain memory"], 2)
    at_least(
        "CacheBackedEmbeddings ÷ embeddings from disk", peers["embeddings"] / ours["embeddings disk"], 10
    )
    at_most("import rehit ÷ import httpx", ours["import"] / peers["import"], 2)
    own, peer = ({name: duration(seconds) for name, seconds in side.items()} for side in (ours, peers))
    rows = [
        (
            "`memoize` hit",
            own["memoize memory"],
            own["memoize disk"],
            f"diskcache {peer['memoize']}; joblib {peer['joblib']}",
        ),
        ("With a helper that uses globals", own["with_helper"], "", ""),
        ("Capturing a 100 MB array", own["with_array"], "", ""),
        (
            "LangChain hit, a whole `invoke`",
            own["langchain memory"],
            own["langchain disk"],
            f"SQLiteCache {peer['langchain']}; InMemoryCache {peer['langchain memory']}",
        ),
        ("10,000 embeddings, as an array", own["embeddings memory"], own["embeddings disk"], ""),
        ("As LangChain's lists", "", own["embeddings lists"], f"CacheBackedEmbeddings {peer['embeddings']}"),
    ]
    return f"""
{table(("", "From memory", "From disk", "Peers"), rows)}

Times are medians of five passes, and include rehit's deferred writes. `memoize` cycles through 1,000 keys with a result of three small
dicts. The embeddings have 384 dimensions. `import rehit` takes {own["import"]}, or {own["open"]} with opening a cache; `import httpx` takes {peer["import"]}.
"""
