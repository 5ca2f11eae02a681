"""The gateway beside nginx's `proxy_cache`, Portkey's gateway and the LiteLLM proxy.

Names of parts, as arguments, run only those parts and leave docs/benchmarks.md as it is.
"""

import resource
import subprocess
import sys

from benchmarks import load
from benchmarks.gateway import bounds, rates, rivals
from benchmarks.gateway.meter import ROUNDS, SECONDS, Results
from benchmarks.report import table, write_section

PARTS = {
    "hits": rates.hits,
    "sqlite": rates.sqlite_hits,
    "misses": rates.misses,
    "streams": bounds.streams,
    "stalls": bounds.stalls,
    "memory": bounds.memory,
    "litellm": rates.beside_litellm,
}


def main() -> None:
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= set(PARTS):
        sys.exit(f"The parts of this benchmark are: {', '.join(PARTS)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    results = Results()
    for name in names:
        PARTS[name](results)
    tables = "\n\n".join(
        (
            table(["", "Target", "Measured", ""], results.targets),
            table(["", "rehit", "Compared with"], results.figures),
        )
    )
    if sys.argv[1:]:
        print(tables)
    else:
        write_section("gateway", "The gateway", f"{tables}\n{_method()}")


def _method() -> str:
    version = subprocess.getoutput("PATH=$PATH:/usr/sbin nginx -v").rpartition("/")[2]
    return f"""
Each server has one core. wrk, with {load.CONNECTIONS} connections and the headers of the OpenAI SDK, shares another with an upstream that answers at once.
Rates are medians of {ROUNDS} interleaved runs of {SECONDS} s, and the upstream's own count confirms that hits were hits and misses were misses.
rehit runs with SQLite, metrics, client keys and an upstream key. nginx {version} keys `proxy_cache` on the path, the credential and the body.
Portkey {rivals.PORTKEY_VERSION} has its defaults, so it stores nothing. LiteLLM {rivals.LITELLM_VERSION} is its Python proxy with the local cache and no telemetry.

The SQLite rows draw requests uniformly with the memory tier off, from a file that is in the page cache.
The added delay is that of one connection, less the upstream's own. Time to start runs from the command to the first healthy reply.
Each of {bounds.STREAMS:,} streams has {bounds.CHUNKS} chunks; rehit also assembles and stores them, and nginx only relays them.
The longest wait is the median of {ROUNDS} tries, with one client sending a hit each millisecond. The memory row has a memory tier of {bounds.MEMORY_TIER}.
"""
