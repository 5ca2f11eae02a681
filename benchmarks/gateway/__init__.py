"""The gateway beside nginx's `proxy_cache`, Portkey's gateway and the LiteLLM proxy."""

import resource
import subprocess
from typing import Any

from benchmarks import load
from benchmarks.gateway import bounds, rates, rivals
from benchmarks.gateway.meter import ROUNDS, SECONDS
from benchmarks.report import at_least, at_most, run_in_parts, table

PARTS = {
    "hits": rates.hits,
    "misses": rates.misses,
    "litellm": rates.beside_litellm,
    "sqlite": rates.sqlite_hits,
    "streams": bounds.streams,
    "stalls": bounds.stalls,
    "memory": bounds.memory,
}


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8192), most_files))
    run_in_parts("gateway", "The gateway", PARTS, _report)


def _check_targets(found: dict[str, Any]) -> None:
    for what, part, ours, theirs, target in (
        ("Hits, 1 KB ÷ nginx", "hits", "rehit", "nginx", 0.8),
        ("Hits, 64 KB ÷ nginx", "hits", "rehit, large", "nginx, large", 5),
        ("Hits with --verbose and --record ÷ nginx", "hits", "rehit, logging", "nginx", 0.4),
        ("Hits among 1,000,000 in SQLite ÷ nginx", "sqlite", "large", "nginx", 0.25),
        ("Hits among 1,000,000 in SQLite ÷ among 100,000", "sqlite", "large", "small", 0.7),
        ("Misses ÷ nginx", "misses", "rehit", "nginx", 0.35),
        ("Misses ÷ Portkey", "misses", "rehit", "Portkey", 1),
        ("Hits ÷ LiteLLM", "litellm", "rehit, hit", "LiteLLM, hit", 100),
        ("Misses ÷ LiteLLM", "litellm", "rehit, miss", "LiteLLM, miss", 25),
        ("Stream chunks for each CPU second ÷ nginx", "streams", "rehit", "nginx", 0.3),
    ):
        at_least(what, found[part][ours] / found[part][theirs], target)
    for what, (ours, theirs), target in (
        ("Delay added to a miss, p99 ÷ p50", found["misses"]["rehit, delay"][::-1], 5),
        ("Memory at rest ÷ LiteLLM", found["litellm"]["megabytes"], 0.25),
        ("Time to start ÷ LiteLLM", found["litellm"]["start"], 0.1),
        (f"Memory after {bounds.MANY:,} requests ÷ after {bounds.FEW:,}", found["memory"][::-1], 1.2),
        *(
            (f"A hit's longest wait ÷ the time of {name}", pair, 0.1)
            for name, pair in found["stalls"].items()
        ),
    ):
        at_most(what, ours / theirs, target)


def _report(found: dict[str, Any]) -> str:
    _check_targets(found)
    hits, misses, litellm, sqlite, streams, stalls, (few, many) = (found[part] for part in PARTS)
    (our_mb, their_mb), (our_start, their_start) = litellm["megabytes"], litellm["start"]
    rows = [
        (
            "Hits a second, 1 KB request",
            f"{hits['rehit']:,.0f}",
            f"nginx {hits['nginx']:,.0f}; LiteLLM {litellm['LiteLLM, hit']:,.0f}",
        ),
        ("With `--verbose` and `--record`", f"{hits['rehit, logging']:,.0f}", ""),
        (
            f"From SQLite, among {rates.SIZES['large']:,} entries",
            f"{sqlite['large']:,.0f}",
            f"among {rates.SIZES['small']:,}: {sqlite['small']:,.0f}",
        ),
        (
            "Hits a second, 64 KB request",
            f"{hits['rehit, large']:,.0f}",
            f"nginx {hits['nginx, large']:,.0f}",
        ),
        (
            "Misses a second",
            f"{misses['rehit']:,.0f}",
            f"nginx {misses['nginx']:,.0f}; Portkey {misses['Portkey']:,.0f}; LiteLLM {litellm['LiteLLM, miss']:,.0f}",
        ),
        (
            "Delay added to a lone miss, p50/p99",
            "{:.2f}/{:.2f} ms".format(*misses["rehit, delay"]),
            "nginx {:.2f}/{:.2f} ms".format(*misses["nginx, delay"]),
        ),
        (
            f"Chunks relayed per CPU second, {bounds.STREAMS:,} streams",
            f"{streams['rehit']:,.0f}",
            f"nginx {streams['nginx']:,.0f}",
        ),
        *(
            (
                f"A hit's longest wait behind {name}",
                f"{wait * 1000:.0f} ms",
                f"that request: {own * 1000:,.0f} ms",
            )
            for name, (wait, own) in stalls.items()
        ),
        ("Time to start", f"{our_start:.2f} s", f"LiteLLM {their_start:.2f} s"),
        ("Memory at rest", f"{our_mb:.0f} MB", f"LiteLLM {their_mb:.0f} MB"),
        (
            f"After {bounds.MANY:,} distinct requests, keys and tags",
            f"{many:.0f} MB",
            f"after {bounds.FEW:,}: {few:.0f} MB",
        ),
    ]
    version = subprocess.getoutput("PATH=$PATH:/usr/sbin nginx -v").rpartition("/")[2]
    return f"""
{table(("", "rehit", "Compared with"), rows)}

Each server has one core. wrk, with {load.CONNECTIONS} connections and the OpenAI SDK's headers, shares another with an upstream that
answers at once. Rates are medians of {ROUNDS} interleaved runs of {SECONDS} s. Hits repeat one request, except from SQLite, where they
are drawn uniformly with the memory tier off and the file in the page cache.

rehit runs with SQLite, metrics, client keys and an upstream key; the last row has no key settings and a memory tier of {bounds.MEMORY_TIER}.
nginx {version} keys `proxy_cache` on the path, credential and body, and stores no streams. Portkey {rivals.PORTKEY_VERSION} has its defaults
and stores nothing. LiteLLM {rivals.LITELLM_VERSION} is its Python proxy with the local cache.
"""
