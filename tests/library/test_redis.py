import asyncio
import os

import numpy as np
import openai
import pytest

import rehit
from tests.stores import servers

pytestmark = pytest.mark.skipif(not servers.PROGRAM, reason="needs redis-server or valkey-server")


def test_every_layer_works_on_redis_in_successive_event_loops_and_without_it(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("REHIT_SECRET", "a secret for the tests of the library")

    async def noise(texts):
        return [list(os.urandom(8)) for _ in texts]

    async def search(vector):
        return os.urandom(8)

    async def use(cache):
        client = cache.wrap(openai.AsyncOpenAI(base_url=provider.url, api_key="k"))
        reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
        vector = await cache.embedder(noise, model="noise")("a")
        documents = await cache.retriever(search, name="docs", min_similarity=0.95)(
            vector + np.random.rand(8)
        )
        return reply.choices[0].message.content, vector.tolist(), documents, await cache.memoize(search)(1)

    with servers.Server(tmp_path) as server:
        with rehit.Cache(server.url) as cache:
            first = asyncio.run(use(cache))
            assert asyncio.run(use(cache)) == first
        other = rehit.Cache(server.url, memory_size=0)
        assert asyncio.run(use(other)) == first
    with other:
        assert asyncio.run(use(other))[0] == "answer 2"
