import pickle
import queue

import numpy as np
import pytest
import torch

from rehit.core.errors import ConfigError, InputError
from rehit.training import RetrievalCache


class Search:
    def __init__(self):
        self.asked, self.weights = [], 0

    def __call__(self, queries, k=1):
        self.asked += queries
        return [[f"{query}{self.weights}"] * k for query in queries]


def test_a_query_is_searched_once_for_a_retriever_an_index_and_k():
    search = Search()
    cached = RetrievalCache(search, "memory", retriever="r1", index="i1")
    assert cached(["a", "b", "a"]) == [["a0"], ["b0"], ["a0"]]
    assert cached(["b", "c"]) == [["b0"], ["c0"]]
    assert cached(["a"], k=2) == [["a0", "a0"]]
    cached.index = "i2"
    cached(["a"])
    cached.retriever = "r2"
    cached(["a"])
    assert search.asked == list("abcaaa")
    assert (cached.hits, cached.misses) == (1, 6)


def test_results_are_never_staler_than_the_limit_and_a_rerun_sees_the_same(tmp_path):
    def run(steps):
        search = Search()
        cached = RetrievalCache(search, tmp_path, retriever="run-7", index=1, max_stale_steps=2)
        seen = [(cached(["a"], step=search.weights)[0][0], *cached.staleness) for search.weights in steps]
        return seen, len(search.asked)

    seen = [("a1", 0), ("a1", 1), ("a3", 0), ("a3", 1), ("a3", 2), ("a6", 0)]
    assert run(range(1, 7)) == (seen, 3)
    assert run(range(1, 7)) == (seen, 0)
    assert run([0]) == ([("a0", 0)], 1)  # never a result of later weights


def test_a_rerun_with_other_settings_gets_its_own_passages(tmp_path):
    def run(rate):
        weights = torch.zeros(1)
        search = lambda queries: [f"{query}{weights.item():g}" for query in queries]  # noqa: E731
        cached, seen = RetrievalCache(search, tmp_path, retriever="r", index=1, max_stale_steps=9), []
        for step, query in enumerate("abab"):
            seen += cached([query], step=step)
            weights += rate
        return seen, cached.misses

    assert run(1) == (["a0", "b1", "a0", "b1"], 2)
    assert run(5) == (["a0", "b5", "a0", "b5"], 1)
    assert run(1) == (["a0", "b1", "a0", "b1"], 0)


def test_training_that_cannot_be_seen_is_not_shared_between_runs(tmp_path):
    def run(rate):
        server = queue.SimpleQueue()
        search = lambda queries: [server.get() for _ in queries]  # noqa: E731
        cached = RetrievalCache(search, tmp_path, retriever="r", index=1, max_stale_steps=0)
        for step in range(2):
            server = queue.SimpleQueue()
            server.put(step * rate)
            yield from cached(["a"], step=step)

    assert [list(run(1)), list(run(5))] == [[0, 1], [0, 5]]


def test_what_the_search_captures_and_reads_counts(tmp_path, monkeypatch):
    def search(queries):
        return [f"{user} {(tmp_path / 'index').read_text()}" for _ in queries]

    cached = RetrievalCache(search, "memory", retriever="r", index="i")
    for user, index in [("u1", "old"), ("u2", "old"), ("u2", "newer"), ("u1", "old")]:
        (tmp_path / "index").write_text(index)
        assert cached(["a"]) == [f"{user} {index}"]
    monkeypatch.setenv("REHIT_DISABLE", "1")
    assert (cached(["a"]), cached.hits, cached.misses) == (["u1 old"], 1, 3)


def test_a_ttl_bounds_age_in_time():
    search = Search()
    cached = RetrievalCache(search, "memory", retriever="r", index="i", ttl="1h")
    cached(["a"]), cached(["a"])
    later = cached._storage.now() + 3700
    cached._storage._section.clock = lambda: later
    cached(["a"])
    assert search.asked == ["a", "a"]


def nearest(queries, k):
    return list(zip(*torch.as_tensor(queries).topk(k), strict=True))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_vectors_in_and_tensors_out_also_in_a_worker(tmp_path, kind):
    cached, queries = (
        RetrievalCache(nearest, tmp_path, retriever="r", index="i"),
        kind([[1, 3, 2], [9, 7, 8]]),
    )
    cached(queries[:1], 2)
    in_worker = pickle.loads(pickle.dumps(cached))
    torch.testing.assert_close(in_worker(queries, 2), nearest(queries, 2))
    assert in_worker.hits == 1


def test_wrong_calls_name_the_cause():
    cached = RetrievalCache(
        lambda queries: ([1, 2], [3, 4]), "memory", retriever="r", index="i", max_stale_steps=5
    )
    for search, store, cause in [("search", "memory", "takes a function"), (len, 5, "store must be")]:
        with pytest.raises(ConfigError, match=cause):
            RetrievalCache(search, store, retriever="r", index="i")
    with pytest.raises(ConfigError, match="step="):
        cached(["a"])
    with pytest.raises(InputError, match="list of queries"):
        cached("a", step=0)
    with pytest.raises(InputError, match=r"zip\(scores, ids\)"):
        cached(["a", "b"], step=0)


def test_queries_are_taken_by_position_even_from_a_shuffled_table():
    class Column(dict):
        """Indexed by label, as a pandas Series is."""

        iloc, ndim = None, 1

        def tolist(self):
            return list(self.values())

    cached = RetrievalCache(Search(), "memory", retriever="r", index="i")
    assert cached(Column({1: "a", 0: "b"})) == [["a0"], ["b0"]]


def test_a_dict_is_not_a_list_of_queries():
    with pytest.raises(InputError, match="not one dict"):
        RetrievalCache(Search(), "memory", retriever="r", index="i")({"input_ids": [[1], [2]]})
