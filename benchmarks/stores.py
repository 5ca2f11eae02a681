"""Hits through the gateway on Redis beside the embedded store, with and without encryption."""

import base64
import itertools
import os
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import Request, urlopen

from benchmarks import load
from benchmarks.report import table, verdict, write_section
from tests.stores.servers import Server, wait_for

ROUNDS = 5
ENTRIES = 500
FAULT_REQUESTS = 20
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


def seconds_until(condition: Callable[[], object]) -> float:
    began = time.perf_counter()
    wait_for(condition)
    return time.perf_counter() - began


def fault_rows() -> list[list[str]]:
    """With the default timeout, on two gateways."""
    numbers = itertools.count(1)
    env = {"REHIT_SECRET": secrets.token_hex(), "REHIT_ADMIN_TOKEN": "token"}
    with ExitStack() as stack:
        redis = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        upstream = stack.enter_context(load.instant_upstream())
        one, other = (
            stack.enter_context(load.rehit(upstream.url, "--store", redis.url, env=env)) for _ in "12"
        )

        def hits(number: int) -> bool:
            return "; hit" in load.post(one.url, load.request_body(number))["cache-status"]

        def mean_miss_ms() -> float:
            began = time.perf_counter()
            for number in itertools.islice(numbers, FAULT_REQUESTS):
                hits(number)
            return 1000 * (time.perf_counter() - began) / FAULT_REQUESTS

        def purge_ms() -> float:
            wait_for(lambda: hits(0))
            purge = Request(
                f"{other.url}/rehit/api/purge", b'{"all": true}', {"Authorization": "Bearer token"}
            )
            urlopen(purge).close()
            return 1000 * seconds_until(lambda: not hits(0))

        slowest = max(purge_ms() for _ in range(10))
        rows = [
            [
                "A purge reaches another memory tier, slowest of 10",
                f"{slowest:.0f} ms",
                f"≤ 1 s, {verdict(slowest <= 1000)}",
            ]
        ]
        healthy = mean_miss_ms()
        for name, fail, recover in (("frozen", redis.freeze, redis.thaw), ("down", redis.kill, redis.start)):
            fail()
            delay = mean_miss_ms() - healthy
            time.sleep(1.5)
            recover()
            resumed = seconds_until(partial(hits, next(numbers)))
            rows += [
                [
                    f"Redis {name}: mean delay added to the next {FAULT_REQUESTS} requests",
                    f"{delay:.1f} ms",
                    f"< 50 ms, {verdict(delay < 50)}",
                ],
                [
                    f"Redis {name}: hits resume after its return",
                    f"{resumed:.2f} s",
                    f"≤ 5 s, {verdict(resumed <= 5)}",
                ],
            ]
    return rows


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
    faults = table(["Two gateways, one request at a time", "Measured", "Target"], fault_rows())
    write_section("stores", "Redis and encryption", f"{figures}\n\n{method}\n\n{faults}")
