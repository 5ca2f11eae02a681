"""`rehit.engine.Engine`: the embedded engine's Python interface."""

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from rehit.core.entry import ANONYMOUS, Scope
from rehit.core.errors import ConfigError, InputError, RehitError
from rehit.core.extras import needs_extra
from rehit.engine.launch import follow_if_launched
from rehit.engine.options import DEFAULT_MODEL, EngineOptions
from rehit.stores.factory import open_store
from rehit.stores.tiered.store import TieredStore

with needs_extra("engine", "The embedded engine"):
    from rehit.engine.prompts import RECOMPUTE, Prompts
    from rehit.engine.runtime import Runtime
    from rehit.engine.sampling import Sampling
    from rehit.engine.sequence import Delta, Prompt


@dataclass
class Output:
    """The result of one prompt."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # the generated tokens, with any end token
    cached_tokens: int = 0  # prompt tokens that came from the cache
    prompt_tokens: int = 0
    finish_reason: str = ""  # "stop" or "length"


class Engine:
    """Runs a model, and never computes the same prefix twice. Calls from several threads share batches.

    `name` is a Hugging Face name or a folder. With a `store` (a folder or a URL), prefixes outlive the
    process. The other options are those of `rehit serve`, such as `pool_size="2GB"`.
    """

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_MODEL,
        kv: str = "auto",
        store: str | os.PathLike[str] | TieredStore | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - set(EngineOptions.__struct_fields__):
            known = ", ".join(EngineOptions.__struct_fields__)
            raise ConfigError(f"Engine has no option {min(unknown)!r}; it has {known}")
        context = options.pop("context", None) or ()
        paths = [context] if isinstance(context, str | os.PathLike) else context
        settings = EngineOptions(kv=kv, context=tuple(map(str, paths)), **options)
        follow_if_launched(os.fspath(name), settings)
        with ExitStack() as stack:
            if isinstance(store, TieredStore):
                stack.callback(store.flush)
            elif store is not None:
                store = open_store(os.fspath(store))
                stack.callback(store.close)
            self._runtime: Runtime | None = Runtime(os.fspath(name), settings, store)
            stack.callback(self._runtime.close)
            self._close = weakref.finalize(self, stack.pop_all().close)

    def generate(self, prompt: str | Sequence[int], max_tokens: int = 64, **options: Any) -> Output:
        """Continue a text or token ids, with no chat template. The options are `generate_batch`'s."""
        return self.generate_batch([prompt], max_tokens, **options)[0]

    def generate_batch(
        self, prompts: Iterable[str | Sequence[int]], max_tokens: int = 64, **options: Any
    ) -> list[Output]:
        """Continue several prompts at once.

        Options: temperature, top_p, top_k, repetition_penalty, seed, stop, ignore_eos, tenant and namespace.
        Prefixes are reused only within a tenant and namespace. With one bad prompt, none runs.
        """
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts; for one, call generate")
        return self._run(lambda maker: list(map(maker.plain, prompts)), max_tokens, **options)

    def blend(
        self,
        opening: str | Sequence[int],
        chunks: Sequence[str | Sequence[int]],
        question: str | Sequence[int],
        max_tokens: int = 64,
        *,
        recompute: float = RECOMPUTE,
        **options: Any,
    ) -> Output:
        """Continue `opening + chunks + question`, reusing each chunk wherever it stood before (CacheBlend).

        It is approximate. `recompute` is the share of the chunks' tokens that are computed again; 1 is exact.
        """
        if isinstance(chunks, str):
            raise InputError("chunks must be a list")
        return self._run(
            lambda maker: [maker.blended([opening, *chunks, question], recompute)], max_tokens, **options
        )[0]

    def close(self) -> None:
        """Save pages to the store and free the model. This also runs when the process ends."""
        self._runtime = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        make_prompts: Callable[[Prompts], list[Prompt]],
        max_tokens: int,
        *,
        stop: str | Sequence[str] | None = None,
        tenant: str | None = None,
        namespace: str = "",
        **options: Any,
    ) -> list[Output]:
        if (runtime := self._runtime) is None:
            raise RehitError("the engine is closed")
        if not isinstance(tenant, str | None) or not isinstance(namespace, str):
            raise InputError("tenant and namespace must be strings")
        if unknown := options.keys() - {
            "temperature",
            "top_p",
            "top_k",
            "repetition_penalty",
            "seed",
            "ignore_eos",
        }:
            raise TypeError(f"generation has no option {min(unknown)!r}")
        options.setdefault("temperature", 0)
        stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
        sampling = Sampling(max_tokens=max_tokens, stop=stops, **runtime.defaults | options)
        scope, now = Scope(ANONYMOUS if tenant is None else tenant, namespace), runtime.clock()
        encoded = make_prompts(runtime.prompts)
        futures = [Future[Output]() for _ in encoded]
        generations = [
            runtime.prepare(prompt, sampling, scope, now, partial(_collect, Output(), future))
            for prompt, future in zip(encoded, futures, strict=True)
        ]
        try:
            runtime.start(generations)
            outputs = [future.result() for future in futures]
        finally:  # on an error or an interrupt, cancel the other prompts
            for generation in generations:
                generation.is_cancelled = True
        for output, generation in zip(outputs, generations, strict=True):
            output.cached_tokens = generation.cached_tokens or 0
            output.prompt_tokens = len(generation.prompt.token_ids)
        return outputs


def _collect(output: Output, future: Future[Output], delta: Delta | Exception) -> None:
    if isinstance(delta, Exception):
        if not future.done():
            future.set_exception(delta)
        return
    output.text += delta.text
    output.token_ids += delta.token_ids
    if delta.finish_reason:
        output.finish_reason = delta.finish_reason
        future.set_result(output)
