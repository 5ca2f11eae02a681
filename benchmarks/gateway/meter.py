"""Runs loads against a server, and keeps their figures."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping

from benchmarks import load
from benchmarks.load import Load, Server

ROUNDS, SECONDS = 3, 2
KEYS = ("--client-keys", load.API_KEY, "--upstream-key", "sk-the-gateways-own")


class Meter:
    """Runs loads, and checks by the upstream's own count that hits were hits and misses were misses."""

    def __init__(self, upstream: Server) -> None:
        self.upstream = upstream
        self.runs: defaultdict[str, list[Load]] = defaultdict(list)

    def hits(self, name: str, server: Server, size: int = 1024, among: int = 1) -> None:
        for _ in range(2):
            load.post(server.url, load.request_body(0, size))
            time.sleep(0.05)
        before, cpu = load.requests_seen(self.upstream), server.cpu_seconds()
        run = load.wrk(server.url, SECONDS, size=size, among=among)
        if forwarded := load.requests_seen(self.upstream) - before - 1:
            raise RuntimeError(f"{name} forwarded {forwarded} of {run.requests} repeated requests")
        self._note(name, run, server, cpu)

    def misses(
        self, name: str, server: Server, connections: int = load.CONNECTIONS, headers: Mapping[str, str] = {}
    ) -> None:
        before, cpu = load.requests_seen(self.upstream), server.cpu_seconds()
        run = load.wrk(server.url, SECONDS, among=None, connections=connections, headers=headers)
        if load.requests_seen(self.upstream) - before < run.requests:
            raise RuntimeError(f"{name} answered new requests without the upstream")
        self._note(name, run, server, cpu)

    def median(self, name: str, figure: str = "per_second") -> float:
        return statistics.median(getattr(run, figure) for run in self.runs[name])

    def rates(self) -> dict[str, float]:
        return {name: self.median(name) for name in self.runs}

    def _note(self, name: str, run: Load, server: Server, cpu_before: float) -> None:
        self.runs[name].append(run)
        for _ in range(50):  # what it still has to do must not slow the next one
            if server.process.cpu_percent(0.1) < 15:
                break
        cost = (server.cpu_seconds() - cpu_before) / run.requests * 1e6
        print(
            f"{name:<20} {run.per_second:>9,.0f}/s {cost:>7.1f} µs of CPU  p50 {run.p50_ms} p99 {run.p99_ms} ms",
            flush=True,
        )
