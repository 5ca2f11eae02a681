"""The stores: Redis beside SQLite, encryption, faults, erasure, an idle gateway, and what the history costs."""

import base64
import itertools
import math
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

import psutil

from benchmarks import load
from benchmarks.report import at_least, at_most, run_in_parts, table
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


def faults() -> dict[str, float]:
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

        found = {"purge": max(purge_ms() for _ in range(10))}
        healthy = mean_miss_ms()
        for name, fail, recover in (("frozen", redis.freeze, redis.thaw), ("down", redis.kill, redis.start)):
            fail()
            found[f"{name}, delay"] = mean_miss_ms() - healthy
            time.sleep(1.5)
            recover()
            found[f"{name}, resumed"] = seconds_until(partial(is_hit, next(numbers)))
    return found


def history() -> float:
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
        return (time.process_time() - began) / (20 * len(askers)) / hit_seconds


def idle() -> float:
    """Commands a second that an idle gateway sends Redis."""
    with ExitStack() as stack:
        redis = stack.enter_context(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        upstream = stack.enter_context(load.instant_upstream())
        env = {"REHIT_SECRET": secrets.token_hex()}
        gateway = stack.enter_context(load.rehit(upstream.url, "--store", redis.url, env=env))
        load.post(gateway.url, load.request_body(0))
        time.sleep(4)
        before = redis.client.info("stats")["total_commands_processed"]
        time.sleep(IDLE_SECONDS)
        return (redis.client.info("stats")["total_commands_processed"] - before - 1) / IDLE_SECONDS


def erasure() -> dict[str, float]:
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
            seconds = time.perf_counter() - began
            written = psutil.Process().io_counters().write_chars - before
    return {"count": count, "size": size, "seconds": seconds, "written": written}


def conversation() -> float:
    """The disk space of an agent's 200 turns, over their 0.5 MB of text."""
    with tempfile.TemporaryDirectory() as folder, open_store(folder) as store:
        for number, request in enumerate(turns(200)):
            store.backing.put(entry(f"k{number}", bytes(1500), request=request))
        return sum(path.stat().st_size for path in Path(folder).iterdir()) / 500_000


def paired_ratio(figures: dict[Setup, list[float]], ours: Setup, baseline: Setup) -> float:
    return median(one / other for one, other in zip(figures[ours], figures[baseline], strict=True))


def hits() -> dict[str, float]:
    """Redis's latency over SQLite's in each mode, and each store's encrypted rate over its plain one."""
    latencies, rates = measure()
    for unit, figures in (("µs", latencies), ("hits a second", rates)):
        for (store, mode), rounds in figures.items():
            print(f"{store}, {mode}: {median(rounds):,.0f} {unit}")
    found = {mode: paired_ratio(latencies, ("Redis", mode), ("SQLite", mode)) for mode in (HOT, COLD)}
    return found | {store: paired_ratio(rates, (store, ENCRYPTED), (store, COLD)) for store in STORES}


def report(found: dict) -> str:
    ratios, outage, erased = found["hits"], found["faults"], found["erasure"]
    delay, resumed = (
        max(outage[f"{how}, {what}"] for how in ("frozen", "down")) for what in ("delay", "resumed")
    )
    at_most("A hot hit's latency on Redis ÷ on SQLite", ratios[HOT], 1.08)
    for store in STORES:
        at_least(f"Hits on {store}, encrypted ÷ plain", ratios[store], 0.85)
    at_most("Milliseconds until a purge reaches another gateway", outage["purge"], 1000, ".0f")
    at_most("Milliseconds added to a request while Redis is frozen or down", delay, 50)
    at_most("Seconds until hits resume", resumed, 5)
    at_most("The history's share of a hit's CPU time", found["history"], 0.05, ".1%")
    at_most("Commands a second from an idle gateway to Redis", found["idle"], 1)
    at_most("Disk for an agent's turns ÷ their text", found["conversation"], 15)
    rows = [
        (
            "A hit's latency on Redis against SQLite, memory tier on / off",
            f"{ratios[HOT]:.2f} × / {ratios[COLD]:.2f} ×",
        ),
        (
            "Hits a second encrypted against plain, SQLite / Redis, memory tier off",
            f"{ratios['SQLite']:.2f} × / {ratios['Redis']:.2f} ×",
        ),
        ("A purge reaches another gateway, slowest of 10", f"{outage['purge']:.0f} ms"),
        (f"Redis frozen or down: mean delay added to {FAULT_REQUESTS} requests, at worst", f"{delay:.1f} ms"),
        ("Hits resume after its return, at worst", f"{resumed:.2f} s"),
        ("Commands a second from an idle gateway to Redis", f"{found['idle']:.1f}"),
        (f"The history's share of a hit's CPU time, {TENANTS} tenants and tags", f"{found['history']:.1%}"),
        (
            f"Erasing {erased['count']} scattered entries of a {erased['size'] / 1e6:.0f} MB store",
            f"{erased['seconds'] * 1000:.0f} ms",
        ),
        ("Disk for an agent's 200 turns against their text", f"{found['conversation']:.1f} ×"),
    ]
    return f"""
{table(("", "Measured"), rows)}

In the first two rows, wrk asks at random for {ENTRIES} stored 1 KB requests, and ratios are medians of {ROUNDS} interleaved one-second rounds.
Redis is on loopback, so a network adds its round trip to each read that misses the memory tier.
"""


def main() -> None:
    parts = {part.__name__: part for part in (history, hits, faults, idle, erasure, conversation)}
    run_in_parts("stores", "Redis and encryption", parts, report)
