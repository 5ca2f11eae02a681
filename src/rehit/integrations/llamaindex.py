"""LlamaIndex's embedding and ingestion caches, on a `rehit.Cache`."""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from rehit.core.entry import Layer, Selector
from rehit.core.extras import needs_extra
from rehit.integrations.misses import PendingMisses
from rehit.integrations.settings import settings_digest
from rehit.library.cache import Cache, checked_cache
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec

with needs_extra("llamaindex", "rehit.integrations.llamaindex"):
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.ingestion import IngestionCache
    from llama_index.core.schema import NodeRelationship, ObjectType
    from llama_index.core.storage.kvstore.types import DEFAULT_COLLECTION, BaseKVStore
    from pydantic import PrivateAttr

__all__ = ["RehitEmbedding", "ingestion_cache"]

_MODEL = "llamaindex"  # what `purge(model=…)` calls the ingestion entries
_CODEC = ResultCodec(ResultTypes(lambda: (NodeRelationship, ObjectType)))


class RehitEmbedding(BaseEmbedding):
    """Caches any `BaseEmbedding`, identified by `model` or its settings. `options` go to `Cache.embedder`.

    LlamaIndex's own `embeddings_cache` keys on the text alone, so it would mix up models, and queries
    with documents.
    """

    _inner: Any = PrivateAttr()
    _cache: Cache = PrivateAttr()
    _options: dict[str, Any] = PrivateAttr()
    _embedders: dict[str, Any] = PrivateAttr(default_factory=dict)

    def __init__(self, embedding: Any, cache: Cache, *, model: str | None = None, **options: Any) -> None:
        checked_cache(cache)
        # The wrapped model divides the misses into batches of its own size.
        super().__init__(
            model_name=settings_digest(embedding) if model is None else model, embed_batch_size=2048
        )
        self._inner, self._cache, self._options = embedding, cache, options

    @classmethod
    def class_name(cls) -> str:
        return "RehitEmbedding"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(RehitEmbedding, model=self.model_name, **self._options), (self._inner, self._cache)

    def _get_text_embeddings(self, texts: list[str]) -> Any:
        return self._embedder(self._inner.get_text_embedding_batch, "document")(texts).tolist()

    async def _aget_text_embeddings(self, texts: list[str]) -> Any:
        return (await self._embedder(self._aembed_texts, "document")(texts)).tolist()

    def _get_text_embedding(self, text: str) -> Any:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> Any:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_query_embedding(self, query: str) -> Any:
        return self._embedder(self._embed_queries, "query")(query).tolist()

    async def _aget_query_embedding(self, query: str) -> Any:
        return (await self._embedder(self._aembed_queries, "query")(query)).tolist()

    def _embed_queries(self, queries: list[str]) -> Any:
        return [self._inner.get_query_embedding(query) for query in queries]

    async def _aembed_queries(self, queries: list[str]) -> Any:
        return [await self._inner.aget_query_embedding(query) for query in queries]

    async def _aembed_texts(self, texts: list[str]) -> Any:
        return await self._inner.aget_text_embedding_batch(texts)

    def _embedder(self, function: Any, role: str) -> Any:
        name = function.__name__
        if name not in self._embedders:
            self._embedders[name] = self._cache.embedder(
                function, model=self.model_name, role=role, **self._options
            )
        return self._embedders[name]


def ingestion_cache(cache: Cache, *, ttl: str | float | None = None, tags: Iterable[str] = ()) -> Any:
    """An `IngestionCache` for `IngestionPipeline(cache=…)`, so that a rerun skips each finished step."""
    return IngestionCache(cache=_IngestionStore(cache, ttl, tags))


class _IngestionStore(BaseKVStore):
    """Holds the results of ingestion steps. Entries expire, so do not use it as a document store."""

    def __init__(self, cache: Cache, ttl: str | float | None, tags: Iterable[str]) -> None:
        self._section = checked_cache(cache)._section(Layer.FUNCTION, _MODEL, ttl, tags)
        self._arguments = cache, ttl, self._section.tags
        self._misses = PendingMisses(self._section)

    def __reduce__(self) -> tuple[Any, ...]:
        return _IngestionStore, self._arguments

    def get(self, key: str, collection: str = DEFAULT_COLLECTION) -> Any:
        section, started, stored_as = self._section, time.perf_counter(), self._key(key, collection)
        entry = section.get(stored_as)
        if (record := self._misses.value_of(stored_as, entry, _CODEC, started)) is None or entry is None:
            return None
        section.meter.saved(entry.seconds)
        return record[2]

    def put(self, key: str, val: dict[str, Any], collection: str = DEFAULT_COLLECTION) -> None:
        section, stored_as = self._section, self._key(key, collection)
        began_at, seconds = self._misses.end(stored_as)
        if value := _CODEC.encode([collection, key, val], "A step of a LlamaIndex pipeline"):
            section.put([section.entry(stored_as, value, began_at, seconds)], seconds)

    def get_all(self, collection: str = DEFAULT_COLLECTION) -> dict[str, Any]:
        entries = self._section.store.scan(
            Selector(layer=Layer.FUNCTION, namespace=self._section.namespace, model=_MODEL)
        )
        records = (_CODEC.decode(entry.value) for entry in entries)  # each a collection, a key and a value
        return {
            record[1]: record[2] for record in records if record is not MISSING and record[0] == collection
        }

    def delete(self, key: str, collection: str = DEFAULT_COLLECTION) -> bool:
        return any(self._section.store.purge(Selector(key=self._key(key, collection))).values())

    async def aget(self, key: str, collection: str = DEFAULT_COLLECTION) -> Any:
        return await asyncio.to_thread(self.get, key, collection)

    async def aput(self, key: str, val: dict[str, Any], collection: str = DEFAULT_COLLECTION) -> None:
        await asyncio.to_thread(self.put, key, val, collection)

    async def aget_all(self, collection: str = DEFAULT_COLLECTION) -> dict[str, Any]:
        return await asyncio.to_thread(self.get_all, collection)

    async def adelete(self, key: str, collection: str = DEFAULT_COLLECTION) -> bool:
        return await asyncio.to_thread(self.delete, key, collection)

    def _key(self, key: str, collection: str) -> str:
        return self._section.key(_MODEL, collection, key)
