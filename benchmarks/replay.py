"""How a replay grows with its file, how well it finds the causes of misses, and what the dashboard costs."""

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

from benchmarks import planted_causes
from benchmarks.load import CLIENT_CORE, instant_upstream, post, rehit, request_body, wrk
from benchmarks.report import at_least, at_most, check, run_in_parts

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


def scaling() -> list[tuple[float, float]]:
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for count in SIZES:
            write_requests(path := Path(folder) / "requests.jsonl", count)
            runs.append(timed_replay(path, count))
    return runs


def causes() -> dict:
    found, real = planted_causes.measure()
    ranked = [cause.kind for cause in found.causes]
    return {"ranked": ranked, "before": found.hit_rate, "predicted": found.hit_rate_if_fixed, "real": real}


def dashboard() -> float:
    """The hit rate with `auto` and an open dashboard, over that with LRU and none."""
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
    print(f"Hits a second: {rates}. The dashboard read the stats {polls.count(200)} times.")
    return median(one / other for one, other in zip(rates["auto"], rates["lru"], strict=True))


def report(found: dict) -> str:
    (few_seconds, few_mb), (many_seconds, many_mb) = found["scaling"]
    ranked, before, predicted, real = (
        found["causes"][name] for name in ("ranked", "before", "predicted", "real")
    )
    in_order = ranked == planted_causes.PLANTED
    at_most("Replay's time on ten times the requests", many_seconds / few_seconds, 12)
    check("Causes of misses, as ranked", ranked, str(planted_causes.PLANTED), in_order)
    at_most("Predicted against real hit rate, after the fixes", abs(predicted - real), 0.03, ".1%")
    at_least("Hits with auto and the dashboard ÷ with LRU and none", found["dashboard"], 0.9)
    return f"""
On a generated log with five planted causes of misses and {before:.1%} hits, `rehit replay` ranks the causes in the {"right" if in_order else "wrong"} order.
It predicts {predicted:.1%} hits after its fixes, and a real pipeline with those fixes gets {real:.1%}.

With `--eviction auto` and the dashboard open in Chromium, the gateway serves {found["dashboard"]:.2f} × the hits a second that it does with LRU
and no dashboard (the median of {ROUNDS} alternating rounds over {NUM_ENTRIES:,} stored requests).

### Replay's time and memory

{SIZES[0]:,} requests take {few_seconds:.1f} s and {few_mb:.0f} MB, and {SIZES[1]:,} take {many_seconds:.1f} s and {many_mb:.0f} MB. They are 1 KB chats, drawn
at Zipf 0.8 from half as many questions. `rehit replay --capacity {CAPACITY} --no-semantic` runs every policy on one core.
"""


def main() -> None:
    parts = {part.__name__: part for part in (causes, scaling, dashboard)}
    run_in_parts("replay", "Replay and the dashboard", parts, report)
