"""Load from wrk on one core, against a server on another, all on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CONNECTIONS = 32
CHAT = "/v1/chat/completions"
API_KEY = "sk-benchmark-key"
SERVER_CORE, CLIENT_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": "gpt-4o-mini",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "word " * 80}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 200, "completion_tokens": 80, "total_tokens": 280},
}

_NUMBER = "#" * 12
_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer %(key)s"
wrk.body = [==[%(body)s]==]
local before, after, number
function init()
  before, after = string.match(wrk.format(), "(.*)%(mark)s(.*)")
  number = %(first)d
  math.randomseed(%(seed)d)
end
function request()
  number = %(next)s
  return before .. string.format("%%012d", number) .. after
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("result %%d %%d %%d %%d %%d", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status))
end
"""


class Load(NamedTuple):
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


class Server(NamedTuple):
    url: str
    process: psutil.Process
    start_seconds: float

    def resident_mb(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(member.memory_info().rss for member in family) / 1e6


def request_body(number: int | None, size: int = 1024) -> bytes:
    """A chat request of exactly `size` bytes. Each number makes a different one."""

    def with_context(text: str) -> bytes:
        question = f"Question {_NUMBER if number is None else f'{number:012d}'}"
        messages = [{"role": "system", "content": text}, {"role": "user", "content": question}]
        return json.dumps({"model": ANSWER["model"], "messages": messages}).encode()

    return with_context(("Some context. " * size)[: size - len(with_context(""))])


def post(url: str, body: bytes) -> Mapping[str, str]:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    with urllib.request.urlopen(urllib.request.Request(url + CHAT, body, headers), timeout=120) as reply:
        reply.read()
        return {name.lower(): value for name, value in reply.headers.items()}


def wrk(
    url: str, seconds: int, *, among: int | None = 1, size: int = 1024, connections: int = CONNECTIONS
) -> Load:
    """Requests drawn at random among the first `among`; with None, each is one never sent before."""
    unique = time.time_ns() // 1000 % 10**11 + 10**11
    script = _SCRIPT % {
        "key": API_KEY,
        "body": request_body(None, size).decode(),
        "mark": _NUMBER,
        "first": unique,
        "seed": unique % 2**31,
        "next": "number + 1" if among is None else f"math.random(0, {among - 1})",
    }
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout",
            "60s",
            "-s",
            file.name,
            url + CHAT,
        ]
        output = subprocess.check_output(["taskset", "-c", str(CLIENT_CORE), *command], text=True)
    requests, microseconds, p50, p99, errors = map(int, output.rpartition("result")[2].split())
    if errors or not requests:
        raise RuntimeError(f"{errors} of {requests} requests to {url} failed")
    return Load(requests, requests / microseconds * 1e6, p50 / 1000, p99 / 1000)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(
    command: Sequence[object], port: int, health: str, env: Mapping[str, str] = {}, core: int = SERVER_CORE
) -> Iterator[Server]:
    """Its start time runs from the command to the first 200 on `health`."""
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            cwd=folder,
            env={**os.environ, **env},
            stdout=log,
            stderr=log,
        )
        try:
            while not _answers(url + health):
                if process.poll() is not None or time.perf_counter() > began + 300:
                    raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.005)
            yield Server(url, psutil.Process(process.pid), time.perf_counter() - began)
        finally:
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def rehit(upstream: str, *flags: object, env: Mapping[str, str] = {}) -> Iterator[Server]:
    """On an empty store, unless the flags name one."""
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "rehit",
        "serve",
        "--upstream",
        upstream,
        "--port",
        port,
        "--store",
        "store",
    ]
    with running([*command, *flags], port, "/rehit/health", env) as server:
        yield server


@contextmanager
def nginx(http: str, location: str, core: int = SERVER_CORE) -> Iterator[Server]:
    """One process, no access log. In the two pieces of configuration, FOLDER is a folder of its own."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        configuration = f"""
            daemon off; master_process off; pid FOLDER/pid; error_log stderr;
            {"user root;" if os.geteuid() == 0 else ""}
            events {{ worker_connections 4096; }}
            http {{
                access_log off; keepalive_requests 100000000; client_body_buffer_size 128k;
                {" ".join(f"{kind}_temp_path FOLDER/{kind};" for kind in kinds)}
                {http}
                server {{
                    listen 127.0.0.1:{port};
                    location = /status {{ stub_status; }}
                    location / {{ {location} }}
                }}
            }}
        """
        path = Path(folder) / "nginx.conf"
        path.write_text(configuration.replace("FOLDER", folder))
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with running([program, "-e", "stderr", "-c", path], port, "/status", core=core) as server:
            yield server


@contextmanager
def instant_upstream() -> Iterator[Server]:
    """Gives every request the same answer at once, from the client's core."""
    with nginx(
        "", f"default_type application/json; return 200 '{json.dumps(ANSWER)}';", CLIENT_CORE
    ) as server:
        yield server


def requests_seen(server: Server) -> int:
    """By an nginx, this look included."""
    with urllib.request.urlopen(f"{server.url}/status") as reply:
        return int(reply.read().splitlines()[2].split()[2])
