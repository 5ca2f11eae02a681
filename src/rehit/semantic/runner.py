"""Runs the semantic cache's blocking work off the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rehit.core.errors import InputError, MissingExtraError
from rehit.pipeline.exchange import Call, Upstream
from rehit.semantic.embedders.base import Embedder, FunctionEmbedder
from rehit.semantic.embedders.factory import open_embedder, open_models
from rehit.semantic.lookup.cache import SemanticCache
from rehit.semantic.options import SemanticOptions, upstream_model
from rehit.semantic.upstream_calls import UpstreamCalls
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 10
_PAUSE_SECONDS = 10  # after a model hung, or would not load
_LOG_SECONDS = 60


class CacheRunner:
    """Opens the semantic cache and runs it in threads. A failure or a timeout becomes a miss."""

    def __init__(
        self, store: TieredStore, options: SemanticOptions, upstream_calls: UpstreamCalls, offline: bool
    ) -> None:
        self.problem: str | None = None
        self._store, self._options = store, options
        self._upstream_calls, self._offline = upstream_calls, offline
        self._remote_model = upstream_model(options.embedder)
        self._threads = ThreadPoolExecutor(16 if self._remote_model else 4, "rehit-semantic")
        self._feed_thread = ThreadPoolExecutor(1, "rehit-semantic-feed")
        self._rebuild_thread = ThreadPoolExecutor(1, "rehit-semantic-rebuild")
        self._current = threading.local()  # holds the call whose credentials a thread uses upstream
        self.cache: SemanticCache | None = None
        self._open_lock = threading.Lock()
        self._local_embedder: Embedder | None = None  # kept, so that a failed open does not load it again
        self._paused_until: dict[str, float] = {}  # by tenant for an upstream embedder, else under ""
        self._logged_at = -float(_LOG_SECONDS)

    async def start(self) -> None:
        """Loads a local embedder. An upstream embedder needs credentials, so it waits for the first call."""
        if not self._remote_model:
            try:
                await asyncio.get_running_loop().run_in_executor(self._threads, self._open_cache)
            except (MissingExtraError, InputError):
                raise
            except Exception as error:
                self._failed(error)

    async def run(
        self, work: Callable[[SemanticCache], Result], call: Call, upstream: Upstream
    ) -> Result | None:
        """Returns the result of `work`, or None if the work failed or took too long."""
        caller = call.scope.tenant if self._remote_model else ""
        if time.monotonic() < self._paused_until.get(caller, 0):
            return None
        loop = asyncio.get_running_loop()

        def in_thread() -> Result:
            self._current.caller = (loop, call, upstream)
            try:
                return work(self.cache or self._open_cache())
            finally:
                self._current.caller = None

        try:
            async with asyncio.timeout(None if self._offline else _TIMEOUT_SECONDS):
                result = await loop.run_in_executor(self._threads, in_thread)
        except Exception as error:
            self._failed(error, caller)
            return None
        self.problem = None
        return result

    def close(self) -> None:
        if self.cache is not None:
            self.cache.close()
        for threads in (self._threads, self._feed_thread, self._rebuild_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    def _open_cache(self) -> SemanticCache:
        with self._open_lock:
            if self.cache is None:
                remote = None
                if self._remote_model:
                    remote = FunctionEmbedder(self._embed_upstream, self._options.embedder)
                    self._local_embedder = self._local_embedder or open_embedder()
                models = open_models(self._options, remote, self._local_embedder)
                threads = () if self._offline else (self._feed_thread, self._rebuild_thread)
                submitters = (partial(_submit, thread) for thread in threads)
                self.cache = SemanticCache(self._store, self._options, models, *submitters)
            return self.cache

    def _embed_upstream(self, texts: list[str]) -> Any:
        loop, call, upstream = self._current.caller
        vectors = self._upstream_calls.embed(call, upstream, self._remote_model, texts)
        return asyncio.run_coroutine_threadsafe(vectors, loop).result(_TIMEOUT_SECONDS)

    def _failed(self, error: Exception, caller: str = "") -> None:
        self._store.counters.add("semantic_failures", part="embedder")
        cause, now = str(error) or type(error).__name__, time.monotonic()
        self.problem = f"Caching exactly only, since the embedder failed: {cause}"
        if isinstance(error, TimeoutError) or (self.cache is None and not self._remote_model):
            self._paused_until = {name: until for name, until in self._paused_until.items() if until > now}
            self._paused_until[caller] = now + _PAUSE_SECONDS
        if now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            log.warning("%s", self.problem, exc_info=log.isEnabledFor(logging.DEBUG))


def _submit(threads: ThreadPoolExecutor, task: Callable[[], object]) -> None:
    def attempt() -> None:
        try:
            task()
        except Exception:
            log.exception("The semantic cache's background work failed.")

    with suppress(RuntimeError):  # the executor has been shut down
        threads.submit(attempt)
