"""The time of a whole look-up among 100,000 entries, beside that of embedding its question alone."""

import random
import statistics
import time

import numpy as np

from benchmarks.semantic.in_process import Remembering
from benchmarks.semantic.traffic import banking
from rehit.core.entry import FOREVER, Entry, Layer, Scope
from rehit.semantic.embedders.factory import Models, open_embedder
from rehit.semantic.index import Index
from rehit.semantic.lookup.cache import SemanticCache
from rehit.semantic.options import SemanticOptions
from rehit.semantic.questions import UserQuestion
from rehit.semantic.records import Record, entry_of, record_key
from rehit.semantic.vectors import normalised, packed
from rehit.stores.factory import open_store

ENTRIES, REAL, ASKED = 100_000, 5000, 300


def measure(remembered: Remembering) -> dict[str, float]:
    stream, embedder = banking(0), open_embedder()
    real = remembered.embed([asked.question for asked in stream[:REAL]])
    chance = np.random.default_rng(0)
    blends = chance.integers(REAL, size=(2, ENTRIES - REAL))
    noise = 0.04 * chance.standard_normal((ENTRIES - REAL, real.shape[1]), dtype=np.float32)
    vectors = np.concatenate([normalised(real[blends[0]] + real[blends[1]] + noise), real])
    texts = [(f"Filler question {number}", f"filler {number}") for number in range(ENTRIES - REAL)] + [
        asked[:2] for asked in stream[:REAL]
    ]
    questions = [asked.question for asked in stream[REAL:]]
    random.Random(0).shuffle(questions)

    figures = {}
    with open_store("memory") as store:
        forever = {"created_at": store.clock(), "fresh_until": FOREVER, "keep_until": FOREVER}
        for row, ((question, label), vector) in enumerate(zip(texts, vectors, strict=True)):
            key, where = str(row), {"space": embedder.space, "tenant": Scope().tenant, "context": ""}
            record = Record(
                key=key,
                question=question,
                vector=packed(vector),
                time=row,
                fresh_until=FOREVER,
                digest=label,
                **where,
            )
            stored = entry_of(
                record_key(key), record, Scope(), model="", parent=key, since=store.clock(), until=FOREVER
            )
            store.put_many([stored, Entry(key=key, layer=Layer.ANSWER, value=label.encode(), **forever)])
        store.flush()
        for name, options in (("budget", {}), ("similarity", {"similarity": 0.8})):
            cache = SemanticCache(store, SemanticOptions(enabled=True, **options), Models(embedder, embedder))
            batch, questions = questions[: ASKED + 100], questions[ASKED + 100 :]
            figures[name] = _timed(cache, embedder, batch, store.clock())
            cache.close()

    index = Index(vectors.shape[1])
    for row, vector in enumerate(vectors):
        index.add(row, vector)
    asked = remembered.embed(questions)
    found = [index.nearest(vector, 1)[0][0] for vector in asked]
    figures["recall"] = float(np.mean(np.array(found) == (asked @ vectors.T).argmax(axis=1)))
    return figures


def _timed(cache: SemanticCache, embedder, questions: list[str], now: float) -> list[float]:
    """Median seconds to embed and to look up. A trailing space keeps either from reusing the other's tokens."""
    times = []
    for text in questions:
        question = UserQuestion(text=text, key=text, context="", scope=Scope(), began_at=now)
        began = time.perf_counter()
        cache.look_up(question)
        looked_up = time.perf_counter()
        embedder.embed([text + " "])
        times.append((time.perf_counter() - looked_up, looked_up - began))
    return [statistics.median(column) for column in zip(*times[-ASKED:], strict=True)]
