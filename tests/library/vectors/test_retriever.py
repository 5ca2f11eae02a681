import time

import numpy as np
import onnxruntime  # noqa: F401  # it crashes if it is first imported after usearch
import pytest
from usearch.index import Index

import rehit
from rehit.library.vectors.proximity import Proximity

DIMENSIONS = 32
NEAR = {"min_similarity": 0.95}


class Corpus:
    def __init__(self):
        self.vectors = np.random.default_rng(1).standard_normal((300, DIMENSIONS), np.float32)
        self.index = Index(ndim=DIMENSIONS, metric="cos", dtype="f32")
        self.index.add(np.arange(300), self.vectors, threads=1)
        self.searches = 0

    def search(self, vector, k=5):
        self.searches += 1
        return self.index.search(np.asarray(vector, np.float32), k, exact=True, threads=1).keys.tolist()


@pytest.fixture
def corpus():
    return Corpus()


def near(vector, cosine, seed=0):
    unit = vector / np.linalg.norm(vector)
    other = np.random.default_rng(seed).standard_normal(len(unit))
    other -= other @ unit * unit
    return cosine * unit + np.sqrt(1 - cosine**2) * other / np.linalg.norm(other)


def test_a_near_query_shares_documents_and_a_far_one_does_not(cache, corpus):
    retrieve, query = cache.retriever(corpus.search, name="docs", version=1, **NEAR), corpus.vectors[0]
    documents = retrieve(query)
    assert retrieve(query.tolist()) == retrieve(near(query, 0.96)) == documents and corpus.searches == 1
    retrieve(near(query, 0.94)), retrieve(-query)
    assert corpus.searches == 3
    assert cache.stats()["hits_by_match"] == {"approximate": 1, "exact": 1}


def test_arguments_names_and_versions_are_never_matched_loosely(cache, corpus):
    retrieve, query = cache.retriever(corpus.search, name="docs", version=1, **NEAR), corpus.vectors[0]
    assert [len(retrieve(query, k=k)) for k in (5, 7, 5)] == [5, 7, 5] and corpus.searches == 2
    cache.retriever(corpus.search, name="other", version=1)(query, k=5)
    assert corpus.searches == 3
    retrieve(query)
    corpus.index.remove(0)
    retrieve.version = 2
    assert 0 not in retrieve(near(query, 0.99)) and corpus.searches == 5
    counted = cache.retriever(corpus.search, name="docs", version=lambda: len(corpus.index))
    counted(query), corpus.index.add(0, query)
    assert counted(query)[0] == 0


def test_a_purge_and_the_ttl_reach_near_queries(cache, corpus):
    retrieve, query = (
        cache.retriever(corpus.search, name="docs", tags=["docs"], version=1, **NEAR),
        corpus.vectors[0],
    )
    retrieve(query)
    assert cache.purge(tag="docs") == 1
    retrieve(near(query, 0.99))
    brief = cache.retriever(corpus.search, name="brief", version=1, **NEAR, ttl="20ms")
    brief(query), time.sleep(0.03), brief(near(query, 0.99))
    assert corpus.searches == 4


def test_another_handle_learns_of_earlier_and_later_queries(cache, corpus, tmp_path):
    retrieve = cache.retriever(corpus.search, name="docs", version=1, **NEAR)
    retrieve(corpus.vectors[0]), cache._store.flush()
    with rehit.Cache(tmp_path / "store") as other:
        theirs = other.retriever(corpus.search, name="docs", version=1, **NEAR)
        theirs(near(corpus.vectors[0], 0.99))
        retrieve(corpus.vectors[1]), cache._store.flush(), other._store.flush()
        theirs(near(corpus.vectors[1], 0.99))
    assert corpus.searches == 2


@pytest.mark.parametrize(("index", "most_searches"), [("flat", 40), ("lsh", 130)])
def test_reranked_results_keep_their_recall(cache, corpus, index, most_searches):
    units = corpus.vectors / np.linalg.norm(corpus.vectors, axis=1, keepdims=True)

    def best(vector, ids):
        return sorted(ids, key=lambda id: -units[id] @ vector)[:5]

    retrieve = cache.retriever(
        lambda vector: corpus.search(vector, 20), name="docs", version=1, **NEAR, index=index, rerank=best
    )
    queries = [near(corpus.vectors[number % 40], 0.99, seed=number) for number in range(400)]
    found = [retrieve(query) for query in queries]
    assert corpus.searches <= most_searches
    assert (
        np.mean([np.isin(corpus.search(query), ids) for query, ids in zip(queries, found, strict=True)])
        > 0.97
    )


def test_the_index_evicts_the_least_recently_used():
    proximity, units = Proximity(3, 0.9, lsh=False), np.eye(5, dtype=np.float32)
    for number in range(5):
        proximity.add(str(number), b"", units[number])
        proximity.touch("0")
    assert [proximity.nearest(b"", unit) for unit in units] == ["0", None, None, "3", "4"]


def test_a_long_scan_finds_what_a_full_one_would():
    vectors = np.random.default_rng(2).standard_normal((700, DIMENSIONS))
    units = np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    proximity = Proximity(600, 0.95, lsh=False)
    for number, unit in enumerate(units):
        proximity.add(str(number), b"", unit)
    for cosine, expected in ((0.951, [None] * 100 + list(map(str, range(100, 700)))), (0.949, [None] * 700)):
        assert [proximity.nearest(b"", np.float32(near(unit, cosine))) for unit in units] == expected


async def test_an_async_search(cache, corpus):
    async def search(vector):
        return corpus.search(vector)

    retrieve = cache.retriever(search, name="docs", version=1, **NEAR)
    assert await retrieve(corpus.vectors[3]) == await retrieve(near(corpus.vectors[3], 0.99))
    assert corpus.searches == 1


def test_odd_vectors_never_match_and_wrong_ones_are_named(cache):
    retrieve = cache.retriever(lambda vector: str(vector), name="docs", **NEAR)
    for vector in ([1, 0], [0, 0], [np.nan, 0], [np.inf, 0], [1, 0, 0]):
        assert retrieve(vector) == str(vector)
    for wrong in ("a question", np.ones((2, 2)), [], None):
        with pytest.raises(rehit.InputError, match="query's vector"):
            retrieve(wrong)
    with pytest.raises(rehit.ConfigError, match="min_similarity"):
        cache.retriever(len, name="docs", min_similarity=95)


def test_a_batch_of_one_and_a_plain_vector_share_nothing(cache):
    retrieve = cache.retriever(lambda vector: np.argmax(vector, axis=-1).tolist(), name="docs")
    assert [retrieve(query) for query in ([0, 1], [[0, 1]], [[0, 1]])] == [1, [1], [1]]
    assert cache.stats()["hits"] == 1


def test_a_search_that_writes_to_its_query_is_remembered_by_the_original(cache):
    def search(vector):
        best = int(vector.argmax())
        vector[:] = vector[::-1].copy()
        return best

    retrieve = cache.retriever(search, name="docs")
    assert [retrieve(np.array(query, "f4")) for query in ([1, 0], [0, 1])] == [0, 1]


def test_a_retriever_counts_in_a_key_by_its_version_now_and_its_reranker(cache, tmp_path):
    @cache.memoize
    def answer(retrieve):
        return retrieve([1, 0])

    def retriever(rerank=None):
        return cache.retriever(
            lambda _: [file.read_text()], name="docs", version=file.read_text, rerank=rerank
        )

    file = tmp_path / "version"
    for version in "12":
        file.write_text(version)
        assert answer(retriever()) == [version]
    assert answer(retriever(lambda _, found: found * 2)) == ["2", "2"]


def test_only_exact_repeats_are_served_by_default(cache):
    retrieve, query = cache.retriever(lambda vector: vector[1], name="docs"), np.array([1, 0.001])
    assert [retrieve(each) for each in (query, query * [1, -1], query)] == [0.001, -0.001, 0.001]
    assert cache.stats()["hits_by_match"] == {"exact": 1}


@pytest.mark.parametrize("options", [{}, {"version": 1}, NEAR])
def test_the_search_counts_by_its_code_and_what_it_captures(cache, options):
    def search_of(user):
        return lambda vector: [user]

    searches = (search_of("u1"), search_of("u2"), lambda vector: ["other"], search_of("u1"))
    found = [cache.retriever(search, name="docs", **options)([1, 0]) for search in searches]
    assert found == [["u1"], ["u2"], ["other"], ["u1"]] and cache.stats()["hits"] == 1


def test_an_index_without_a_version_is_named_in_a_warning(cache, corpus):
    with pytest.warns(rehit.CacheWarning, match="index.*version="):
        cache.retriever(corpus.search, name="docs")
