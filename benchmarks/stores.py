"""Hits through the gateway on Redis beside the embedded store, with and without encryption."""

import base64
import os
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks import load
from benchmarks.report import table, verdict, write_section
from tests.stores.servers import Server

ROUNDS = 5
ENTRIES = 500
HOT, COLD, ENCRYPTED = "memory tier", "no memory tier", "no memory tier, encrypted"
STORES = ("SQLite", "Redis")

Setup = tuple[str, str]


@contextmanager
def filled_gateways(upstream: load.Server) -> Iterator[dict[Setup, load.Server]]:
    with ExitStack() as stack:
        redis = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        os.sched_setaffinity(redis.process.pid, {load.CLIENT_CORE})
        gateways = {}
        for store in STORES:
            for number, mode in enumerate((HOT, COLD, ENCRYPTED)):
                flags = [] if store == "SQLite" else ["--store", f"{redis.url}/{number}?timeout=5s"]
                flags += [] if mode == HOT else ["--memory-size", "0"]
                key = base64.urlsafe_b64encode(os.urandom(32)).decode() if mode == ENCRYPTED else ""
                env = {"REHIT_SECRET": secrets.token_hex(), "REHIT_ENCRYPTION_KEY": key}
                gateway = gateways[store, mode] = stack.enter_context(
                    load.rehit(upstream.url, *flags, env=env)
                )
                for question in range(ENTRIES):
                    load.post(gateway.url, load.request_body(question))
        yield gateways


def measure() -> tuple[dict[Setup, list[float]], dict[Setup, list[float]]]:
    """Each round's median latency in µs on one connection, and its hits a second on many."""
    latencies: dict[Setup, list[float]] = defaultdict(list)
    rates: dict[Setup, list[float]] = defaultdict(list)
    with load.instant_upstream() as upstream, filled_gateways(upstream) as gateways:
        seen = load.requests_seen(upstream)
        for number in range(ROUNDS):
            order = 1 if number % 2 else -1
            for setup in [(store, mode) for mode in (HOT, COLD) for store in STORES][::order]:
                latencies[setup].append(
                    1000 * load.wrk(gateways[setup].url, 1, among=ENTRIES, connections=1).p50_ms
                )
            for setup in [(store, mode) for store in STORES for mode in (COLD, ENCRYPTED)][::order]:
                rates[setup].append(load.wrk(gateways[setup].url, 1, among=ENTRIES).per_second)
        if missed := load.requests_seen(upstream) - seen - 1:
            raise RuntimeError(f"{missed} requests were not hits")
    return latencies, rates


def paired_ratio(figures: dict[Setup, list[float]], ours: Setup, baseline: Setup) -> float:
    return median(one / other for one, other in zip(figures[ours], figures[baseline], strict=True))


def main() -> None:
    latencies, rates = measure()

    def latency_row(name: str, mode: str, most: float | None) -> list[str]:
        ratio = paired_ratio(latencies, ("Redis", mode), ("SQLite", mode))
        redis, sqlite = (median(latencies[store, mode]) for store in ("Redis", "SQLite"))
        target = f"≤ {most} ×, {verdict(ratio <= most)}" if most else ""
        return [name, f"{redis:.0f} µs", f"SQLite, {sqlite:.0f} µs", f"{ratio:.2f} ×", target]

    def rate_row(store: str) -> list[str]:
        ratio = paired_ratio(rates, (store, ENCRYPTED), (store, COLD))
        encrypted, plain = (median(rates[store, mode]) for mode in (ENCRYPTED, COLD))
        figures = [f"{encrypted:,.0f} hits/s", f"not encrypted, {plain:,.0f} hits/s", f"{ratio:.2f} ×"]
        return [f"Encrypted {store}, memory tier off", *figures, f"≥ 0.85 ×, {verdict(ratio >= 0.85)}"]

    rows = [
        latency_row("Hot hit on Redis, memory tier on", HOT, 1.08),
        latency_row("Cold read from Redis, memory tier off", COLD, None),
        *map(rate_row, STORES),
    ]
    method = (
        f"Each gateway holds {ENTRIES} answers to 1 KB chat requests, which wrk asks for at random; the "
        "upstream confirms that none missed. The gateways share one core, and wrk and Redis another, on "
        "loopback, so a cold read over a network adds its round trip. Latency is the median on one "
        f"connection; hits per second are on {load.CONNECTIONS}. Figures are medians of {ROUNDS} "
        "interleaved one-second rounds, and ratios are taken within a round."
    )
    figures = table(["", "Measured", "Beside", "Ratio", "Target"], rows)
    write_section("stores", "Redis and encryption", f"{figures}\n\n{method}")
