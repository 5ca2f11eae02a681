"""Drives the real pipeline without HTTP and with remembered embeddings, so that many orders are affordable."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks.report import ROOT
from rehit.core.prices import Usage
from rehit.pipeline.exchange import Call, Reply, Request, header_value, whole_body
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.semantic.embedders.base import Embedder
from rehit.semantic.embedders.factory import open_embedder
from rehit.semantic.factory import open_matcher
from rehit.semantic.options import SemanticOptions
from rehit.semantic.stats import semantic_stats
from rehit.stores.factory import open_store
from tests.semantic.simulation import Asked, Simulation


class Remembering(Embedder):
    def __init__(self, embedder: Embedder) -> None:
        self.identity, self.known, self._embedder = embedder.identity, {}, embedder

    def embed(self, texts):
        for text in texts:
            if text not in self.known:
                (self.known[text],) = self._embedder.embed([text])
        return np.array([self.known[text] for text in texts])

    def __call__(self, texts):
        return self.embed(texts)

    def reads_whole(self, text):
        return len(text) < 200 or self._embedder.reads_whole(text)


@contextmanager
def remembering() -> Iterator[Remembering]:
    """The default embedder. What it makes is kept for the next run."""
    embedder = Remembering(open_embedder())
    kept = ROOT / ".peers" / f"vectors-{embedder.space.name}.npz"
    if kept.exists():
        with np.load(kept) as arrays:
            embedder.known.update(zip(json.loads(arrays["texts"].item()), arrays["vectors"], strict=True))
    count = len(embedder.known)
    try:
        yield embedder
    finally:
        if len(embedder.known) > count:
            kept.parent.mkdir(exist_ok=True)
            np.savez(kept, texts=json.dumps(list(embedder.known)), vectors=list(embedder.known.values()))


class Tally(NamedTuple):
    requests: int
    hits: int
    wrong: int

    @classmethod
    def of(cls, outcomes: Sequence[bool | None]) -> "Tally":
        """An outcome is None for a miss, and else whether the hit was right."""
        return cls(len(outcomes), sum(outcome is not None for outcome in outcomes), outcomes.count(False))

    @property
    def hit_rate(self) -> float:
        return self.hits / self.requests

    @property
    def error(self) -> float:
        return self.wrong / max(self.hits, 1)

    def __str__(self) -> str:
        return f"{self.hit_rate:.1%} hits, {self.error:.2%} wrong"


class _Upstream(NamedTuple):
    simulation: Simulation
    service: str = "simulation"

    async def send(self, call: Call) -> Reply:
        prompt = call.query.body["messages"][-1]["content"]
        text = self.simulation.reply(prompt)
        answer = call.api.compose(call.query, text, usage=Usage(*self.simulation.usage(prompt, text)))
        return Reply(200, [(b"content-type", b"application/json")], answer.body)


def simulate(
    stream: list[Asked], simulation: Simulation, embedder: Embedder, **options: object
) -> tuple[list[bool | None], dict]:
    """Each request's outcome, and the cache's own stats."""
    return asyncio.run(
        _simulate(stream, simulation, SemanticOptions(enabled=True, embedder=embedder, **options))
    )


async def _simulate(stream: list[Asked], simulation: Simulation, options: SemanticOptions):
    outcomes, upstream = [], _Upstream(simulation)
    with open_store("memory") as store:
        matcher = open_matcher(store, options, offline=True)
        async with aclosing(Pipeline(store, PipelineOptions(), matcher)) as pipeline:
            await matcher.start()
            for asked in stream:
                body = json.dumps({"model": "m", "messages": [{"role": "user", "content": asked.question}]})
                reply = await pipeline.handle(
                    Request("POST", "/v1/chat/completions", "", [], body.encode()), upstream
                )
                text = json.loads(await whole_body(reply))["choices"][0]["message"]["content"]
                outcomes.append(simulation.outcome(asked, header_value(reply.headers, b"cache-status"), text))
            assert matcher.problem is None, matcher.problem
        return outcomes, semantic_stats(store, options)
