"""Hits and misses a second."""

import time
from contextlib import ExitStack

from benchmarks import load
from benchmarks.gateway import rivals
from benchmarks.gateway.large_store import MAX_BYTES, SERVICE, large_store, read_into_page_cache
from benchmarks.gateway.meter import KEYS, ROUNDS, Meter, Results

SIZES = (100_000, 1_000_000)
LARGE = 64_000  # nginx caches nothing under a key of 65,536 bytes


def hits(results: Results) -> None:
    with (
        load.instant_upstream() as upstream,
        load.rehit(upstream.url, *KEYS) as rehit,
        load.rehit(upstream.url, *KEYS, "--verbose", "--record", "log.jsonl") as logging,
        rivals.nginx_cache(upstream.url) as nginx,
    ):
        meter = Meter(upstream)
        for _ in range(ROUNDS):
            for name, server in {"rehit": rehit, "nginx": nginx}.items():
                meter.hits(name, server)
                meter.hits(f"{name}, large", server, LARGE)
            meter.hits("rehit, logging", logging)
        time.sleep(0.5)
        if "the log leaves some out" in logging.log.read_text():
            raise RuntimeError("--record did not keep up with the hits")
    rate = meter.median
    results.rates("Hits a second, 1 KB", rate("rehit"), "nginx", rate("nginx"), 0.8)
    results.rates("Hits a second, 64 KB", rate("rehit, large"), "nginx", rate("nginx, large"), 5)
    results.rates(
        "Hits a second, 1 KB, with `--verbose` and `--record`",
        rate("rehit, logging"),
        "nginx",
        rate("nginx"),
        0.4,
    )


def sqlite_hits(results: Results) -> None:
    folders = {size: large_store(size) for size in SIZES}
    with ExitStack() as stack:
        upstream = stack.enter_context(load.instant_upstream())
        nginx = stack.enter_context(rivals.nginx_cache(upstream.url))
        flags = (*KEYS, "--service", SERVICE, "--max-size", MAX_BYTES, "--memory-size", 0)
        servers = {
            size: stack.enter_context(load.rehit(upstream.url, "--store", folder, *flags))
            for size, folder in folders.items()
        }
        meter = Meter(upstream)
        for _ in range(ROUNDS):
            meter.hits("nginx", nginx)
            for size, server in servers.items():
                read_into_page_cache(folders[size])
                meter.hits(str(size), server, among=size)
    small, large = (meter.median(str(size)) for size in SIZES)
    what = f"Hits a second among {SIZES[1]:,} in SQLite"
    results.rates(what, large, "nginx's 1 KB hit", meter.median("nginx"), 0.25)
    results.rates(what, large, f"{SIZES[0]:,} entries", small, 0.7)


def misses(results: Results) -> None:
    with (
        load.instant_upstream() as upstream,
        load.rehit(upstream.url, *KEYS) as rehit,
        rivals.nginx_cache(upstream.url) as nginx,
        rivals.portkey(upstream.url) as (portkey, headers),
    ):
        meter = Meter(upstream)
        load.wrk(portkey.url, 3, among=None, headers=headers)  # so that its code has been compiled
        for _ in range(ROUNDS):
            meter.misses("rehit", rehit)
            meter.misses("nginx", nginx)
            meter.misses("Portkey", portkey, headers=headers)
            meter.misses("rehit, alone", rehit, connections=1)
        meter.misses("nginx, alone", nginx, connections=1)
        meter.misses("direct, alone", upstream, connections=1)
    for peer, goal in (("nginx", 0.35), ("Portkey", 1)):
        results.rates("Misses a second", meter.median("rehit"), peer, meter.median(peer), goal)
    ours, theirs = (
        [
            meter.median(f"{name}, alone", part) - meter.median("direct, alone", part)
            for part in ("p50_ms", "p99_ms")
        ]
        for name in ("rehit", "nginx")
    )
    results.at_most("Delay added to a miss, p99 over p50", ours[1] / ours[0], 5)
    results.figures.append(
        [
            "Delay added to a miss, p50 / p99",
            "{:.2f} / {:.2f} ms".format(*ours),
            "nginx: {:.2f} / {:.2f} ms".format(*theirs),
        ]
    )


def beside_litellm(results: Results) -> None:
    rivals.install_litellm()
    with ExitStack() as stack:
        upstream = stack.enter_context(load.instant_upstream())
        servers = {}
        for name, start in {"rehit": lambda url: load.rehit(url, *KEYS), "LiteLLM": rivals.litellm}.items():
            with start(upstream.url):  # so that neither's start pays for compiling or reading its files
                pass
            servers[name] = stack.enter_context(start(upstream.url))
        time.sleep(1)
        our_mb, their_mb = (server.resident_mb() for server in servers.values())
        meter = Meter(upstream)
        for _ in range(ROUNDS):
            for name, server in servers.items():
                meter.hits(f"{name}, hit", server)
                meter.misses(f"{name}, miss", server)
    rate = meter.median
    results.rates("Hits a second, 1 KB", rate("rehit, hit"), "LiteLLM", rate("LiteLLM, hit"), 100)
    results.rates("Misses a second", rate("rehit, miss"), "LiteLLM", rate("LiteLLM, miss"), 25)
    ours, theirs = (server.start_seconds for server in servers.values())
    results.at_most("Memory at rest, against LiteLLM", our_mb / their_mb, 0.25)
    results.at_most("Time to start, against LiteLLM", ours / theirs, 0.1)
    results.figures.append(["Memory at rest", f"{our_mb:.0f} MB", f"LiteLLM: {their_mb:.0f} MB"])
    results.figures.append(["Time to start", f"{ours:.2f} s", f"LiteLLM: {theirs:.2f} s"])
