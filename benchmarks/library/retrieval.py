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
from benchmarks.report import check, table

NUM_DOCUMENTS, NUM_QUERIES, ZIPF, K, FETCHED = 3000, 10_000, 0.8, 5, 40
NUM_BARE_QUERIES = 2000  # an uncached search takes the same time whatever came before it

SETTINGS = [
    ("Exact (the default)", {}, False),
    ("Flat, 0.95", {"min_similarity": 0.95}, False),
    ("LSH, 0.95", {"min_similarity": 0.95, "index": "lsh"}, False),
    ("Flat, 0.85, reranked", {"min_similarity": 0.85}, True),
    ("LSH, 0.85, reranked", {"min_similarity": 0.85, "index": "lsh"}, True),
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


def compare(find, documents, queries, rounds):
    """A search's seconds and, for each setting, its outcome and the share of the time that it saves.

    Each round has an uncached run of its own, since a machine's speed drifts.
    """
    bare, shares, outcomes = [], [], []
    for _ in range(rounds):
        bare.append(run(find, documents, queries[:NUM_BARE_QUERIES], None, False)[2])
        outcomes = [run(find, documents, queries, *setting[1:]) for setting in SETTINGS]
        shares.append([outcome[2] / bare[-1] for outcome in outcomes])
    return statistics.median(bare), outcomes, 1 - np.median(shares, axis=0)


def measure(rounds: int = 3) -> dict:
    vectors = questions.embedder()(questions.texts())
    documents, pool = vectors[:NUM_DOCUMENTS], vectors[NUM_DOCUMENTS:]
    picks = drawn(len(pool))
    queries, truth = list(pool[picks]), questions.nearest(pool, documents, K)[picks]
    is_first = np.isin(np.arange(len(picks)), np.unique(picks, return_index=True)[1])
    with served(documents) as find:
        server_seconds, outcomes, server_saved = compare(find, documents, queries, rounds)
    local_seconds, _, local_saved = compare(index_server.search_over(documents), documents, queries, rounds)
    settings = {}
    for number, (name, _, _) in enumerate(SETTINGS):
        found, searched, _ = outcomes[number]
        recalls, is_near = questions.recalls(found, truth), is_first & ~searched
        if is_near.any():
            print(
                f"{name}: {is_near.sum() / is_first.sum():.1%} of new questions served, at recall {recalls[is_near].mean():.2f}"
            )
        settings[name] = [1 - searched.mean(), recalls.mean(), server_saved[number], local_saved[number]]
    return {
        "settings": settings,
        "server": server_seconds,
        "local": local_seconds,
        "repeats": 1 - is_first.mean(),
    }


def report(found: dict) -> str:
    rows = []
    for name, (fewer, recall, server, local) in found["settings"].items():
        measured, is_met = f"{server:.0%} less time at recall {recall:.3f}", server >= 0.59 and recall >= 0.95
        check(f"Retrieval in front of a server, {name}", measured, "59% at 0.95", is_met)
        rows.append((name, f"{fewer:.1%}", f"{recall:.3f}", f"{server:.0%}", f"{local:.0%}"))
    return f"""
### Retrieval

{table(("Matching, least cosine", "Searches saved", f"Recall@{K}", "Time saved, server", "In process"), rows)}

{NUM_QUERIES:,} queries are drawn at Zipf {ZIPF} from 3,000 banking77 questions, and search {NUM_DOCUMENTS:,} others by all-MiniLM-L6-v2 vectors.
**{found["repeats"]:.1%} are exact repeats.** A usearch HNSW search takes {microseconds(found["server"])} through a local HTTP server and {microseconds(found["local"])} in process.
The cache starts cold, on disk, and reranks among {FETCHED} documents. Times are medians of three runs.
"""
