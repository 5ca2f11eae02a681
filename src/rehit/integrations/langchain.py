"""LangChain's model cache and cached embeddings, on a `rehit.Cache`."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from rehit.core.entry import Entry, Layer, Selector
from rehit.core.extras import needs_extra
from rehit.integrations.misses import PendingMisses
from rehit.integrations.settings import settings_digest
from rehit.library.cache import Cache, checked_cache
from rehit.library.fingerprint import value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import ResultCodec
from rehit.library.notices import warn

with needs_extra("langchain", "rehit.integrations.langchain"):
    from langchain_core.caches import BaseCache
    from langchain_core.embeddings import Embeddings
    from langchain_core.outputs import Generation
    from pydantic import BaseModel

__all__ = ["RehitCache", "RehitEmbeddings"]

_MODEL = "langchain"  # what `purge(model=…)` calls these entries
_CLASS = re.compile(r"<class '([\w.<>]+)'>")
_PLUMBING = re.compile(
    r"<(?:requests\.|[\w.]*(?:client|transport|resources))[\w.]* object at 0x[0-9a-f]+>", re.IGNORECASE
)
_ADDRESS = re.compile(r"<[^<>]*(?:<\w+>[^<>]*)* at 0x[0-9a-fA-F]+>")
# These metadata fields change how a reply is sent back to the model, so they stay in the key.
_READ_METADATA = ("model_provider", "output_version")


class RehitCache(BaseCache):
    """Caches a LangChain model's answers. Pass it to `set_llm_cache`, or as a model's `cache=`."""

    def __init__(self, cache: Cache, *, ttl: str | float | None = None, tags: Iterable[str] = ()) -> None:
        self._section = checked_cache(cache)._section(Layer.ANSWER, _MODEL, ttl, tags)
        self._keys_under = lru_cache(maxsize=256)(self._section.keys_under)
        self._misses = PendingMisses(self._section)

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        started = time.perf_counter()
        key, codec = self._key(prompt, llm_string)
        return self._answer(key, codec, self._section.get(key), started) if key else None

    async def alookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        started = time.perf_counter()
        key, codec = self._key(prompt, llm_string)
        return self._answer(key, codec, await self._section.aget(key), started) if key else None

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

    def _key(self, prompt: str, llm_string: str) -> tuple[str, ResultCodec]:
        """The call's key and codec. The key is empty if the model's settings have no stable hash."""
        settings, class_names, unnamed = _read_settings(llm_string)
        classes = tuple(kind for name in class_names for kind in _loaded_models(name))
        if unnamed:
            warn(f"This model's calls are not cached: its setting {unnamed} has no stable key.")
            return "", _codec(())
        schemas = value_digest(classes) if classes else ""
        messages = _without_bookkeeping(prompt).encode("utf-8", "surrogatepass")
        return self._keys_under(_MODEL, settings, schemas)(messages), _codec(classes)

    def _answer(self, key: str, codec: ResultCodec, entry: Entry | None, started: float) -> Any:
        if (generations := self._misses.value_of(key, entry, codec, started)) and entry:
            self._section.meter.saved(entry.seconds, _tokens(generations))
        return generations

    def _entries(
        self, prompt: str, llm_string: str, generations: Sequence[Generation]
    ) -> tuple[list[Entry], float]:
        key, codec = self._key(prompt, llm_string)
        began_at, seconds = self._misses.end(key)
        if not key or not generations or not all(map(_has_content, generations)):
            return [], 0
        self._section.meter.spent(_tokens(generations), None)
        # LangChain keeps the text in a subclass of str.
        plain = [item.model_copy(update={"text": str.__str__(item.text)}) for item in generations]
        if (value := codec.encode(plain, "A LangChain answer")) is None:
            return [], 0
        return [self._section.entry(key, value, began_at, seconds)], seconds


class RehitEmbeddings(Embeddings):
    """Caches the vectors of any LangChain `Embeddings`.

    Without `model`, the wrapped object's settings identify the model. `options` go to `Cache.embedder`.
    """

    def __init__(
        self, embeddings: Embeddings, cache: Cache, *, model: str | None = None, **options: Any
    ) -> None:
        checked_cache(cache)
        name = settings_digest(embeddings) if model is None else model

        async def aembed_queries(texts: list[str]) -> list[list[float]]:
            return [await embeddings.aembed_query(text) for text in texts]

        def embedder(function: Any, role: str) -> Any:
            return cache.embedder(function, model=name, role=role, **options)

        self._documents = embedder(embeddings.embed_documents, "document")
        self._adocuments = embedder(embeddings.aembed_documents, "document")
        self._query = embedder(lambda texts: list(map(embeddings.embed_query, texts)), "query")
        self._aquery = embedder(aembed_queries, "query")

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(self._documents(texts).tolist())

    def embed_query(self, text: str) -> list[float]:
        return list(self._query(text).tolist())

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return list((await self._adocuments(texts)).tolist())

    async def aembed_query(self, text: str) -> list[float]:
        return list((await self._aquery(text)).tolist())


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


def _has_content(generation: Generation) -> bool:
    message = getattr(generation, "message", None)
    if generation.text or message is None:
        return bool(generation.text)
    return bool(
        message.content or getattr(message, "tool_calls", None) or any(message.additional_kwargs.values())
    )


def _tokens(generations: Sequence[Generation]) -> int:
    usage = getattr(getattr(generations[0], "message", None), "usage_metadata", None) if generations else None
    return int((usage or {}).get("total_tokens", 0))
