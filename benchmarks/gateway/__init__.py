"""The gateway beside nginx's `proxy_cache` and the LiteLLM proxy."""

import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks import load
from benchmarks.gateway import rivals
from benchmarks.gateway.large_store import MAX_BYTES, SERVICE, large_store, read_into_page_cache
from benchmarks.load import Load, Server
from benchmarks.report import table, verdict, write_section

ROUNDS, SECONDS = 3, 2
SIZES = (100_000, 1_000_000)
LARGE = 64_000  # nginx caches nothing under a key of 65,536 bytes


class Meter:
    """Runs loads, and checks by the upstream's own count that hits were hits and misses were misses."""

    def __init__(self, upstream: Server) -> None:
        self.upstream = upstream
        self.runs: defaultdict[tuple[str, str], list[Load]] = defaultdict(list)

    def hits(self, name: str, case: str, server: Server, size: int = 1024, among: int = 1) -> None:
        for _ in range(2):
            load.post(server.url, load.request_body(0, size))
            time.sleep(0.05)
        before = load.requests_seen(self.upstream)
        run = load.wrk(server.url, SECONDS, size=size, among=among)
        if forwarded := load.requests_seen(self.upstream) - before - 1:
            raise NotCachingError(f"{name} forwarded {forwarded} of {run.requests} repeated requests")
        self._note(name, case, run, server)

    def misses(self, name: str, case: str, server: Server, connections: int = load.CONNECTIONS) -> None:
        before = load.requests_seen(self.upstream)
        run = load.wrk(server.url, SECONDS, among=None, connections=connections)
        if load.requests_seen(self.upstream) - before < run.requests:
            raise RuntimeError(f"{name} answered new requests without the upstream")
        self._note(name, case, run, server)

    def median(self, name: str, case: str, figure: str = "per_second") -> float:
        return statistics.median(getattr(run, figure) for run in self.runs[name, case])

    def _note(self, name: str, case: str, run: Load, server: Server) -> None:
        self.runs[name, case].append(run)
        print(f"{name:<14} {case:<12} {run.per_second:>9,.0f}/s  p50 {run.p50_ms} ms", flush=True)
        for _ in range(50):  # what it still has to do must not slow the next one
            if server.process.cpu_percent(0.1) < 15:
                break


class NotCachingError(RuntimeError):
    pass


def main() -> None:
    rivals.install_litellm()
    folders = {size: large_store(size) for size in SIZES}
    with ExitStack() as stack:
        upstream = stack.enter_context(load.instant_upstream())
        meter = Meter(upstream)
        starters = {"rehit": load.rehit, "nginx": rivals.nginx_cache, "LiteLLM": rivals.litellm}
        servers = {}
        for name, start in starters.items():
            with start(upstream.url):  # so that neither's start pays for compiling or reading its files
                pass
            servers[name] = stack.enter_context(start(upstream.url))
        time.sleep(1)
        memory = {name: server.resident_mb() for name, server in servers.items()}
        flags = ("--service", SERVICE, "--max-size", MAX_BYTES, "--memory-size", 0)
        on_disk = {
            size: stack.enter_context(load.rehit(upstream.url, "--store", folder, *flags))
            for size, folder in folders.items()
        }
        for _ in range(ROUNDS):
            for name, server in servers.items():
                meter.hits(name, "hit", server)
                meter.hits(name, "large hit", server, LARGE)
            for size, server in on_disk.items():
                read_into_page_cache(folders[size])
                meter.hits("rehit", str(size), server, among=size)
            for name, server in servers.items():
                meter.misses(name, "miss", server)
        for name, server in {"direct": upstream, **servers}.items():
            meter.misses(name, "lone miss", server, connections=1)
        rust = _rust_first(meter)
    write_section("gateway", "The gateway", _report(meter, servers, memory, rust))


def _rust_first(meter: Meter) -> str:
    try:
        with rivals.litellm(meter.upstream.url, rust_first=True) as server:
            path = load.post(server.url, load.request_body(0)).get("x-litellm-gateway")
            if path != "rust":
                said = f"`x-litellm-gateway: {path}`" if path else "no `x-litellm-gateway` header"
                return f"it did not take these requests with caching on (replies had {said})"
            meter.hits("Rust", "hit", server)
            meter.misses("Rust", "miss", server)
    except NotCachingError:
        return "it answered these requests without caching them"
    except RuntimeError:
        return "it did not run"
    return f"it served {meter.median('Rust', 'hit'):,.0f} hits and {meter.median('Rust', 'miss'):,.0f} misses a second"


def _report(meter: Meter, servers: dict[str, Server], memory: dict[str, float], rust: str) -> str:
    rate = meter.median
    small, large = map(str, SIZES)

    def added(name: str, figure: str) -> float:
        return rate(name, "lone miss", figure) - rate("direct", "lone miss", figure)

    def rates(case: str) -> list[str]:
        return [f"{rate(name, case):,.0f}" if meter.runs[name, case] else "" for name in servers]

    figures = [
        ["Hits a second, 1 KB request", *rates("hit")],
        ["Hits a second, 64 KB request", *rates("large hit")],
        *([f"Hits a second from SQLite, {size:,} entries", *rates(str(size))] for size in SIZES),
        ["Misses a second", *rates("miss")],
        [
            "Delay added to a miss, p50 / p99",
            *(f"{added(n, 'p50_ms'):.2f} / {added(n, 'p99_ms'):.2f} ms" for n in servers),
        ],
        ["Memory at rest", *(f"{memory[name]:.0f} MB" for name in servers)],
        ["Time to start", *(f"{server.start_seconds:.2f} s" for server in servers.values())],
    ]
    at_least = [
        ("Hit, 1 KB, against nginx", rate("rehit", "hit") / rate("nginx", "hit"), 0.3),
        ("Hit, 1 KB, against LiteLLM", rate("rehit", "hit") / rate("LiteLLM", "hit"), 100),
        ("Hit, 64 KB, against nginx", rate("rehit", "large hit") / rate("nginx", "large hit"), 2),
        (
            "Hit among 1,000,000 in SQLite, against nginx's 1 KB hit",
            rate("rehit", large) / rate("nginx", "hit"),
            0.15,
        ),
        ("The same, against 100,000 entries", rate("rehit", large) / rate("rehit", small), 0.7),
        ("Miss, against LiteLLM", rate("rehit", "miss") / rate("LiteLLM", "miss"), 25),
    ]
    at_most = [
        ("Memory at rest, against LiteLLM", memory["rehit"] / memory["LiteLLM"], 0.25),
        (
            "Time to start, against LiteLLM",
            servers["rehit"].start_seconds / servers["LiteLLM"].start_seconds,
            0.1,
        ),
    ]
    targets = [
        [what, f"≥ {goal} ×", f"{ratio:.3g} ×", verdict(ratio >= goal)] for what, ratio, goal in at_least
    ]
    targets += [
        [what, f"≤ {goal} ×", f"{ratio:.3g} ×", verdict(ratio <= goal)] for what, ratio, goal in at_most
    ]
    version = subprocess.getoutput("PATH=$PATH:/usr/sbin nginx -v").rpartition("/")[2]
    return f"""
{table(["", "Target", "Measured", ""], targets)}

{table(["", "rehit", f"nginx {version}", f"LiteLLM {rivals.LITELLM_VERSION}"], figures)}

Each server has one core. wrk, with {load.CONNECTIONS} connections, shares another with an upstream that answers at once.
Rates are medians of {ROUNDS} interleaved runs of {SECONDS} s, and the upstream's own count confirms that hits were hits and misses were misses.
rehit has its default settings, with SQLite and metrics on. nginx keys `proxy_cache` on the path, the credential and the body.
LiteLLM is its Python proxy with the local cache, and with telemetry and its remote price list off.
With its Rust fast path switched on (`LITELLM_RUST_FIRST`), {rust}.

The SQLite rows draw requests uniformly with the memory tier off, from a file that is in the page cache.
The added delay is that of one connection, less the upstream's own. Time to start runs from the command to the first healthy reply.
"""
