import pickle

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.ingestion import IngestionPipeline
from llama_index.core.node_parser import SentenceSplitter

import rehit
from rehit.integrations.llamaindex import RehitEmbedding, ingestion_cache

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
