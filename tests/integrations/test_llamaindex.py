import pickle

import pytest
from llama_index.core import Document, VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import TransformComponent

import rehit
from rehit.integrations.llamaindex import RehitEmbedding, ingestion_cache

pytestmark = pytest.mark.filterwarnings("error::rehit.CacheWarning")

seen = []


class Letters(BaseEmbedding):
    def _get_text_embedding(self, text):
        seen.append(text)
        return [text.count(letter) + 0.1 for letter in "abc"]

    def _get_query_embedding(self, query):
        return self._get_text_embedding(f"query: {query}")

    async def _aget_query_embedding(self, query):
        return self._get_query_embedding(query)


def documents():
    return [Document(text=text, id_=text) for text in ("aaa", "bbb")]


async def test_an_index_is_rebuilt_without_the_model_and_queries_stay_apart(store):
    seen.clear()
    for _ in range(2):
        embedding = RehitEmbedding(Letters(model_name="v1"), store)
        index = VectorStoreIndex(documents(), embed_model=embedding)
        assert index.as_retriever(similarity_top_k=1).retrieve("bbb")[0].get_content() == "bbb"
    await embedding.aget_query_embedding("bbb"), await embedding.aget_text_embedding_batch(["aaa"])
    assert pickle.loads(pickle.dumps(embedding)).get_text_embedding("aaa") == [3.1, 0.1, 0.1]
    assert seen == ["aaa", "bbb", "query: bbb"]
    RehitEmbedding(Letters(model_name="v2"), store).get_text_embedding("aaa")
    assert len(seen) == 4


def test_a_pipeline_skips_its_finished_steps_after_a_restart(tmp_path):
    def run(cache):
        steps = [SentenceSplitter(tokenizer=str.split), Letters()]
        return IngestionPipeline(transformations=steps, cache=ingestion_cache(cache)).run(
            documents=documents()
        )

    seen.clear()
    with rehit.Cache(tmp_path) as cache:
        first = run(cache)
    with rehit.Cache(tmp_path) as cache:
        assert run(cache) == first and first[0].embedding and len(seen) == 2
        pickle.loads(pickle.dumps(ingestion_cache(cache))).clear()
        assert cache.stats()["entries"] == 0


def ingest(store, *steps, documents=documents):
    return IngestionPipeline(transformations=list(steps), cache=ingestion_cache(store)).run(
        documents=documents()
    )


def test_equal_text_under_another_id_keeps_its_own_id(store):
    for name in "aba":
        nodes = ingest(
            store, SentenceSplitter(), documents=lambda name=name: [Document(text="Same.", id_=name)]
        )
        assert [node.ref_doc_id for node in nodes] == [name]
    assert store.stats()["hits"] == 1


async def test_a_steps_present_code_and_settings_count_and_its_own_counter_does_not(store):
    class Clean(TransformComponent):
        suffix: str = ""
        calls: int = 0

        def __call__(self, nodes, **_):
            self.calls += 1
            for node in nodes:
                node.set_content(tidy(node.text) + self.suffix)
            return nodes

    step, tidy = Clean(), lambda text: text.upper()
    pipeline = IngestionPipeline(transformations=[step], cache=ingestion_cache(store))
    assert (
        pipeline.run(documents=documents())[0].text
        == (await pipeline.arun(documents=documents()))[0].text
        == "AAA"
    )
    assert step.calls == 1
    tidy = lambda text: text.title()  # noqa: E731
    assert pipeline.run(documents=documents())[0].text == "Aaa"
    step.suffix = "!"
    assert pipeline.run(documents=documents())[0].text == "Aaa!"


def test_a_function_that_a_stock_step_keeps_privately_counts(store):
    def chunks(tokenizer):
        splitter = SentenceSplitter(chunk_size=60, chunk_overlap=0, tokenizer=tokenizer)
        return len(ingest(store, splitter, documents=lambda: [Document(text="Some words. " * 20, id_="a")]))

    assert chunks(lambda text: text.split()) == 1 < chunks(lambda text: list(text))


def test_a_cached_embedding_is_a_step_like_any_other(store, monkeypatch):
    seen.clear()
    for name in ("v1", "v1", "v2"):
        assert ingest(store, RehitEmbedding(Letters(model_name=name), store))[0].embedding == [3.1, 0.1, 0.1]
    assert len(seen) == 4
    monkeypatch.setenv("REHIT_DISABLE", "1")
    ingest(store, RehitEmbedding(Letters(model_name="v1"), store))
    assert len(seen) == 6
