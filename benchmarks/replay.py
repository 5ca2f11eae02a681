"""How a replay grows with its file, and what `auto` and an open dashboard cost hits."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from benchmarks.load import CLIENT_CORE, instant_upstream, post, rehit, request_body, wrk
from benchmarks.report import table, verdict, write_section

SIZES, BODY_BYTES, CAPACITY = (100_000, 1_000_000), 1024, 5000
NUM_ENTRIES, ROUNDS, SECONDS = 1000, 7, 2
TOKEN = "benchmark-admin-token"


def write_requests(path: Path, count: int) -> None:
    weights = list(accumulate((rank + 1) ** -0.8 for rank in range(count // 2)))
    before, after = request_body(None, BODY_BYTES).split(b"#" * 12)
    with path.open("wb") as file:
        for number in random.Random(7).choices(range(len(weights)), cum_weights=weights, k=count):
            file.write(b"%s%012d%s\n" % (before, number, after))


def timed_replay(path: Path, count: int) -> tuple[float, float]:
    """The seconds, and the peak memory in MB."""
    flags = ["--capacity", str(CAPACITY), "--no-semantic", "--json"]
    command = [sys.executable, "-m", "rehit", "replay", path, *flags]
    began = time.perf_counter()
    with subprocess.Popen(
        command, cwd=path.parent, stdout=subprocess.PIPE, preexec_fn=_to_one_core
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["requests"] != count:
        raise RuntimeError("the replay failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1000


def _to_one_core() -> None:
    os.sched_setaffinity(0, {CLIENT_CORE})


def scaling() -> str:
    rows, times = [], []
    with tempfile.TemporaryDirectory() as folder:
        for count in SIZES:
            path = Path(folder) / "requests.jsonl"
            write_requests(path, count)
            seconds, megabytes = timed_replay(path, count)
            times.append(seconds)
            rows.append(
                (
                    f"{count:,}",
                    f"{path.stat().st_size / 1e6:,.0f} MB",
                    f"{seconds:.1f} s",
                    f"{megabytes:.0f} MB",
                )
            )
    ratio = times[1] / times[0]
    text = (
        f"Ten times the requests take {ratio:.1f} × the time; the target is at most 12 × ({verdict(ratio <= 12)}). "
        f"Each file holds 1 KB chat requests drawn at Zipf 0.8 from half as many questions. `rehit replay --capacity "
        f"{CAPACITY} --no-semantic` runs every policy and Belady's rule on all of it, on one core."
    )
    return f"{table(['Requests', 'File', 'Time', 'Peak memory'], rows)}\n\n{text}"


def hits() -> str:
    _to_one_core()  # so that the browser runs beside the load, and not beside the gateway
    rates = {"lru": [], "auto": []}
    env = {"REHIT_ADMIN_TOKEN": TOKEN}
    with (
        instant_upstream() as upstream,
        rehit(upstream.url, "--eviction", "lru", env=env) as lru,
        rehit(upstream.url, "--eviction", "auto", env=env) as auto,
        sync_playwright() as playwright,
    ):
        for gateway in (lru, auto):
            for number in range(NUM_ENTRIES):
                post(gateway.url, request_body(number))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        polls = []
        page.on(
            "response", lambda response: response.url.endswith("/stats") and polls.append(response.status)
        )
        for _ in range(ROUNDS):
            page.goto("about:blank")
            rates["lru"].append(wrk(lru.url, SECONDS, among=NUM_ENTRIES).per_second)
            page.goto(f"{auto.url}/rehit/#token={TOKEN}")
            page.get_by_text("Live").wait_for()
            rates["auto"].append(wrk(auto.url, SECONDS, among=NUM_ENTRIES).per_second)
    ratio = median(one / other for one, other in zip(rates["auto"], rates["lru"], strict=True))
    rows = [
        (name, f"{median(rates[policy]):,.0f}", f"{min(rates[policy]):,.0f} to {max(rates[policy]):,.0f}")
        for name, policy in (("LRU, no dashboard", "lru"), ("`auto`, dashboard open in Chromium", "auto"))
    ]
    text = (
        f"The median ratio is {ratio:.2f}; the target is at least 0.9 ({verdict(ratio >= 0.9)}). Each gateway has one "
        f"core and a SQLite store. wrk asks for {NUM_ENTRIES:,} stored 1 KB requests over 32 connections, in "
        f"{ROUNDS} alternating rounds of {SECONDS} s. Chromium shares wrk's core, and read the stats {polls.count(200)} times."
    )
    return f"{table(['Gateway', 'Hits a second', 'Range'], rows)}\n\n{text}"


def main() -> None:
    parts = ("### Replay's time and memory", scaling(), "### Hits with `auto` and the dashboard", hits())
    write_section("replay", "Replay and the dashboard", "\n\n".join(parts))
