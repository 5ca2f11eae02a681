"""The stores: Redis beside SQLite, encryption, faults, erasure, an idle gateway, and what the history costs.

`make bench ARGS="stores PART…"` prints only those parts (hits, faults, costs), and leaves the page alone.
"""

import base64
import itertools
import math
import os
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import Request, urlopen

import psutil

from benchmarks import load
from benchmarks.report import table, verdict, write_section
from rehit.core.counters import Event
from rehit.core.entry import Scope, Selector
from rehit.core.prices import Usage
from rehit.stores.factory import open_store
from tests.stores.helpers import entry, sized
from tests.stores.servers import Server, wait_for
from tests.stores.test_parts import turns

ROUNDS = 5
ENTRIES = 500
FAULT_REQUESTS = 20
TENANTS = 100
IDLE_SECONDS = 8
ERASURE_ENTRIES = 100_000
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

        def is_hit(number: int) -> bool:
            return "; hit" in load.post(one.url, load.request_body(number))["cache-status"]

        def mean_miss_ms() -> float:
            began = time.perf_counter()
            for number in itertools.islice(numbers, FAULT_REQUESTS):
                is_hit(number)
            return 1000 * (time.perf_counter() - began) / FAULT_REQUESTS

        def purge_ms() -> float:
            wait_for(lambda: is_hit(0))
            purge = Request(
                f"{other.url}/rehit/api/purge", b'{"all": true}', {"Authorization": "Bearer token"}
            )
            urlopen(purge).close()
            return 1000 * seconds_until(lambda: not is_hit(0))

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
            resumed = seconds_until(partial(is_hit, next(numbers)))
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


def history_row() -> list[str]:
    """The CPU time of recording, adding up and saving hits, against all that a gateway spends on a hit."""
    with load.instant_upstream() as upstream, load.rehit(upstream.url) as gateway:
        load.wrk(gateway.url, 1)
        before = gateway.cpu_seconds()
        sent = load.wrk(gateway.url, 3)
        hit_seconds = (gateway.cpu_seconds() - before) / sent.requests
    scopes = [Scope(tenant=f"tenant {number}", tags=(f"tag {number}",)) for number in range(TENANTS)]
    usages = [Usage(input=200 + number, output=80) for number in range(TENANTS * 5)]
    askers = list(zip(itertools.cycle(scopes), usages)) * 40  # as many as wait for one save
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        record, began = store.counters.events.append, time.process_time()
        for _ in range(20):
            for scope, usage in askers:
                record((Event.HIT, "answer", "gpt-4o-mini", "gpt-4o-mini", scope, usage, math.inf, 1))
            store.history.save()
        share = (time.process_time() - began) / (20 * len(askers)) / hit_seconds
    what = f"The history's share of a hit's CPU time, with {TENANTS} tenants and tags"
    return [what, f"{share:.1%}", f"≤ 5%, {verdict(share <= 0.05)}"]


def idle_row() -> list[str]:
    with ExitStack() as stack:
        redis = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        upstream = stack.enter_context(load.instant_upstream())
        env = {"REHIT_SECRET": secrets.token_hex()}
        gateway = stack.enter_context(load.rehit(upstream.url, "--store", redis.url, env=env))
        load.post(gateway.url, load.request_body(0))
        time.sleep(4)
        before = redis.client.info("stats")["total_commands_processed"]
        time.sleep(IDLE_SECONDS)
        rate = (redis.client.info("stats")["total_commands_processed"] - before - 1) / IDLE_SECONDS
    return ["Commands a second that an idle gateway sends Redis", f"{rate:.1f}", f"≤ 1, {verdict(rate <= 1)}"]


def erasure_row() -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        with open_store(folder) as store:
            for start in range(0, ERASURE_ENTRIES, 1000):
                leaver = start + 500 if start % (ERASURE_ENTRIES // 25) == 0 else None
                numbers = range(start, start + 1000)
                store.backing.put_many([sized(f"k{n}", 2000, tenant="ab"[n == leaver]) for n in numbers])
        size = (Path(folder) / "cache.sqlite").stat().st_size
        with open_store(folder) as store:
            before, began = psutil.Process().io_counters().write_chars, time.perf_counter()
            (count,) = store.purge(Selector(tenant="b")).values()
            seconds, written = (
                time.perf_counter() - began,
                psutil.Process().io_counters().write_chars - before,
            )
    what = f"Erasing {count} scattered entries of a {size / 1e6:.0f} MB store"
    return [what, f"{seconds * 1000:.0f} ms, {written / 1e6:.1f} MB written", ""]


def conversation_row() -> list[str]:
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        for number, request in enumerate(turns(200)):
            store.backing.put(entry(f"k{number}", bytes(1500), request=request))
        ratio = sum(path.stat().st_size for path in Path(folder).iterdir()) / 500_000
    what = "Disk for an agent's 200 turns, over their 0.5 MB of text"
    return [what, f"{ratio:.1f} ×", f"≤ 15 ×, {verdict(ratio <= 15)}"]


def costs() -> str:
    return table(["", "Measured", "Target"], [history_row(), idle_row(), erasure_row(), conversation_row()])


def faults() -> str:
    return table(["Two gateways, one request at a time", "Measured", "Target"], fault_rows())


def paired_ratio(figures: dict[Setup, list[float]], ours: Setup, baseline: Setup) -> float:
    return median(one / other for one, other in zip(figures[ours], figures[baseline], strict=True))


def hits() -> str:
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
    return f"{figures}\n\n{method}"


def main() -> None:
    parts = {"hits": hits, "faults": faults, "costs": costs}
    if chosen := sys.argv[1:]:
        print(*(parts[name]() for name in chosen), sep="\n\n")
    else:
        write_section("stores", "Redis and encryption", "\n\n".join(part() for part in parts.values()))
