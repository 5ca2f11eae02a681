"""The gateway's pipeline on an event loop of its own, so that any thread or loop can call it."""

import asyncio
import logging
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from rehit.pipeline.exchange import Reply, Request, Upstream
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.pipeline import Pipeline
from rehit.semantic.factory import open_matcher
from rehit.semantic.options import SemanticOptions
from rehit.stores.lifecycle import follow_exit, on_fork
from rehit.stores.tiered.store import TieredStore

log = logging.getLogger("rehit")

T = TypeVar("T")
Submit = Callable[[Coroutine[Any, Any, Any]], "Future[Any]"]

_STOP_SECONDS = 15.0

# A forked child must not finalise its parent's loops: they share the kernel's list of watched sockets.
_inherited: list[object] = []


class _Executor(ThreadPoolExecutor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:  # pools close when the main thread ends, and other threads may still be calling
            done: Future[T] = Future()
            done.set_result(function(*args, **kwargs))
            return done


class _Running:
    def __init__(self, store: TieredStore, options: PipelineOptions, semantic: SemanticOptions) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_Executor(thread_name_prefix="rehit"))
        self._thread = threading.Thread(target=self._serve, name="rehit-pipeline", daemon=True)
        self._thread.start()

        async def build() -> Pipeline:
            matcher = open_matcher(store, semantic, options.prices)
            await matcher.start()
            return Pipeline(store, options, matcher)

        try:
            self.pipeline = asyncio.run_coroutine_threadsafe(build(), self.loop).result()
        except BaseException:
            self.loop.call_soon_threadsafe(self.loop.stop)
            raise

    def stop(self) -> None:
        """Any thread may call this, since the garbage collector does."""
        asyncio.run_coroutine_threadsafe(self._finish(), self.loop)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_SECONDS)

    def _serve(self) -> None:
        self.loop.run_forever()
        self.loop.close()

    async def _finish(self) -> None:
        try:
            await self.pipeline.aclose()
        except Exception:
            log.exception("The cache did not close cleanly.")
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self.loop.stop()


class PipelineThread:
    """Runs the pipeline in a background thread for wrapped clients.

    The thread starts on first use, and again after a fork or a `close`.
    """

    def __init__(self, store: TieredStore, options: PipelineOptions, semantic: SemanticOptions) -> None:
        self.store = store
        self._options = options
        self._semantic = semantic
        self._lock = threading.Lock()
        self._running: _Running | None = None
        on_fork(child=self._reset_in_child)
        follow_exit(self)

    def start(self) -> _Running:
        with self._lock:
            if self._running is None:
                self._running = _Running(self.store, self._options, self._semantic)
                self._stop_if_dropped = weakref.finalize(self, self._running.stop)
                self._stop_if_dropped.atexit = False  # `before_exit` also waits for it
            return self._running

    def handle(self, request: Request, upstream: Upstream) -> "tuple[Future[Reply], Submit]":
        """Returns the future reply, and a function that runs coroutines on that reply's loop."""
        running = self._running or self.start()

        def submit(work: Coroutine[Any, Any, T]) -> "Future[T]":
            try:
                return asyncio.run_coroutine_threadsafe(work, running.loop)
            except RuntimeError:  # closed meanwhile
                work.close()
                dropped: Future[T] = Future()
                dropped.cancel()
                return dropped

        return submit(running.pipeline.handle(request, upstream)), submit

    def close(self) -> None:
        with self._lock:
            running, self._running = self._running, None
            if running is not None:
                self._stop_if_dropped.detach()  # calling it would do nothing once Python is exiting
                running.stop()
                running.join()

    before_exit = close

    def _reset_in_child(self) -> None:
        self._lock = threading.Lock()
        if self._running is not None:
            self._stop_if_dropped.detach()
            _inherited.append(self._running)
            self._running = None
