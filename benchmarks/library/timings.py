"""Times hits in rehit or in its peers, and prints seconds as JSON.

It is run as a script, by the interpreter that has the side's packages: `python timings.py ours|peers FOLDER`.
"""

import json
import os
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import FakeListChatModel

QUERIES = [f"How do I change the limit on card number {number}?" for number in range(1000)]
TEXTS = [
    f"Passage {number}. " + "Transfers abroad take up to three working days. " * 6 for number in range(10_000)
]
ANSWER = "Open the app, choose the card and move the slider under Limits. " * 8
ROUNDS = 5


def search(query: str, limit: int = 3) -> list[dict]:
    return [{"title": query, "url": f"/help/{rank}", "score": 1 / (rank + 1)} for rank in range(limit)]


SETTINGS = {"model": "small", "temperature": 0.2}
PROMPT = "Answer from the help pages only. " * 20
WEIGHTS = np.zeros((65_536, 384), np.float32)


def prompt(query):
    return f"{PROMPT} {SETTINGS} {query}"


def with_helper(query):
    return search(prompt(query)[-len(query) :])


def with_variable(query):
    return search(query, int(os.environ.get("NUM_RESULTS", 3)))


def with_array(query):
    return search(query, 3 + int(WEIGHTS[0, 0]))


def random_array(texts):
    return np.random.default_rng(0).standard_normal((len(texts), 384), np.float32)


class RandomVectors(Embeddings):
    def embed_documents(self, texts):
        return random_array(texts).tolist()

    def embed_query(self, text):
        return self.embed_documents([text])[0]


def seconds_each(function, items, settle=lambda: None):
    """The median of a few passes, after one that fills the cache. `settle` finishes deferred writes."""
    passes = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        for item in items:
            function(item)
        settle()
        passes.append((time.perf_counter() - started) / len(items))
    return statistics.median(passes[1:])


def invoke_with(cache):
    return FakeListChatModel(responses=[ANSWER], cache=cache).invoke


def ours(folder):
    import rehit
    from rehit.integrations.langchain import RehitCache, RehitEmbeddings

    seconds = {}
    for tier, options in (("memory", {}), ("disk", {"memory_size": 0})):
        with rehit.Cache(folder / tier, eviction="lru", **options) as cache:
            time_each = partial(seconds_each, settle=cache._store.flush)
            seconds[f"memoize {tier}"] = time_each(cache.memoize(search), QUERIES * 3)
            for function in (with_helper, with_variable, with_array) if tier == "memory" else ():
                seconds[function.__name__] = time_each(cache.memoize(function), QUERIES * 3)
            seconds[f"langchain {tier}"] = time_each(invoke_with(RehitCache(cache)), QUERIES[:300])
            seconds[f"embeddings {tier}"] = time_each(cache.embedder(random_array, model="array"), [TEXTS])
            if tier == "disk":
                lists = RehitEmbeddings(RandomVectors(), cache, model="lists")
                seconds["embeddings lists"] = time_each(lists.embed_documents, [TEXTS])
    return seconds


def peers(folder):
    import diskcache
    import joblib
    from langchain_classic.embeddings import CacheBackedEmbeddings
    from langchain_classic.storage import LocalFileStore
    from langchain_community.cache import SQLiteCache
    from langchain_core.caches import InMemoryCache

    lru = diskcache.Cache(folder / "diskcache", eviction_policy="least-recently-used")
    files = LocalFileStore(folder / "vectors")
    backed = CacheBackedEmbeddings.from_bytes_store(RandomVectors(), files, key_encoder="blake2b")
    return {
        "memoize": seconds_each(lru.memoize()(search), QUERIES * 3),
        "joblib": seconds_each(joblib.Memory(folder / "joblib", verbose=0).cache(search), QUERIES),
        "langchain": seconds_each(invoke_with(SQLiteCache(str(folder / "langchain.db"))), QUERIES[:300]),
        "langchain memory": seconds_each(invoke_with(InMemoryCache()), QUERIES[:300]),
        "embeddings": seconds_each(backed.embed_documents, [TEXTS]),
    }


if __name__ == "__main__":
    warnings.showwarning = lambda *_, **__: None  # LangChain turns its own back on
    print(json.dumps({"ours": ours, "peers": peers}[sys.argv[1]](Path(sys.argv[2]))))
