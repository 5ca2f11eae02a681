"""`rehit.Cache`: the library's entry point."""

import functools
import inspect
import logging
import os
import re
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

import msgspec

from rehit.admin import purging
from rehit.core.entry import INTERNAL_TAG, Layer
from rehit.core.errors import ConfigError
from rehit.core.extras import needs_extra
from rehit.core.units import parse_ttl
from rehit.library.checks import checked_namespace, checked_tags, is_async
from rehit.library.fingerprint.functions import SUBJECT
from rehit.library.fingerprint.origins import outline, qualified_name
from rehit.library.fingerprint.values import plain_digest
from rehit.library.functions.batch import run_async_batch, run_batch
from rehit.library.functions.computation import LEASE_SECONDS, Computation
from rehit.library.functions.memoize import AsyncMemo, Decorator, Memoized, Parameters, Result, SyncMemo
from rehit.library.section import Section
from rehit.pipeline.single_flight import SingleFlight
from rehit.settings.cache import CacheSettings, cache_settings
from rehit.settings.sources import suggestion

if TYPE_CHECKING:
    from rehit.library.clients.pipeline_thread import PipelineThread
    from rehit.library.vectors.embedder import AsyncEmbedder, Embedder

logger = logging.getLogger("rehit")

Client = TypeVar("Client")
Duration = str | float | None


class Cache:
    """Caches SDK calls, functions, embeddings and searches inside a program.

    It is safe across threads, forks and event loops.

    `store` is a folder, "memory" or a Redis URL; None is the user's cache folder. `settings` are the keys
    of rehit.toml, such as `ttl="1h"`, `max_size="200MB"`, `compress=True` or `semantic=True`. They override
    the REHIT_* variables, which override the file that `config` names.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        namespace: str = "",
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if store is not None and not (isinstance(store, str | os.PathLike) and os.fspath(store).strip()):
            raise ConfigError(f"the store must be a folder, 'memory' or a Redis URL, not {store!r}")
        self._arguments = {"store": store, "namespace": namespace, "config": config, **settings}
        self._namespace = checked_namespace(namespace)
        functions = {
            name: settings.pop(name) for name in ("embedder", "judge") if callable(settings.get(name))
        }
        given = {name: value for name, value in settings.items() if value is not None}
        if store is not None:
            given["store"] = store if isinstance(store, str) else os.path.abspath(os.path.expanduser(store))
        self._settings = _read_settings(config, given)
        self._semantic = msgspec.structs.replace(self._settings.semantic_options(), **functions)
        self._store = self._settings.open_store()
        self._arguments["store"] = self._store.folder or self._settings.store
        self._flights: SingleFlight[Computation] = SingleFlight(self._store, LEASE_SECONDS)
        self._token = os.urandom(16)
        _open_caches[self._token] = self

    def wrap(
        self,
        client: Client,
        *,
        ttl: Duration = None,
        tags: Iterable[str] = (),
        namespace: str | None = None,
        service: str | None = None,
    ) -> Client:
        """Return a caching copy of an SDK client or LangChain chat model.

        It takes the clients of openai, anthropic, google-genai, ollama and boto3, sync or async.
        `service` names the upstream in keys, as with `rehit serve --service`.
        """
        from rehit.library.clients.wrap import wrap
        from rehit.library.clients.wrapping import Wrapping

        tags = checked_tags(tags)
        controls = {
            b"rehit-ttl": "" if ttl is None else f"{parse_ttl(ttl):f}",
            b"rehit-run": os.environ.setdefault("REHIT_RUN_ID", os.urandom(12).hex()),
            b"rehit-tags": ", ".join(tags),
            b"rehit-namespace": self._namespace if namespace is None else checked_namespace(namespace),
        }
        headers = [(name, value.encode()) for name, value in controls.items() if value]
        generations = self._section(Layer.ANSWER, "langchain", ttl, tags)
        generations.namespace = controls[b"rehit-namespace"]
        return wrap(client, Wrapping(self._pipeline, service, headers, generations))  # type: ignore[no-any-return]

    @overload
    def memoize(
        self, function: Callable[Parameters, Result], /, **options: Any
    ) -> Memoized[Parameters, Result]: ...

    @overload
    def memoize(self, /, **options: Any) -> Decorator: ...

    def memoize(  # type: ignore[misc]
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        ttl: Duration = None,
        tags: Iterable[str] = (),
        version: object = None,
        ignore: Collection[str] = (),
        validate: Callable[[Any], Any] | None = None,
        retries: int = 0,
        match: str = "exact",
    ) -> Any:
        """Cache a function's results, sync or async. It gains `refresh`, `invalidate`, `clear` and `batch`.

        `version` stands for its code and for captured objects that cannot be hashed. `ignore` names
        arguments to leave out of the key. A result that fails `validate` is tried `retries` times more, and
        is returned but not stored. `match` may be "image" or "audio".
        """
        tags = checked_tags(tags)

        def decorate(function: Callable[..., Any]) -> Any:
            if not callable(function) or isinstance(function, classmethod | staticmethod):
                raise ConfigError(f"memoize takes a function, and its options by name; got {function!r}")
            section = self._section(Layer.FUNCTION, qualified_name(function), ttl, tags)
            if section.model.endswith("<lambda>"):  # lambdas share a name, and `clear` must tell them apart
                section.tags += (f"{INTERNAL_TAG}lambda:{plain_digest(outline(function)).hex()}",)
            is_awaited = is_async(function) or inspect.isasyncgenfunction(function)
            kind, batch = (AsyncMemo, run_async_batch) if is_awaited else (SyncMemo, run_batch)
            memo: Any = kind(
                function,
                section,
                self._flights,
                version=version,
                ignore=ignore,
                validate=validate,
                retries=retries,
                lookalikes=_lookalikes(section, match, ("exact", "image", "audio")),
            )
            wrapper = memo.wrapper()
            wrapper.refresh, wrapper.batch = memo.refresh, functools.partial(batch, memo)
            wrapper.invalidate, wrapper.clear = memo.invalidate, memo.clear
            setattr(wrapper, SUBJECT, memo.identity.subject)
            return wrapper

        return decorate if function is None else decorate(function)

    @overload
    def embedder(self, source: Callable[..., Awaitable[Any]], /, **options: Any) -> "AsyncEmbedder": ...

    @overload
    def embedder(self, source: object, /, **options: Any) -> "Embedder": ...

    def embedder(  # type: ignore[misc]
        self,
        source: Any,
        /,
        *,
        model: str | None = None,
        role: str = "",
        match: str = "exact",
        ttl: Duration = None,
        tags: Iterable[str] = (),
    ) -> Any:
        """Cache a SentenceTransformer or an embedding function. The function maps n items to an (n, d) array.

        `model` stands for the code and for what cannot be hashed. Each `role`, such as "query", has
        entries of its own. `match` may be "near-duplicate", "sentences", "image" or "audio".
        """
        with needs_extra("embeddings", "cache.embedder"):
            from rehit.library.vectors.embedder import AsyncEmbedder, Embedder
            from rehit.library.vectors.encoders import encoder_for

        encoder = encoder_for(source, model, role)
        section = self._section(Layer.EMBEDDING, encoder.model, ttl, tags)
        lookalikes = _lookalikes(section, match, ("exact", "sentences", "near-duplicate", "image", "audio"))
        kind = AsyncEmbedder if is_async(encoder.function) else Embedder
        return kind(encoder, section, role, match, lookalikes)

    def retriever(
        self,
        search: Callable[..., Any],
        /,
        *,
        name: str,
        min_similarity: float = 1,
        version: object = None,
        index: str = "flat",
        capacity: int = 2000,
        rerank: Callable[[Any, Any], Any] | None = None,
        ttl: Duration = None,
        tags: Iterable[str] = (),
    ) -> Any:
        """Cache a search from a query vector to documents.

        `name` and `version` name the corpus. With a `min_similarity` below 1, a query within that cosine of
        an earlier one gets its documents; `index` is then "flat" or "lsh", and holds `capacity` queries.
        `rerank(vector, documents)` is applied to every result, stored or new.
        """
        with needs_extra("embeddings", "cache.retriever"):
            from rehit.library.vectors.retriever import AsyncRetriever, Retriever

        if not callable(search) or not isinstance(name, str) or not name.strip():
            raise ConfigError("retriever takes a function of a query vector, and name= for the corpus")
        section = self._section(Layer.RETRIEVAL, name, ttl, tags)
        return (AsyncRetriever if is_async(search) else Retriever)(
            search,
            section,
            version=version,
            min_similarity=min_similarity,
            index=index,
            capacity=capacity,
            rerank=rerank,
        )

    def purge(
        self,
        *,
        key: str | None = None,
        tag: str | None = None,
        namespace: str | None = None,
        model: str | None = None,
        tenant: str | None = None,
        credential: str | None = None,
        user: str | None = None,
        pinned: bool = False,
        all: bool = False,
    ) -> int:
        """Erase the entries that match every filter. It reaches every layer and process. Returns how many.

        A purge by model spares pinned entries, unless `pinned` is true. In a cache that has a namespace,
        `all` means all of that namespace.
        """
        values = (key, tag, namespace, model, tenant, credential, user)
        filters = dict(zip(purging.FILTERS, values, strict=True))
        if all and self._namespace and set(values) == {None}:
            filters["namespace"], all = self._namespace, False
            logger.warning("Only the namespace %r is purged, since this cache is in it.", self._namespace)
        report = purging.purge_and_report(self._store, **filters, pinned=pinned, all=all)
        if spared := report.get("pinned_spared"):
            logger.warning("The purge spared %d pinned entries. Add pinned=True to erase them.", spared)
        return int(report["purged"])

    def stats(self) -> dict[str, Any]:
        """Return what `rehit stats --json` prints. The totals cover every process that uses the store."""
        from rehit.admin.stats import read_stats

        return read_stats(self._store)

    def close(self) -> None:
        """Write what is queued and stop the threads. This also happens when the program ends."""
        if "_pipeline" in vars(self):
            self._pipeline.close()
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __cache_key__(self) -> str:
        return "rehit.Cache"  # a function's results do not depend on which cache it mentions

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the same store, so a cache can be handed to a pool's workers."""
        return _reopened, (self._token, self._arguments)

    @functools.cached_property
    def _pipeline(self) -> "PipelineThread":
        from rehit.library.clients.pipeline_thread import PipelineThread

        options = msgspec.structs.replace(self._settings.pipeline_options(), leases=self._store.is_shared)
        return PipelineThread(self._store, options, self._semantic)

    def _section(self, layer: str, model: str, ttl: Duration, tags: Iterable[str]) -> Section:
        seconds = self._settings.ttl if ttl is None else parse_ttl(ttl)
        return Section(self._store, layer, self._namespace, model, seconds, checked_tags(tags))


def checked_cache(cache: Any) -> Cache:
    if not isinstance(cache, Cache):
        raise ConfigError(f"cache must be a rehit.Cache, not a {type(cache).__name__}")
    return cache


def _lookalikes(section: Section, match: str, choices: tuple[str, ...]) -> Any:
    if match not in choices:
        raise ConfigError(f"match must be one of {', '.join(choices)}, not {match!r}")
    if match in ("exact", "sentences"):
        return None
    with needs_extra("media", f"match={match!r}"):
        from rehit.library.approximate.lookalikes import LookAlikes

    return LookAlikes(match, section)


def _read_settings(config: str | os.PathLike[str] | None, given: dict[str, Any]) -> CacheSettings:
    known = CacheSettings.__struct_fields__
    for name in given.keys() - known:
        raise ConfigError(f"Cache has no setting {name!r}{suggestion(name, known)}")
    try:
        settings = cache_settings(None if config is None else os.fspath(config), given)
        settings.semantic_options()
    except ConfigError as error:  # the message names flags, so rewrite them as arguments
        raise ConfigError(
            re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        ) from None
    return settings


_open_caches: "weakref.WeakValueDictionary[bytes, Cache]" = weakref.WeakValueDictionary()


def _reopened(token: bytes, arguments: dict[str, Any]) -> Cache:
    if (cache := _open_caches.get(token)) is None:
        cache = _open_caches[token] = Cache(**arguments)
    return cache
