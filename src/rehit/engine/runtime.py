"""Assembles a model, its page pool and its scheduler."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import msgspec

from rehit.core.counters import Counters
from rehit.core.entry import Layer, Scope
from rehit.core.errors import ConfigError
from rehit.core.eviction.registry import policy_class
from rehit.core.keys import derive_key
from rehit.core.units import parse_duration
from rehit.engine.backends.base import Segment
from rehit.engine.backends.factory import open_backend
from rehit.engine.blending import Blender
from rehit.engine.costs import StepCosts
from rehit.engine.documents import Documents
from rehit.engine.drafting.history import AnswerHistory
from rehit.engine.hybrid import make_rebuilder
from rehit.engine.models.checkpoint import Checkpoint
from rehit.engine.models.config import ModelConfig
from rehit.engine.options import EngineOptions
from rehit.engine.pages.layout import LAYOUT_VERSION, PAGE_TOKENS
from rehit.engine.pages.offload import Offload
from rehit.engine.pages.paging import Pager
from rehit.engine.pages.prefixes import PrefixCache
from rehit.engine.pages.table import PUBLIC, Origin, PageTable
from rehit.engine.prompts import ContextError, Prompts
from rehit.engine.sampling import Sampling, model_defaults
from rehit.engine.scheduler import Scheduler
from rehit.engine.sequence import Delta, Generation, Prompt, Sequence
from rehit.engine.text.grammar import GrammarCompiler
from rehit.engine.text.vocabulary import Vocabulary
from rehit.engine.worker import Worker
from rehit.stores.tiered.store import TieredStore

# Raise it when the same weights, settings and request would give another answer or other pages.
ENGINE_VERSION = 1


class Runtime:
    """A loaded model that accepts generations. Both `Engine` and the gateway use one."""

    def __init__(self, name: str, options: EngineOptions, store: TieredStore | None) -> None:
        self._options = options
        policy_class(options.eviction)
        self._documents = Documents(options.context)
        if problem := self._documents.read().problem:  # before a model is downloaded
            raise ConfigError(problem)
        checkpoint = Checkpoint(name)
        self.vocabulary = Vocabulary(checkpoint)
        self.grammars = GrammarCompiler(self.vocabulary, checkpoint.config.vocab_size)
        self.defaults = model_defaults(checkpoint.generation)
        pruner = None
        if options.prune is not None:
            if min(checkpoint.config.windows) < checkpoint.config.max_tokens:
                raise ConfigError("prune does not support a model with a sliding window")
            from rehit.engine.pruning import make_pruner

            pruner = make_pruner(options.prune, options.keep, self.vocabulary.decode)

        self.backend = open_backend(checkpoint, options)
        # This compiles the kernels, or loads them.
        self.backend.forward([Segment([0], 0, 0, [0], wants_logits=True)])
        config, ttl_seconds = checkpoint.config, parse_duration(options.ttl, "ttl")
        memory, rebuilder = self.backend.memory, make_rebuilder(self.backend, config, options, store)
        costs = StepCosts()
        offload = None if store is None else Offload(store, memory, costs, rebuilder)
        cache = PrefixCache(memory, offload, model=name, eviction=options.eviction, ttl_seconds=ttl_seconds)
        pager, self.clock = Pager(cache), cache.clock
        meter = (Counters() if store is None else store.counters).meter(Layer.KV)
        blender = Blender(self.backend, pager, config, options.prefill_chunk)
        history = AnswerHistory(cache) if options.draft else None
        self.scheduler = Scheduler(self.backend, pager, options, meter, blender, pruner, history, costs)
        obstacle = _reason_not_to_blend(config, options)
        self.prompts = Prompts(
            self.vocabulary, config, pager.pool.max_tokens, self._documents, self._pin, obstacle
        )

        pages = (ENGINE_VERSION, LAYOUT_VERSION, checkpoint.weights_digest, options.kv, options.weights)
        pruning = options.prune and (options.prune, options.keep)
        answers = (name, checkpoint.text_digest, self.prompts.max_tokens, pruning, *self.defaults.items())
        self._root_key = derive_key(Layer.KV, "", "", *map(str, pages))
        self._answers_key = derive_key(Layer.ANSWER, "", "", self._root_key, *map(str, answers))

        self._worker = Worker(self.scheduler)
        self._unsubscribe = None if store is None else store.subscribe(self._worker.on_change)
        try:
            self.prompts.context()
        except ContextError as error:
            self.close()
            raise ConfigError(str(error)) from error

    @property
    def identity(self) -> str:
        """A cheap key that changes whenever the answers would, such as when a document is edited."""
        if not self._options.context:
            return self._answers_key
        return f"{self._answers_key}:{self._documents.read().digest}"

    @property
    def failure(self) -> str:
        """Why the engine must be restarted, or empty. Only a sharded engine fails in this way."""
        return getattr(self.backend, "failure", "")

    def prepare(
        self,
        prompt: Prompt,
        sampling: Sampling,
        scope: Scope,
        began_at: float,
        listener: Callable[[Delta | Exception], None],
    ) -> Generation:
        self.prompts.check_ids(list(sampling.logit_bias))
        room = self.prompts.max_tokens - len(prompt.token_ids)
        max_tokens = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
        origin = Origin(scope, began_at, prompt.num_public // PAGE_TOKENS, prompt.salt)
        return Generation(prompt, sampling, origin, max_tokens, listener)

    def start(self, generations: Iterable[Generation]) -> None:
        self._worker.submit([self.first_sequence(generation) for generation in generations])

    def first_sequence(self, generation: Generation) -> Sequence:
        origin = generation.origin
        if generation.prompt.cuts:  # blended pages are approximate, so they stay private
            origin = replace(
                origin, scope=msgspec.structs.replace(origin.scope, may_store=False), num_public=0
            )
        table = PageTable(origin, self._root_key, list(generation.prompt.token_ids))
        return Sequence(generation, table, self.vocabulary)

    def close(self) -> None:
        self._worker.close()
        self.backend.close()
        if self._unsubscribe:
            self._unsubscribe()

    def _pin(self, token_ids: list[int]) -> None:
        """Prefill and pin the documents' pages. Later requests queue behind this work and reuse them."""
        pinned = token_ids[: len(token_ids) // PAGE_TOKENS * PAGE_TOKENS]
        # With less than a page to pin, a dummy token still unpins the previous documents.
        prompt, sampling = Prompt(pinned or [0], len(pinned)), Sampling(max_tokens=0)
        generation = self.prepare(prompt, sampling, PUBLIC, self.clock(), self._on_pin_result)
        generation.pins = True
        self.start([generation])

    def _on_pin_result(self, outcome: Delta | Exception) -> None:
        if isinstance(outcome, Exception):
            self.prompts.needs_pin = True


def _reason_not_to_blend(config: ModelConfig, options: EngineOptions) -> str:
    if not config.frequencies:
        return f"{config.architecture}, whose learned positions cannot be moved"
    if options.kv != "auto":
        return f"{options.kv} pages"
    return "prune" if options.prune else ""
