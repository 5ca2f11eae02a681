"""The retriever in front of a usearch index, in a server and in the same process."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

import rehit
from benchmarks.library import index_server, questions
from benchmarks.report import table, verdict

NUM_DOCUMENTS, NUM_QUERIES, ZIPF, K, FETCHED = 3000, 10_000, 0.8, 5, 40
NUM_BARE_QUERIES = 2000  # an uncached search takes the same time whatever came before it

METHOD = """
The corpus is 3,000 banking77 questions, and 10,000 queries are drawn from the other 3,000 at Zipf 0.8,
embedded by all-MiniLM-L6-v2. The cache starts cold, on disk. The index is usearch's HNSW graph on one
thread. A search takes {server} through an HTTP server on the same machine, with JSON over a kept-alive httpx
connection, and {local} in the same process. A reranking cache fetches 40 documents and orders them for each
query. Times are medians of three runs, and recall is against an exact search. **{repeats:.1%} of the queries
are exact repeats**, so the first row is what needs no approximation. The target, in front of the server, is
59% less time at a recall of 0.95.
"""

SETTINGS = [
    ("Exact repeats only (the default)", {}, False),
    ("Flat, cosine 0.95", {"min_similarity": 0.95}, False),
    ("LSH, cosine 0.95", {"min_similarity": 0.95, "index": "lsh"}, False),
    ("Flat, cosine 0.85, reranked", {"min_similarity": 0.85}, True),
    ("LSH, cosine 0.85, reranked", {"min_similarity": 0.85, "index": "lsh"}, True),
]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs"


def drawn(count: int) -> np.ndarray:
    weights = np.arange(1, count + 1) ** -ZIPF
    return np.random.default_rng(0).choice(count, NUM_QUERIES, p=weights / weights.sum())


@contextmanager
def served(documents):
    """A search through a server that holds the documents."""
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder, "documents.npy"), documents)
        command = [sys.executable, index_server.__file__, file]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                with httpx.Client(base_url=server.stdout.readline().strip(), trust_env=False) as client:
                    yield lambda vector, k: client.post("/", json={"vector": vector.tolist(), "k": k}).json()
            finally:
                server.terminate()


def run(find, documents, queries, options, reranks):
    """What each query got, whether it was searched for, and the seconds that the average one took."""
    searches, counts, found = [], [], []

    def search(vector):
        searches.append(1)
        return find(vector, FETCHED if reranks else K)

    def rerank(vector, ids):
        return [ids[row] for row in (documents.take(ids, axis=0) @ vector).argsort()[: -K - 1 : -1].tolist()]

    with tempfile.TemporaryDirectory() as folder, rehit.Cache(folder) as cache:
        retrieve = search
        if options is not None:
            retrieve = cache.retriever(
                search, name="banking", version=1, rerank=rerank if reranks else None, **options
            )
        started = time.perf_counter()
        for query in queries:
            found.append(retrieve(query))
            counts.append(len(searches))
        cache._store.flush()
        return found, np.diff(counts, prepend=0) > 0, (time.perf_counter() - started) / len(queries)


def measure(find, documents, queries, rounds):
    """A search's seconds and, for each setting, its outcome and the share of the time that it saves.

    Each round has an uncached run of its own, since a machine's speed drifts.
    """
    bare, shares, outcomes = [], [], []
    for _ in range(rounds):
        bare.append(run(find, documents, queries[:NUM_BARE_QUERIES], None, False)[2])
        outcomes = [run(find, documents, queries, *setting[1:]) for setting in SETTINGS]
        shares.append([outcome[2] / bare[-1] for outcome in outcomes])
    return statistics.median(bare), outcomes, 1 - np.median(shares, axis=0)


def report(rounds: int = 3) -> str:
    vectors = questions.embedder()(questions.texts())
    documents, pool = vectors[:NUM_DOCUMENTS], vectors[NUM_DOCUMENTS:]
    picks = drawn(len(pool))
    queries, truth = list(pool[picks]), questions.nearest(pool, documents, K)[picks]
    is_first = np.isin(np.arange(len(picks)), np.unique(picks, return_index=True)[1])
    with served(documents) as find:
        server_seconds, outcomes, server_saved = measure(find, documents, queries, rounds)
    local_seconds, _, local_saved = measure(index_server.search_over(documents), documents, queries, rounds)
    rows = []
    for number, (name, _, _) in enumerate(SETTINGS):
        found, searched, _ = outcomes[number]
        recalls, is_near = questions.recalls(found, truth), is_first & ~searched
        near = f"{is_near.sum() / is_first.sum():.1%}"
        near += f", at recall {statistics.mean(recalls[is_near]):.2f}" if is_near.any() else ""
        saved = server_saved[number]
        times = (
            f"{saved:.0%}: {verdict(recalls.mean() >= 0.95 and saved >= 0.59)}",
            f"{local_saved[number]:.0%}",
        )
        rows.append([name, f"{1 - searched.mean():.1%}", near, f"{recalls.mean():.3f}", *times])
    header = [
        "",
        "Fewer searches",
        "New questions served",
        "Recall@5",
        "Less time, server",
        "Less time, in process",
    ]
    seconds = {"server": microseconds(server_seconds), "local": microseconds(local_seconds)}
    return table(header, rows) + "\n" + METHOD.format(repeats=1 - is_first.mean(), **seconds)
