"""What many streams, large requests and endless variety cost the gateway."""

import asyncio
import base64
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AbstractContextManager
from urllib.parse import urlsplit

import uvloop

from benchmarks import load
from benchmarks.gateway import rivals
from benchmarks.gateway.meter import KEYS, ROUNDS
from benchmarks.gateway.upstream import CHUNKS, DIMENSIONS, INPUTS
from benchmarks.load import Server
from benchmarks.report import ROOT

STREAMS = 1000
IMAGE_BYTES = 20_000_000
MEMORY_TIER = "8MB"  # full well before the first reading
FEW, MANY = 20_000, 200_000


def streams() -> dict[str, float]:
    with (
        _scripted_upstream() as upstream,
        load.rehit(upstream.url, *KEYS) as rehit,
        rivals.nginx_relay(upstream.url) as nginx,
    ):
        servers = {"rehit": rehit, "nginx": nginx}
        return {name: uvloop.run(_chunks_per_cpu_second(server)) for name, server in servers.items()}


def stalls() -> dict[str, list[float]]:
    """For each large request, the medians of a hit's longest wait and of that request's own time."""
    found = {}
    cases = {
        f"a {IMAGE_BYTES // 10**6} MB image": (load.CHAT, _image_request),
        f"{INPUTS:,} embeddings of {DIMENSIONS:,} floats": ("/v1/embeddings", _batch_request),
    }
    with _scripted_upstream() as upstream, load.rehit(upstream.url, *KEYS) as rehit:
        for name, (path, make_body) in cases.items():
            tries = [_longest_wait(rehit, path, make_body()) for _ in range(ROUNDS)]
            print(name, *(f"{wait * 1000:.0f} of {own * 1000:.0f} ms" for wait, own in tries), sep="; ")
            found[name] = [statistics.median(each) for each in zip(*tries, strict=True)]
    return found


def memory() -> list[float]:
    resident = []
    with load.instant_upstream() as upstream, load.rehit(upstream.url, "--memory-size", MEMORY_TIER) as rehit:
        for count in (FEW, MANY - FEW):
            load.send_distinct(rehit.url, count)
            time.sleep(2)
            resident.append(rehit.resident_mb())
        if load.requests_seen(upstream) < MANY:
            raise RuntimeError("some of the distinct requests did not reach the upstream")
    return resident


def _scripted_upstream() -> AbstractContextManager[Server]:
    port = load.free_port()
    command = [sys.executable, "-m", "benchmarks.gateway.upstream", port]
    return load.running(command, port, "/", {"PYTHONPATH": str(ROOT)}, load.CLIENT_CORE)


class _StreamReader(asyncio.Protocol):
    def __init__(self) -> None:
        self.received = bytearray()
        self.ended = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received.endswith(b"\r\n0\r\n\r\n"):
            self.ended.set_result(None)


async def _chunks_per_cpu_second(server: Server) -> float:
    async def stream(number: int) -> None:
        await asyncio.sleep(number / STREAMS)
        loop, port = asyncio.get_running_loop(), urlsplit(server.url).port
        transport, reader = await loop.create_connection(_StreamReader, "127.0.0.1", port)
        transport.write(load.raw_request(b'{"stream": true, ' + load.request_body(number)[1:]))
        await asyncio.wait_for(reader.ended, 120)
        transport.close()
        if reader.received.count(b"data: {") != CHUNKS:
            raise RuntimeError(f"a stream from {server.url} came incomplete")

    load.sdk_headers()
    before, cores = server.cpu_seconds(), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {load.CLIENT_CORE})
    await asyncio.gather(*map(stream, range(STREAMS)))
    os.sched_setaffinity(0, cores)
    await asyncio.sleep(1)  # storing the answers counts too
    return STREAMS * CHUNKS / (server.cpu_seconds() - before)


def _image_request() -> bytes:
    url = "data:image/png;base64," + base64.b64encode(os.urandom(IMAGE_BYTES * 3 // 4)).decode()
    content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
    return json.dumps(
        {"model": load.ANSWER["model"], "messages": [{"role": "user", "content": content}]}
    ).encode()


def _batch_request() -> bytes:
    texts = [f"Text {os.urandom(8).hex()}" for _ in range(INPUTS)]
    return json.dumps({"model": "e", "input": texts, "encoding_format": "float"}).encode()


def _longest_wait(server: Server, path: str, body: bytes) -> tuple[float, float]:
    """A hit's longest wait, until a second after the large request's end, and that request's own time."""
    load.post(server.url, load.request_body(0))
    hit, longest, ended_at = load.raw_request(load.request_body(0)), 0.0, None
    with (
        tempfile.NamedTemporaryFile() as file,
        socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection,
    ):
        file.write(body)
        file.flush()
        command = [
            "taskset",
            "-c",
            str(load.CLIENT_CORE),
            "curl",
            "-sf",
            "-o",
            os.devnull,
            "-w",
            "%{time_total}",
        ]
        command += [
            "-H",
            f"Authorization: Bearer {load.API_KEY}",
            "--json",
            f"@{file.name}",
            server.url + path,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as curl:
            while ended_at is None or time.perf_counter() < ended_at + 1:
                began = time.perf_counter()
                connection.sendall(hit)
                if b"rehit; hit" not in connection.recv(65536):
                    raise RuntimeError("a repeated request was no hit")
                longest = max(longest, time.perf_counter() - began)
                time.sleep(0.001)
                if ended_at is None and curl.poll() is not None:
                    ended_at = time.perf_counter()
            if curl.returncode:
                raise RuntimeError(f"the large request to {path} failed")
            return longest, float(curl.communicate()[0])
