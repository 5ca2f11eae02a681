"""The real pipeline and matcher in this process, in front of the mock provider."""

import asyncio
import json
from typing import NamedTuple

import pytest

from rehit.pipeline.exchange import Request, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.semantic.embedders.factory import open_embedder
from rehit.semantic.factory import open_matcher
from rehit.semantic.options import SemanticOptions
from rehit.semantic.stats import semantic_stats
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from rehit.upstreams.http import HttpUpstream


class Got(NamedTuple):
    is_hit: bool
    detail: str
    text: str
    key: str
    similarity: float | None


class Worker:
    def __init__(self, desk, store, options, prices, offline):
        self.desk, self.store, self.options = desk, store, options
        self.matcher = open_matcher(store, options, prices, offline=offline)
        self.pipeline = Pipeline(store, PipelineOptions(), self.matcher)

    async def ask(self, text, headers=None, key="sk-one", history=(), **fields):
        self.desk.now += 0.001
        body = {"model": "m", "messages": [*history, {"role": "user", "content": text}], **fields}
        named = {"authorization": f"Bearer {key}", **(headers or {})}
        raw = [(name.encode(), value.encode()) for name, value in named.items()]
        request = Request("POST", "/v1/chat/completions", "", raw, json.dumps(body).encode())
        reply = await self.pipeline.handle(request, self.desk.upstream)
        await asyncio.sleep(0)  # a hit is logged behind its reply
        assert reply.status == 200, reply.status
        said = json.loads(await whole_body(reply))["choices"][0]["message"]["content"]
        got = dict(reply.headers)
        status = dict(part.partition("=")[::2] for part in got[b"cache-status"].decode().split("; "))
        similarity = float(got[b"rehit-similarity"]) if b"rehit-similarity" in got else None
        return Got("hit" in status, status.get("detail"), said, status.get("key", "").strip('"'), similarity)

    def stats(self):
        return semantic_stats(self.store, self.options)


class Desk:
    def __init__(self, provider, folder, minilm):
        self.provider, self.folder, self.minilm = provider, folder, minilm
        self.upstream = HttpUpstream(provider.url)
        self.now = 1_000_000.0
        self.workers = []

    def answer_with(self, function):
        self.provider.answer = lambda request: function(request["messages"][-1]["content"])

    async def start(self, prices=None, offline=True, **options):
        """Each call is another process on the same store."""
        for worker in self.workers:
            worker.store.flush()
        store = open_store(self.folder, StoreOptions(clock=lambda: self.now))
        defaults = {"enabled": True, "embedder": self.minilm} | (
            {"audit_rate": 0} if "similarity" in options else {}
        )
        self.workers.append(Worker(self, store, SemanticOptions(**defaults | options), prices, offline))
        await self.workers[-1].matcher.start()
        return self.workers[-1]


@pytest.fixture(scope="session")
def minilm():
    model = open_embedder()

    def embed(texts):
        return model.embed(texts)

    embed.reads_whole = model.reads_whole
    return embed


@pytest.fixture
async def desk(provider, tmp_path, minilm):
    desk = Desk(provider, tmp_path / "store", minilm)
    yield desk
    for worker in desk.workers:
        await worker.pipeline.aclose()
        worker.store.close()
    await desk.upstream.aclose()
