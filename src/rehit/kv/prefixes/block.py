"""`rehit.kv.reuse`: a block inside which `generate` starts from the longest stored prefix."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, Self

from rehit.core.disabling import is_disabled
from rehit.core.entry import ANONYMOUS, INTERNAL_TAG, Layer, Scope
from rehit.core.errors import ConfigError, first_line
from rehit.core.extras import needs_extra
from rehit.core.units import parse_size, parse_ttl
from rehit.kv.pages import PageStore, page_label
from rehit.kv.patching import replaced
from rehit.stores.factory import open_store
from rehit.stores.options import StoreOptions

with needs_extra("torch", "KV reuse"):
    import torch
    from transformers import PreTrainedModel

from rehit.kv.prefixes.generation import Generation
from rehit.kv.prefixes.hooks import unwatch_hooks, watch_hooks
from rehit.kv.prefixes.identity import Unsupported

log = logging.getLogger("rehit")

# These read the logits of many positions, or run a loop of their own.
_OTHER_LOOPS = ("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "custom_generate")


def reuse(
    model: Any,
    store: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    *,
    max_size: str | int | None = None,
    ttl: str | float = "7d",
    tags: Iterable[str] = (),
) -> Reuse:
    """Make `model.generate` store and reuse its KV cache inside a `with` block.

        with rehit.kv.reuse(model, store="kv-cache") as kv:
            model.generate(**inputs)
        kv.cached_tokens

    `model` is any transformers decoder, also under PEFT. What cannot be reused safely runs uncached, and the
    log says why. `store` is a folder or a Redis URL, by default the user's cache folder. A `tenant` shares
    no pages with another. `rehit purge` finds pages by tenant, by the model's name and by `tags`.
    """
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None or not hasattr(inner, "generate"):
        raise ConfigError(f"reuse takes a transformers model that can generate, not a {type(model).__name__}")
    if not isinstance(store, str | os.PathLike | None):
        raise ConfigError(f"store must be a folder, `memory` or a Redis URL, not {store!r}")
    if tenant is not None and (not isinstance(tenant, str) or not tenant):
        raise ConfigError(f"tenant must be a name, not {tenant!r}")
    labels = (tags,) if isinstance(tags, str) else tuple(tags)
    if not all(isinstance(tag, str) and tag and not tag.startswith(INTERNAL_TAG) for tag in labels):
        raise ConfigError(f"tags must be names that do not start with {INTERNAL_TAG}, not {tags!r}")
    options = StoreOptions(uses_stored_limit=True)
    if max_size is not None:
        options = StoreOptions(max_bytes=parse_size(max_size, "max_size"))
    scope = Scope(tenant or ANONYMOUS, tags=labels)
    return Reuse(inner, None if store is None else os.fspath(store), options, scope, parse_ttl(ttl, "ttl"))


class _Call(threading.local):
    """The `generate` that this thread is in."""

    generation: Generation | None = None
    has_started = False


class Reuse:
    """The context manager that `reuse` returns. `cached_tokens` counts the prompt tokens not computed."""

    def __init__(
        self, model: Any, store: str | None, options: StoreOptions, scope: Scope, ttl: float
    ) -> None:
        self.cached_tokens = 0
        self._model, self._location, self._options = model, store, options
        self._scope, self._ttl_seconds = scope, ttl
        self._call = _Call()
        self._reported: set[str] = set()

    def __enter__(self) -> Self:
        model = self._model
        if hasattr(model.generate, "is_reusing"):
            raise ConfigError("The model is in a reuse block already")
        with ExitStack() as stack:
            if not is_disabled():
                self._pages = PageStore(stack.enter_context(open_store(self._location, self._options)))
                self._saver = stack.enter_context(ThreadPoolExecutor(1, "rehit-save"))
                stack.enter_context(replaced(model, "generate", self._reusing(model.generate)))
                stack.enter_context(
                    model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
                )
                stack.enter_context(model.register_forward_hook(self._after))
                stack.callback(unwatch_hooks, model)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _reusing(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(plain)
        def generate(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                with self._uncached_on_failure():
                    self._begin(kwargs, stack)
                try:
                    return plain(*args, **kwargs)
                finally:
                    with self._uncached_on_failure():
                        self._end()

        vars(generate)["is_reusing"] = True
        return generate

    def _begin(self, arguments: dict[str, Any], stack: ExitStack) -> None:
        if self._model.config.is_encoder_decoder:
            raise Unsupported("the model has an encoder")
        if other := next((name for name in _OTHER_LOOPS if arguments.get(name) is not None), None):
            raise Unsupported(f"generate is given {other}")
        self._saver.submit(int).result()  # the last call's pages must be there to be found
        label = page_label(
            self._scope, self._model.name_or_path, self._pages.store.clock(), self._ttl_seconds
        )
        hooks = watch_hooks(self._model)
        self._call.generation = Generation(self._model, self._pages, label, hooks, self._in_background, stack)
        self._call.has_started = False

    def _end(self) -> None:
        generation, self._call.generation = self._call.generation, None
        if generation is not None and self._call.has_started:
            generation.finish()

    def _before(self, _: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        call, generation = self._call, self._call.generation
        if generation is None:
            return None
        with self._uncached_on_failure():
            if not call.has_started:
                call.generation = None  # the passes that `start` makes are not steps
                inputs = generation.start(inputs)
                call.generation, call.has_started = generation, True
                self.cached_tokens += generation.cached_tokens
            elif not generation.before_step(inputs):
                self._end()
        return args, inputs

    def _after(self, *_: Any) -> None:
        if self._call.generation is not None:
            with self._uncached_on_failure():
                self._call.generation.after_step()

    def _in_background(self, save: Callable[[], None]) -> None:
        def guarded() -> None:
            with self._uncached_on_failure():
                save()

        self._saver.submit(guarded)

    @contextmanager
    def _uncached_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            generation, self._call.generation = self._call.generation, None
            if generation is not None:
                generation.stack.close()
            is_known = isinstance(error, Unsupported)
            reason = str(error) if is_known else f"{type(error).__name__}: {first_line(error)}"
            self._pages.store.counters.meter(Layer.KV).bypass("unsupported" if is_known else "error")
            if reason not in self._reported:
                self._reported.add(reason)
                log.warning(
                    "rehit.kv.reuse runs uncached: %s", reason, exc_info=log.isEnabledFor(logging.DEBUG)
                )
