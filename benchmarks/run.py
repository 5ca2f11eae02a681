"""`rehit run`: a replayed call beside vcrpy, and its start beside the gateway's."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import load
from benchmarks.peers import peer_environment
from benchmarks.report import at_most, table, write_section

CALLS, ROUNDS = 100, 3
PEERS = ("vcrpy==10.0.0", "openai")

# Both sides run this program in one environment. The first call is left out, since it loads the SDK's models.
_PROGRAM = """
import contextlib, sys, time, openai
cassette = contextlib.nullcontext()
if sys.argv[1:]:
    import vcr
    match_on = ("method", "uri", "body")
    cassette = vcr.use_cassette("vcr.yaml", record_mode=sys.argv[1], match_on=match_on, filter_headers=["authorization"])
client = openai.OpenAI(max_retries=0)
def ask(number):
    client.chat.completions.create(model="m", messages=[{"role": "user", "content": f"{number} " + "word " * 200}])
with cassette:
    ask(0)
    started = time.perf_counter()
    for number in range(1, int(open("calls").read()) + 1):
        ask(number)
    print((time.perf_counter() - started) / number)
"""


def main() -> None:
    python, rehit = peer_environment("vcrpy", *PEERS) / "python", [sys.executable, "-m", "rehit", "run"]
    replay_ms = {}
    with load.instant_upstream() as upstream, tempfile.TemporaryDirectory() as name:
        env = os.environ | {"OPENAI_BASE_URL": f"{upstream.url}/v1", "OPENAI_API_KEY": "sk-bench"}
        for calls in (10, CALLS):
            folder = Path(name, str(calls))
            folder.mkdir()
            (folder / "program.py").write_text(_PROGRAM)
            (folder / "calls").write_text(str(calls))

            def ms(*command: object, folder: Path = folder) -> float:
                output = subprocess.check_output(
                    list(map(str, command)), cwd=folder, env=env, stderr=subprocess.DEVNULL
                )
                return 1000 * float(output)

            ms(*rehit, "--cassette", "tapes", "--", python, "program.py")
            ms(python, "program.py", "once")
            before = load.requests_seen(upstream)
            rounds = [
                (
                    ms(*rehit, "--cassette", "tapes", "--offline", "--", python, "program.py"),
                    ms(python, "program.py", "none"),
                )
                for _ in range(ROUNDS)
            ]
            if load.requests_seen(upstream) != before + 1:
                raise RuntimeError("a replay reached the upstream")
            replay_ms[calls] = [statistics.median(side) for side in zip(*rounds, strict=True)]
        starts = [
            (_seconds([*rehit, "--store", Path(name, "store"), "--", "true"]), _gateway_start(upstream.url))
            for _ in range(5)
        ]
    run_seconds, serve_seconds = (statistics.median(side) for side in zip(*starts, strict=True))
    for calls, (ours, theirs) in replay_ms.items():
        at_most(f"A replayed call among {calls} ÷ vcrpy", ours / theirs, 1)
    ratio = run_seconds / serve_seconds
    at_most(f"rehit run -- true, {run_seconds:.2f} s ÷ the gateway's start, {serve_seconds:.2f} s", ratio, 2)
    rows = [[f"A cassette of {calls}", *(f"{t:.2f} ms" for t in times)] for calls, times in replay_ms.items()]
    write_section(
        "run",
        "`rehit run` and cassettes",
        f"""
{table(["A replayed call", "rehit", PEERS[0].replace("==", " ")], rows)}

Both replay the same 1 KB requests through the OpenAI SDK, matching on the body. Times are medians of {ROUNDS} runs; they leave out
vcrpy's loading of its cassette and include rehit's reading of each file. `rehit run -- true` takes {ratio:.2f} × the gateway's start.
""",
    )


def _seconds(command: list[object]) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def _gateway_start(upstream: str) -> float:
    with load.rehit(upstream) as server:
        return server.start_seconds
