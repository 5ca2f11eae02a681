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
from functools import cache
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
local template = "%(request)s"
local before, after = string.match(template, "(.*)%(mark)s(.*)")
local number, answered = %(first)d, 0
math.randomseed(%(seed)d)
function request()
  number = %(next)s
  local digits = string.format("%%012d", number)
  return (%(headers_vary)s and string.gsub(before, "%(mark)s", digits) or before) .. digits .. after
end
if %(is_constant)s then
  local text = request()
  request = function() return text end
end
if %(count)d > 0 then
  function response()
    answered = answered + 1
    if answered == %(count)d then os.exit(0) end
  end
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
    log: Path

    def resident_mb(self) -> float:
        family = [self.process, *self.process.children(recursive=True)]
        return sum(member.memory_info().rss for member in family) / 1e6

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])


def request_body(number: int | None, size: int = 1024) -> bytes:
    """A chat request of exactly `size` bytes. Each number makes a different one."""

    def with_context(text: str) -> bytes:
        question = f"Question {_NUMBER if number is None else f'{number:012d}'}"
        messages = [{"role": "system", "content": text}, {"role": "user", "content": question}]
        return json.dumps({"model": ANSWER["model"], "messages": messages}).encode()

    return with_context(("Some context. " * size)[: size - len(with_context(""))])


@cache
def sdk_headers() -> dict[str, str]:
    """What the installed OpenAI SDK sends with a chat request, in its order, less the host and the length."""
    import httpx2
    import openai

    sent: list[httpx2.Request] = []
    transport = httpx2.MockTransport(
        lambda request: sent.append(request) or httpx2.Response(200, json=ANSWER)
    )
    client = openai.OpenAI(
        api_key=API_KEY, base_url="http://sdk.test", http_client=httpx2.Client(transport=transport)
    )
    client.chat.completions.create(model="m", messages=[])
    headers = {name.decode(): value.decode() for name, value in sent[0].headers.raw}
    return {name: value for name, value in headers.items() if name not in ("Host", "Content-Length")}


def raw_request(body: bytes, headers: Mapping[str, str] = {}, path: str = CHAT) -> bytes:
    fields = {"Host": "127.0.0.1", **sdk_headers(), **headers, "Content-Length": len(body)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def post(url: str, body: bytes, headers: Mapping[str, str] = {}) -> Mapping[str, str]:
    request = urllib.request.Request(url + CHAT, body, {**sdk_headers(), **headers})
    with urllib.request.urlopen(request, timeout=120) as reply:
        reply.read()
        return {name.lower(): value for name, value in reply.headers.items()}


def wrk(
    url: str,
    seconds: int,
    *,
    among: int | None = 1,
    size: int = 1024,
    connections: int = CONNECTIONS,
    headers: Mapping[str, str] = {},
) -> Load:
    """Requests drawn at random among the first `among`; with None, each is one never sent before."""
    output = _run_wrk(url, seconds, among, size, connections, headers)
    requests, microseconds, p50, p99, errors = map(int, output.rpartition("result")[2].split())
    if errors or not requests:
        raise RuntimeError(f"{errors} of {requests} requests to {url} failed")
    return Load(requests, requests / microseconds * 1e6, p50 / 1000, p99 / 1000)


def send_distinct(url: str, count: int) -> None:
    """Sends `count` new requests, each with an API key and a tag of its own."""
    headers = {"Authorization": f"Bearer sk-{_NUMBER}", "Rehit-Tags": f"tag-{_NUMBER}"}
    _run_wrk(url, 3600, None, 1024, CONNECTIONS, headers, count)


def _run_wrk(
    url: str,
    seconds: int,
    among: int | None,
    size: int,
    connections: int,
    headers: Mapping[str, str],
    count: int = 0,
) -> str:
    unique = time.time_ns() // 1000 % 10**11 + 10**11
    script = _SCRIPT % {
        "request": json.dumps(raw_request(request_body(None, size), headers).decode())[1:-1],
        "mark": _NUMBER,
        "first": unique,
        "seed": unique % 2**31,
        "next": "number + 1" if among is None else f"math.random(0, {among - 1})",
        "headers_vary": str(any(_NUMBER in value for value in headers.values())).lower(),
        "is_constant": str(among == 1).lower(),
        "count": count,
    }
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        file.write(script)
        file.flush()
        command = f"taskset -c {CLIENT_CORE} wrk -t1 -c{connections} -d{seconds}s --timeout 60s -s".split()
        return subprocess.check_output([*command, file.name, url + CHAT], text=True)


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
            yield Server(url, psutil.Process(process.pid), time.perf_counter() - began, Path(log.name))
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
            events {{ worker_connections 4096; }} worker_rlimit_nofile 8192;
            http {{
                access_log off; keepalive_requests 100000000; client_body_buffer_size 128k;
                {" ".join(f"{kind}_temp_path FOLDER/{kind};" for kind in kinds)}
                {http}
                server {{
                    listen 127.0.0.1:{port} backlog=4096;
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
