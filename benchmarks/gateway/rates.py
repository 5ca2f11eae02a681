"""Hits and misses a second."""

import time
from contextlib import ExitStack
from typing import Any

from benchmarks import load
from benchmarks.gateway import rivals
from benchmarks.gateway.large_store import MAX_BYTES, SERVICE, large_store, read_into_page_cache
from benchmarks.gateway.meter import KEYS, ROUNDS, Meter

SIZES = {"small": 100_000, "large": 1_000_000}
LARGE = 64_000  # nginx caches nothing under a key of 65,536 bytes


def hits() -> dict[str, float]:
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
    return meter.rates()


def sqlite_hits() -> dict[str, float]:
    folders = {name: large_store(size) for name, size in SIZES.items()}
    with ExitStack() as stack:
        upstream = stack.enter_context(load.instant_upstream())
        nginx = stack.enter_context(rivals.nginx_cache(upstream.url))
        flags = (*KEYS, "--service", SERVICE, "--max-size", MAX_BYTES, "--memory-size", 0)
        servers = {
            name: stack.enter_context(load.rehit(upstream.url, "--store", folder, *flags))
            for name, folder in folders.items()
        }
        meter = Meter(upstream)
        for _ in range(ROUNDS):
            meter.hits("nginx", nginx)
            for name, server in servers.items():
                read_into_page_cache(folders[name])
                meter.hits(name, server, among=SIZES[name])
    return meter.rates()


def misses() -> dict[str, Any]:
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
    delays = {
        f"{name}, delay": [
            meter.median(f"{name}, alone", part) - meter.median("direct, alone", part)
            for part in ("p50_ms", "p99_ms")
        ]
        for name in ("rehit", "nginx")
    }
    return meter.rates() | delays


def beside_litellm() -> dict[str, Any]:
    rivals.install_litellm()
    with ExitStack() as stack:
        upstream = stack.enter_context(load.instant_upstream())
        servers = {}
        for name, start in {"rehit": lambda url: load.rehit(url, *KEYS), "LiteLLM": rivals.litellm}.items():
            with start(upstream.url):  # so that neither's start pays for compiling or reading its files
                pass
            servers[name] = stack.enter_context(start(upstream.url))
        time.sleep(1)
        megabytes = [server.resident_mb() for server in servers.values()]
        meter = Meter(upstream)
        for _ in range(ROUNDS):
            for name, server in servers.items():
                meter.hits(f"{name}, hit", server)
                meter.misses(f"{name}, miss", server)
    starts = [server.start_seconds for server in servers.values()]
    return meter.rates() | {"megabytes": megabytes, "start": starts}
