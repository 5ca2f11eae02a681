"""Failing and swapped models, and those that are reached through the upstream."""

import functools
import threading

from rehit.core.entry import Entry, Layer, Selector
from rehit.semantic.records import record_key
from tests.semantic.support import word_vectors
from tests.support.provider import Scripted

STORED, PARAPHRASE, THIRD = (
    f"{frame} the rooftop pool." for frame in ("Tell me about", "Describe", "Explain")
)


async def test_a_failing_embedder_means_exact_caching_until_it_recovers(desk):
    is_broken = threading.Event()

    def embed(texts):
        assert threading.current_thread() is not threading.main_thread()
        return [[float("nan")] * 96] if is_broken.is_set() else word_vectors(texts)

    worker = await desk.start(similarity=0.8, embedder=embed)
    await worker.ask(STORED)
    is_broken.set()
    assert (await worker.ask(PARAPHRASE))[:2] == (False, "embedder-error")
    assert (await worker.ask(PARAPHRASE)).detail == "exact"
    assert "not finite" in worker.matcher.problem and worker.stats()["embedder_failures"] == 1
    is_broken.clear()
    assert (await worker.ask(THIRD)).is_hit and worker.matcher.problem is None


async def test_an_embedder_that_will_not_load_means_exact_caching(desk, tmp_path):
    worker = await desk.start(similarity=0.8, embedder=str(tmp_path / "absent"))
    assert "no folder" in worker.matcher.problem
    assert [(await worker.ask(STORED)).detail for _ in range(2)] == ["embedder-error", "exact"]


async def test_another_embedder_of_equal_name_and_size_never_searches_the_old_vectors(desk):
    def nudged(texts):
        return word_vectors(texts) + 0.3 * word_vectors(texts, salt=1)

    nudged.__qualname__ = word_vectors.__qualname__
    await (await desk.start(similarity=0.5, embedder=word_vectors)).ask(STORED)
    assert not (await (await desk.start(similarity=0.5, embedder=nudged)).ask(PARAPHRASE)).is_hit
    assert (await (await desk.start(similarity=0.5, embedder=word_vectors)).ask(THIRD)).text == "answer 1"


async def test_damaged_records_are_ignored(desk):
    worker = await desk.start(similarity=0.8, embedder=word_vectors)
    entry = worker.store.get(record_key((await worker.ask(STORED)).key))
    times = {"created_at": desk.now, "fresh_until": desk.now + 99, "keep_until": desk.now + 99}
    for key, value, meta in (
        (entry.key, entry.value, {"format": 2}),
        ("question-x", b"\x80\x04N.", {"format": 1}),
    ):
        worker.store.put(Entry(key=key, layer=Layer.SEMANTIC, value=value, meta=meta, **times))
    restarted = await desk.start(similarity=0.8, embedder=word_vectors)
    assert (await restarted.ask(PARAPHRASE)).detail == "dissimilar" and restarted.matcher.problem is None


async def test_a_failing_judge_means_exact_caching_until_it_recovers(desk):
    is_broken = True

    async def judge(question, stored, new):
        return 1 / 0 if is_broken else True

    worker = await desk.start(similarity=0.8, embedder=word_vectors, judge=judge, audit_rate=1)
    await worker.ask(STORED)
    await worker.ask(PARAPHRASE)
    await worker.pipeline.background.drain(60)
    assert (await worker.ask(THIRD))[:2] == (False, "judge-error")
    assert "judge failed" in worker.matcher.problem
    is_broken = False
    assert (await worker.ask("Hi! " + THIRD)).detail == "judge-error"
    assert (await worker.ask("Hello. " + THIRD)).is_hit and worker.matcher.problem is None


async def test_an_embedder_behind_the_upstream(desk, provider, monkeypatch):
    vector_of = functools.cache(lambda text, _: word_vectors([text])[0].tolist())
    monkeypatch.setattr("tests.support.provider.vector_of", vector_of)
    worker = await desk.start(similarity=0.8, embedder="upstream:small")
    first = await worker.ask(STORED)
    assert (await worker.ask(PARAPHRASE))[:3] == (True, "semantic", first.text)
    assert (provider.calls[-1].path, provider.calls[-1].json) == (
        "/v1/embeddings",
        {"model": "small", "input": [PARAPHRASE]},
    )
    provider.script.append(Scripted({"error": {"message": "no"}}, 500))
    assert (await worker.ask(THIRD))[:2] == (False, "embedder-error")


async def test_an_emptied_store_empties_the_index(desk):
    worker = await desk.start(similarity=0.8, embedder=word_vectors, offline=False)
    await worker.ask(STORED)
    worker.store.purge(Selector())
    assert not (await worker.ask(PARAPHRASE)).is_hit
    assert (await worker.ask(THIRD)).text == "answer 2"
