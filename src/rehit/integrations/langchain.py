"""LangChain's model cache and cached embeddings, on a `rehit.Cache`."""

import asyncio
import json
import re
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from rehit.core.disabling import is_disabled
from rehit.core.entry import Entry, Layer, Selector
from rehit.core.extras import needs_extra
from rehit.integrations.embeddings import CachedModel
from rehit.integrations.misses import Lookup, PendingMisses, callers_in
from rehit.library.cache import Cache, checked_cache
from rehit.library.clients.components import ComponentIdentities
from rehit.library.fingerprint import value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import ResultCodec
from rehit.library.notices import warn

with needs_extra("langchain", "rehit.integrations.langchain"):
    from langchain_core.caches import BaseCache
    from langchain_core.embeddings import Embeddings
    from langchain_core.language_models import BaseLanguageModel
    from langchain_core.outputs import Generation
    from pydantic import BaseModel

    from rehit.library.clients.langchain_generations import has_content, storable, tokens_of

__all__ = ["RehitCache", "RehitEmbeddings"]

_MODEL = "langchain"  # what `purge(model=…)` calls these entries
_CLASS = re.compile(r"<class '([\w.<>]+)'>")
_PLUMBING = re.compile(
    r"<(?:requests\.|[\w.]*(?:client|transport|resources))[\w.]* object at 0x[0-9a-f]+>", re.IGNORECASE
)
_ADDRESS = re.compile(r"<[^<>]*(?:<\w+>[^<>]*)* at 0x[0-9a-fA-F]+>")
_NAMES_A_MODEL = re.compile(r"""\('_type', |"lc": 1""")
# These metadata fields change how a reply is sent back to the model, so they stay in the key.
_READ_METADATA = ("model_provider", "output_version")


class RehitCache(BaseCache):
    """Caches a LangChain model's answers. Pass it to `set_llm_cache`, or as a model's `cache=`.

    `version` stands for the code of a custom model, and for any setting that has no stable hash.
    """

    def __init__(
        self,
        cache: Cache,
        *,
        ttl: str | float | None = None,
        tags: Iterable[str] = (),
        version: object = None,
    ) -> None:
        self._section = checked_cache(cache)._section(Layer.ANSWER, _MODEL, ttl, tags)
        self._identities = ComponentIdentities(version)
        self._misses = PendingMisses()

    def __cache_key__(self) -> str:
        return "rehit.RehitCache"  # a model's answers do not depend on which cache it has

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        if (lookup := self._begin(prompt, llm_string)) is None:
            return None
        return self._answer(prompt, llm_string, lookup, self._section.get(lookup.key))

    async def alookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        if (lookup := self._begin(prompt, llm_string)) is None:
            return None
        return self._answer(prompt, llm_string, lookup, await self._section.aget(lookup.key))

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        self._section.put(*self._entries(prompt, llm_string, return_val))

    async def aupdate(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        await self._section.aput(*self._entries(prompt, llm_string, return_val))

    def clear(self, **kwargs: Any) -> None:
        """Erase LangChain's answers in this namespace, and nothing else in the store."""
        self._section.store.purge(
            Selector(layer=Layer.ANSWER, namespace=self._section.namespace, model=_MODEL)
        )

    async def aclear(self, **kwargs: Any) -> None:
        await asyncio.to_thread(self.clear)

    def _begin(self, prompt: str, llm_string: str) -> Lookup | None:
        """None if the call cannot be cached."""
        if is_disabled():
            return None
        settings, class_names, unnamed = _read_settings(llm_string)
        if unnamed:
            warn(f"This model's calls are not cached: its setting {unnamed} has no stable key.")
            return None
        if (model := _calling_model()) is None and _NAMES_A_MODEL.search(llm_string):
            warn(
                "A call was not cached: RehitCache can tell a model's account only when that model calls it."
            )
            return None
        classes = tuple(kind for name in class_names for kind in _loaded_models(name))
        messages = _without_bookkeeping(prompt).encode("utf-8", "surrogatepass")
        parts = settings, value_digest(classes) if classes else "", messages
        return Lookup(
            self._section, _codec(classes), parts, None if model is None else self._identities.of(model)
        )

    def _answer(
        self, prompt: str, llm_string: str, lookup: Lookup, entry: Entry | None
    ) -> list[Generation] | None:
        generations: list[Generation] | None = lookup.value_of(entry)
        if generations is None or entry is None:
            self._misses.add((id(_calling_model()), prompt, llm_string), lookup)
            return None
        self._section.meter.saved(entry.seconds, tokens_of(generations))
        for generation in generations:
            # LangGraph replaces a message in a thread by any later one with the same id.
            if getattr(getattr(generation, "message", None), "id", None):
                generation.message.id = f"lc_run--{uuid.uuid4()}"
        return generations

    def _entries(
        self, prompt: str, llm_string: str, generations: Sequence[Generation]
    ) -> tuple[list[Entry], float]:
        model = _calling_model()
        lookup = self._misses.take((id(model), prompt, llm_string))
        if model is not None:
            self._identities.of(model)  # reads its settings again
        elif lookup is None:  # the program stores an answer itself
            lookup = self._begin(prompt, llm_string)
        if lookup is None or not generations or not all(map(has_content, generations)):
            return [], 0
        self._section.meter.spent(tokens_of(generations), None)
        return lookup.entries(storable(generations), "A LangChain answer")


class RehitEmbeddings(Embeddings):
    """Caches any LangChain `Embeddings`. The key covers its present code, settings and account.

    `model` stands for its code and for what cannot be hashed. `options` go to `Cache.embedder`.
    """

    def __init__(
        self, embeddings: Embeddings, cache: Cache, *, model: str | None = None, **options: Any
    ) -> None:
        self._model = CachedModel(embeddings, cache, model, options)

        async def aembed_queries(texts: list[str]) -> list[list[float]]:
            return [await embeddings.aembed_query(text) for text in texts]

        self._documents, self._adocuments = self._model.embedders(
            embeddings.embed_documents, embeddings.aembed_documents, "document"
        )
        self._query, self._aquery = self._model.embedders(
            lambda texts: list(map(embeddings.embed_query, texts)), aembed_queries, "query"
        )

    def __cache_key__(self) -> str:
        return self._model.digest()

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(self._documents(texts).tolist())

    def embed_query(self, text: str) -> list[float]:
        return list(self._query(text).tolist())

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return list((await self._adocuments(texts)).tolist())

    async def aembed_query(self, text: str) -> list[float]:
        return list((await self._aquery(text)).tolist())


def _calling_model() -> Any:
    found = (variables.get("self") for variables in callers_in("langchain_core.language_models."))
    return next((model for model in found if isinstance(model, BaseLanguageModel)), None)


@lru_cache(maxsize=256)
def _read_settings(llm_string: str) -> tuple[str, list[str], str]:
    """The settings without HTTP clients, the classes that they name, and any object with no stable key."""
    settings = _PLUMBING.sub("<client>", llm_string)
    unnamed = _ADDRESS.search(settings)
    return settings, _CLASS.findall(settings), re.sub(r" at 0x\w+", "", unnamed[0]) if unnamed else ""


def _loaded_models(name: str) -> list[type]:
    """LangChain shows an output schema by its name alone, and a changed schema must not hit."""
    module, _, attribute = name.rpartition(".")
    if isinstance(kind := getattr(sys.modules.get(module), attribute, None), type):
        return [kind]
    return [kind for kind in _descendants(BaseModel) if f"{kind.__module__}.{kind.__qualname__}" == name]


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from _descendants(child)


@lru_cache(maxsize=64)
def _codec(schemas: tuple[type, ...]) -> ResultCodec:
    return ResultCodec(ResultTypes(lambda: (Generation, *schemas)))


def _without_bookkeeping(prompt: str) -> str:
    """The messages without their ids, usage and timings, which never reach a model."""
    if not prompt.startswith('[{"lc"') or not ('_metadata"' in prompt or '"id": "' in prompt):
        return prompt
    try:
        messages = json.loads(prompt)
        for message in messages:
            fields = message["kwargs"]
            metadata = fields.pop("response_metadata", {})
            if kept := {name: metadata[name] for name in _READ_METADATA if name in metadata}:
                fields["response_metadata"] = kept
            fields.pop("usage_metadata", None)
            fields.pop("id", None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return prompt
    return json.dumps(messages)
