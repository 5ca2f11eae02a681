"""LlamaIndex's embedding and ingestion caches, on a `rehit.Cache`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rehit.core.disabling import is_disabled
from rehit.core.entry import INTERNAL_TAG, Layer, Selector
from rehit.core.extras import needs_extra
from rehit.integrations.embeddings import CachedModel
from rehit.integrations.misses import Lookup, PendingMisses, callers_in
from rehit.library.cache import Cache, checked_cache
from rehit.library.clients.components import ComponentIdentities, describe_component
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import ResultCodec
from rehit.library.notices import warn
from rehit.library.section import Section

with needs_extra("llamaindex", "rehit.integrations.llamaindex"):
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.ingestion import IngestionCache
    from llama_index.core.schema import NodeRelationship, ObjectType
    from llama_index.core.storage.docstore.utils import doc_to_json, json_to_doc
    from pydantic import PrivateAttr

__all__ = ["RehitEmbedding", "ingestion_cache"]

_MODEL = "llamaindex"  # what `purge(model=…)` calls the ingestion entries
_CODEC = ResultCodec(ResultTypes(lambda: (NodeRelationship, ObjectType)))


class RehitEmbedding(BaseEmbedding):
    """Caches any `BaseEmbedding`. The key covers its present code, settings and account.

    `model` stands for its code and for what cannot be hashed. `options` go to `Cache.embedder`. LlamaIndex's
    own `embeddings_cache` keys on the text alone, so it would mix up models, and queries with documents.
    """

    _model: CachedModel = PrivateAttr()
    _rebuild: tuple[Any, ...] = PrivateAttr()
    _documents: tuple[Any, Any] = PrivateAttr()
    _queries: tuple[Any, Any] = PrivateAttr()

    def __init__(self, embedding: Any, cache: Cache, *, model: str | None = None, **options: Any) -> None:
        cached = CachedModel(embedding, cache, model, options)
        # The wrapped model divides the misses into batches of its own size.
        super().__init__(model_name=cached.name, embed_batch_size=2048)

        async def aembed_queries(queries: list[str]) -> Any:
            return [await embedding.aget_query_embedding(query) for query in queries]

        self._model, self._rebuild = (
            cached,
            (partial(RehitEmbedding, model=model, **options), (embedding, cache)),
        )
        self._documents = cached.embedders(
            embedding.get_text_embedding_batch, embedding.aget_text_embedding_batch, "document"
        )
        self._queries = cached.embedders(
            lambda queries: list(map(embedding.get_query_embedding, queries)), aembed_queries, "query"
        )

    @classmethod
    def class_name(cls) -> str:
        return "RehitEmbedding"

    def __cache_key__(self) -> object:
        return self._model.digest(), self._rebuild[0].keywords.get("match")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rebuild

    def _get_text_embeddings(self, texts: list[str]) -> Any:
        return self._documents[0](texts).tolist()

    async def _aget_text_embeddings(self, texts: list[str]) -> Any:
        return (await self._documents[1](texts)).tolist()

    def _get_text_embedding(self, text: str) -> Any:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> Any:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_query_embedding(self, query: str) -> Any:
        return self._queries[0](query).tolist()

    async def _aget_query_embedding(self, query: str) -> Any:
        return (await self._queries[1](query)).tolist()


def ingestion_cache(
    cache: Cache, *, ttl: str | float | None = None, tags: Iterable[str] = (), version: object = None
) -> Any:
    """Return a cache for `IngestionPipeline(cache=…)`. A rerun then skips each finished step.

    `version` stands for the code of the steps, and for any setting that has no stable hash.
    """
    steps = _IngestionCache()
    steps._section = checked_cache(cache)._section(Layer.FUNCTION, _MODEL, ttl, tags)
    steps._identities = ComponentIdentities(version)
    steps._rebuild = partial(ingestion_cache, ttl=ttl, tags=steps._section.tags, version=version), (cache,)
    return steps


class _IngestionCache(IngestionCache):
    """Keys a step by its code, its settings and the whole of its input nodes.

    LlamaIndex's own key holds only the nodes' text and the step's printed settings.
    """

    _section: Section = PrivateAttr()
    _identities: ComponentIdentities = PrivateAttr()
    _misses: PendingMisses = PrivateAttr(default_factory=PendingMisses)
    _rebuild: tuple[Any, ...] = PrivateAttr()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._rebuild

    def get(self, key: str, collection: str | None = None) -> Sequence[Any] | None:
        if (lookup := self._begin(key, collection)) is None:
            return None
        entry = lookup.section.get(lookup.key)
        if (nodes := lookup.value_of(entry)) is None or entry is None:
            self._misses.add(key, lookup)
            return None
        self._section.meter.saved(entry.seconds)
        return [json_to_doc(node) for node in nodes]

    def put(self, key: str, nodes: Sequence[Any], collection: str | None = None) -> None:
        lookup = self._misses.take(key)
        if (step := _running_step()) is None:  # the program stores nodes itself
            lookup = lookup or self._begin(key, collection)
        elif "transform" in step:
            self._identities.of(step["transform"])  # reads its settings again
        if lookup is not None:
            stored = [doc_to_json(node) for node in nodes]
            lookup.section.put(*lookup.entries(stored, "A step of a LlamaIndex pipeline"))

    def clear(self, collection: str | None = None) -> None:
        self._section.store.purge(
            Selector(namespace=self._section.namespace, model=_MODEL, tags=(self._tag_of(collection),))
        )

    def _begin(self, key: str, collection: str | None) -> Lookup | None:
        """None if the step cannot be cached."""
        if is_disabled():
            return None
        tag = self._tag_of(collection)
        section = replace(self._section, tags=(*self._section.tags, tag))
        if (step := _running_step()) is None:
            return Lookup(section, _CODEC, (tag, key))
        try:
            nodes, transform = step["nodes"], step["transform"]
            inputs = value_digest(([doc_to_json(node) for node in nodes], step["kwargs"]), describe_component)
        except (KeyError, UnstableValueError) as error:
            warn(f"A step of a LlamaIndex pipeline was not cached: its input has no stable key ({error}).")
            return None
        texts = (text for node in nodes for text in node.metadata.values() if isinstance(text, str))
        return Lookup(section, _CODEC, (tag, inputs), self._identities.of(transform), texts)

    def _tag_of(self, collection: str | None) -> str:
        return f"{INTERNAL_TAG}{_MODEL}:{value_digest(collection or self.collection)}"


def _running_step() -> dict[str, Any] | None:
    """The variables of the pipeline's function that is calling the cache."""
    return next(callers_in("llama_index.core.ingestion.pipeline"), None)
