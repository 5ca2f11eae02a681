"""The pipeline in this process, on a clock that the test moves."""

import asyncio
import json

from rehit.pipeline.exchange import Request, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions
from rehit.upstreams.http import HttpUpstream
from tests.support.gateway import chat_request


class Rig:
    def __init__(self, provider, folder):
        self.provider, self.folder = provider, folder
        self.now = 1_000_000.0
        self.upstream = HttpUpstream(provider.url)
        self._opened = []

    def start(self, memory_bytes=10**7, **options):
        """Each call is another process on the same store."""
        if self._opened:
            self.store.flush()
        self.store = open_store(self.folder, StoreOptions(memory_bytes=memory_bytes, clock=lambda: self.now))
        self.pipeline = Pipeline(self.store, PipelineOptions(**options))
        self._opened.append((self.pipeline, self.store))
        return self

    async def post(self, path, body, headers=None, key="sk-one"):
        """The outcome (`hit` or why it was forwarded), its detail, and the body."""
        self.now += 0.001
        named = {"authorization": f"Bearer {key}", **(headers or {})}
        raw = [(name.encode(), value.encode()) for name, value in named.items()]
        reply = await self.pipeline.handle(
            Request("POST", path, "", raw, json.dumps(body).encode()), self.upstream
        )
        self.reply = reply
        member = dict(reply.headers).get(b"cache-status", b"").decode()
        parameters = dict(part.partition("=")[::2] for part in member.split("; "))
        return (
            parameters.get("fwd", "hit" if member else ""),
            parameters.get("detail"),
            await whole_body(reply),
        )

    async def ask(self, text="A", headers=None, key="sk-one", **fields):
        outcome, detail, body = await self.post(
            "/v1/chat/completions", chat_request(text, **fields), headers, key
        )
        is_plain_answer = self.reply.status == 200 and not fields.get("stream")
        return (
            outcome,
            detail,
            json.loads(body)["choices"][0]["message"]["content"] if is_plain_answer else None,
        )

    async def settle(self):
        """Waits for the work behind the requests."""
        await asyncio.sleep(0)
        await self.pipeline.aclose()

    async def aclose(self):
        for pipeline, store in self._opened:
            await pipeline.aclose()
            store.close()
        await self.upstream.aclose()
