"""Proximity in front of a usearch index."""

import statistics
import tempfile
import time

import numpy as np
import onnxruntime  # noqa: F401  # it crashes if it is first imported after usearch
from usearch.index import Index

import rehit
from benchmarks.library import questions
from benchmarks.report import table, verdict

NUM_DOCUMENTS, NUM_QUERIES, ZIPF, K, FETCHED = 3000, 10_000, 0.8, 5, 40

METHOD = """
The corpus is 3,000 banking77 questions, and 10,000 queries are drawn from the other 3,000 at Zipf 0.8,
embedded by all-MiniLM-L6-v2. The cache starts cold, on disk. The index is usearch on one thread: a
search takes {exact} when exact and {graph} through its HNSW graph. A reranking cache fetches 40
documents and orders them for each query. Times are medians of three runs, and recall is against an exact
search. **{repeats:.1%} of the queries are exact repeats**, so the first row is what needs no
approximation. The target is 77% fewer searches and 59% less time at a recall of 0.95. With the defaults,
the cache's own work adds {overhead} to the average query, so it meets the time target only in front of a
search that takes {needed} or more.
"""

SETTINGS = [
    ("Exact repeats only", {"min_similarity": 1}, False),
    ("Flat, cosine 0.95", {}, False),
    ("LSH, cosine 0.95", {"index": "lsh"}, False),
    ("Flat, cosine 0.85, reranked", {"min_similarity": 0.85}, True),
    ("LSH, cosine 0.85, reranked", {"min_similarity": 0.85, "index": "lsh"}, True),
]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} µs"


def drawn(count: int) -> np.ndarray:
    weights = np.arange(1, count + 1) ** -ZIPF
    return np.random.default_rng(0).choice(count, NUM_QUERIES, p=weights / weights.sum())


def run(index, documents, queries, exact, options, reranks):
    """What each query got, whether it was searched for, and the seconds that all took."""
    searched, found = np.zeros(len(queries), bool), []

    def search(vector):
        searched[len(found)] = True
        return index.search(vector, FETCHED if reranks else K, exact=exact, threads=1).keys.tolist()

    def rerank(vector, ids):
        return [ids[row] for row in (documents.take(ids, axis=0) @ vector).argsort()[: -K - 1 : -1].tolist()]

    with tempfile.TemporaryDirectory() as folder, rehit.Cache(folder) as cache:
        retrieve = search
        if options is not None:
            retrieve = cache.retriever(search, name="banking", rerank=rerank if reranks else None, **options)
        started = time.perf_counter()
        for query in queries:
            found.append(retrieve(query))
        cache._store.flush()
        return found, searched, time.perf_counter() - started


def measure(index, documents, queries, exact):
    """A search's seconds and, for each setting, its outcome with its share of the uncached time.

    Each round has an uncached run of its own, since a machine's speed drifts.
    """
    bare, shares, outcomes = [], [], []
    for _ in range(3):
        bare.append(run(index, documents, queries, exact, None, False)[2])
        outcomes = [run(index, documents, queries, exact, *setting[1:]) for setting in SETTINGS]
        shares.append([outcome[2] / bare[-1] for outcome in outcomes])
    return statistics.median(bare) / NUM_QUERIES, outcomes, np.median(shares, axis=0)


def report() -> str:
    vectors = questions.embedder()(questions.texts())
    documents, pool = vectors[:NUM_DOCUMENTS], vectors[NUM_DOCUMENTS:]
    picks = drawn(len(pool))
    queries, truth = list(pool[picks]), questions.nearest(pool, documents, K)[picks]
    is_first = np.isin(np.arange(len(picks)), np.unique(picks, return_index=True)[1])
    index = Index(ndim=documents.shape[1], metric="cos", dtype="f32")
    index.add(np.arange(len(documents)), documents, threads=1)
    exact_seconds, _, exact_shares = measure(index, documents, queries, True)
    graph_seconds, outcomes, graph_shares = measure(index, documents, queries, False)
    rows = []
    for number, (name, options, _) in enumerate(SETTINGS):
        found, searched, _ = outcomes[number]
        recalls, is_near = questions.recalls(found, truth), is_first & ~searched
        fewer, saved = 1 - searched.mean(), [1 - exact_shares[number], 1 - graph_shares[number]]
        is_good = fewer >= 0.77 and recalls.mean() >= 0.95
        near = f"{is_near.sum() / is_first.sum():.1%}"
        near += f", at recall {statistics.mean(recalls[is_near]):.2f}" if is_near.any() else ""
        times = [f"{share:.0%}: {verdict(is_good and share >= 0.59)}" for share in saved]
        if not options:
            overhead = (fewer - saved[1]) * graph_seconds
            costs = {"overhead": microseconds(overhead), "needed": microseconds(overhead / (fewer - 0.59))}
        rows.append([name, f"{fewer:.1%}", near, f"{recalls.mean():.3f}", *times])
    header = [
        "",
        "Fewer searches",
        "New questions served",
        "Recall@5",
        "Less time, exact index",
        "Less time, HNSW",
    ]
    exact, graph = microseconds(exact_seconds), microseconds(graph_seconds)
    return (
        table(header, rows)
        + "\n"
        + METHOD.format(exact=exact, graph=graph, repeats=1 - is_first.mean(), **costs)
    )
