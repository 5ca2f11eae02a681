"""SQLite stores that hold the answers to the benchmark's first N requests."""

import asyncio
import json
import shutil
from pathlib import Path

from msgspec.structs import replace

from benchmarks.load import ANSWER, API_KEY, CHAT, request_body
from benchmarks.report import ROOT
from rehit.core.entry import Entry, Layer, Selector
from rehit.pipeline.exchange import Call, Reply, Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.pipeline.request.reader import RequestReader
from rehit.protocols.registry import find_api
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

SERVICE = "benchmark"
MAX_BYTES = 10**10

_OPTIONS = StoreOptions(max_bytes=MAX_BYTES, memory_bytes=0)
_BODY = request_body(None)
_BATCH = 20_000


class _Upstream:
    service = SERVICE
    _body = json.dumps(ANSWER).encode()

    async def send(self, call: Call) -> Reply:
        return Reply(200, [(b"content-type", b"application/json")], self._body)

    async def aclose(self) -> None:
        pass


def large_store(num_entries: int) -> Path:
    """It is kept for the next run, as long as it still answers."""
    folder = ROOT / ".peers" / f"store-{num_entries}"
    if not asyncio.run(_ask(folder, [0, num_entries - 1], b"only-if-cached")):
        print(f"Filling a store with {num_entries:,} answers", flush=True)
        shutil.rmtree(folder)
        asyncio.run(_ask(folder, [0], b""))
        _copy_first_entry(folder, num_entries)
    return folder


def read_into_page_cache(folder: Path) -> None:
    """Just before each run, since a virtual machine may give idle pages back within a minute."""
    buffer = bytearray(1 << 20)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _request(number: int, cache_control: bytes = b"") -> Request:
    headers = [(b"authorization", f"Bearer {API_KEY}".encode()), (b"cache-control", cache_control)]
    return Request("POST", CHAT, "", headers, _BODY.replace(b"#" * 12, b"%012d" % number))


async def _ask(folder: Path, numbers: list[int], cache_control: bytes) -> bool:
    with open_store(folder, _OPTIONS) as store:
        pipeline = Pipeline(store, PipelineOptions())
        replies = [await pipeline.handle(_request(number, cache_control), _Upstream()) for number in numbers]
        await pipeline.aclose()
    return all(reply.status == 200 for reply in replies)


def _copy_first_entry(folder: Path, num_entries: int) -> None:
    """Stores what the pipeline would for each other request, in a fraction of its time."""
    with open_store(folder, _OPTIONS) as store:
        (first,) = store.scan(Selector(layer=Layer.ANSWER))
        reader, api = RequestReader(store.secret, PipelineOptions()), find_api("POST", CHAT)
        context = reader.contexts.of(_request(0), api)

        def entry(number: int) -> Entry:
            request = _request(number)
            key = reader.key(request, api, context, reader.parse(request, api, context), SERVICE).key
            return replace(first, key=key, request=first.request.replace(b"0" * 12, b"%012d" % number))

        for start in range(1, num_entries, _BATCH):
            store.backing.put_many(
                [entry(number) for number in range(start, min(start + _BATCH, num_entries))]
            )
