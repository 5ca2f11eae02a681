"""SQLite stores that hold the answers to the benchmark's first N requests."""

import asyncio
import json
import shutil
from pathlib import Path

from benchmarks.load import ANSWER, API_KEY, CHAT, request_body
from benchmarks.report import ROOT
from rehit.pipeline.exchange import Call, Reply, Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

SERVICE = "benchmark"
MAX_BYTES = 10**10


class _Upstream:
    service = SERVICE
    _body = json.dumps(ANSWER).encode()

    async def send(self, call: Call) -> Reply:
        return Reply(200, [(b"content-type", b"application/json")], self._body)

    async def aclose(self) -> None:
        pass


def large_store(num_entries: int) -> Path:
    """Filled through the pipeline, and kept for the next run as long as it still answers."""
    folder = ROOT / ".peers" / f"store-{num_entries}"
    if not asyncio.run(_ask(folder, [0, num_entries - 1], b"only-if-cached")):
        print(f"Filling a store with {num_entries:,} answers", flush=True)
        shutil.rmtree(folder)
        asyncio.run(_ask(folder, range(num_entries), b""))
    return folder


def read_into_page_cache(folder: Path) -> None:
    """Just before each run, since a virtual machine may give idle pages back within a minute."""
    buffer = bytearray(1 << 20)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


async def _ask(folder: Path, numbers: list[int] | range, cache_control: bytes) -> bool:
    headers = [(b"authorization", f"Bearer {API_KEY}".encode()), (b"cache-control", cache_control)]
    upstream, head = _Upstream(), request_body(None)
    with open_store(folder, StoreOptions(max_bytes=MAX_BYTES, memory_bytes=0)) as store:
        pipeline = Pipeline(store, PipelineOptions())
        for number in numbers:
            body = head.replace(b"#" * 12, b"%012d" % number)
            if (await pipeline.handle(Request("POST", CHAT, "", headers, body), upstream)).status != 200:
                return False
    return True
