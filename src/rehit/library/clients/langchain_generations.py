"""Stores what a LangChain chat model generates, for a model with no SDK client that `wrap` knows."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult, Generation

from rehit.core.disabling import is_disabled
from rehit.core.entry import Entry
from rehit.library.clients.components import ComponentIdentities
from rehit.library.fingerprint import UnstableValueError, value_digest
from rehit.library.functions.result_types import ResultTypes
from rehit.library.functions.results import MISSING, ResultCodec
from rehit.library.notices import warn
from rehit.library.section import Section
from rehit.protocols.base import is_random

_CODEC = ResultCodec(ResultTypes(lambda: (Generation,)))
_BOOKKEEPING = {"id", "usage_metadata", "response_metadata"}

# A model's `_stream` may call its own `_generate`, and that is no second call.
_generating: ContextVar[object] = ContextVar("generating", default=None)


@dataclass(eq=False)
class GenerationCache:
    """Where one wrapped model keeps its answers."""

    section: Section
    identities: ComponentIdentities

    def __deepcopy__(self, _: object) -> "GenerationCache":
        return self

    def call(self, model: Any, messages: list[Any], stop: Any, options: dict[str, Any]) -> "ModelCall | None":
        """None if the call must reach the model."""
        given = {
            name: getattr(model, name) for name in ("temperature", "seed") if name in model.model_fields_set
        }
        given |= options
        if (
            is_disabled()
            or _generating.get() is model
            or is_random(given.get("temperature"), given.get("seed"), False)
        ):
            return None
        sent = [message.model_dump(exclude=_BOOKKEEPING) for message in messages]
        settings = sorted(item for item in options.items() if item[0] != "stream")
        try:
            return ModelCall(self, model, value_digest((sent, stop, settings)))
        except UnstableValueError as error:
            warn(f"A call of {type(model).__name__} was not cached: its arguments hold {error}.")
            return None


class ModelCall(BaseCallbackHandler):
    """One call's look-up and write. As a callback, it notes the tokens that the model reports by itself."""

    run_inline = True

    def __init__(self, cache: GenerationCache, model: Any, request: str) -> None:
        self.section, self._identities, self._model = cache.section, cache.identities, model
        self._started, self._began_at = time.perf_counter(), self.section.clock()
        self._identity = self._identities.of(model)
        self._digest = self._identity.digest()
        self.key = self.section.key("wrap", self._digest, request)
        self.tokens: list[Any] = []
        self._generations: list[Any] = []
        self._output: Any = None

    def is_hit(self, entry: Entry | None) -> bool:
        stored = MISSING if entry is None else _CODEC.decode(entry.value)
        if entry is None or stored is MISSING:
            self.section.meter.miss(time.perf_counter() - self._started)
            self._run = self._identity.start()
            return False
        self._generations, self._output, self.tokens = stored
        self.section.meter.hit(time.perf_counter() - self._started)
        self.section.meter.saved(entry.seconds, tokens_of(self.result().generations))
        return True

    def result(self) -> ChatResult:
        if isinstance(self._generations[0], ChatGenerationChunk):
            return generate_from_stream(iter(self._generations))
        return ChatResult(generations=self._generations, llm_output=self._output)

    def chunks(self) -> list[Any]:
        first = self._generations[0]
        if isinstance(first, ChatGenerationChunk):
            return self._generations
        fields = {name: value for name, value in first.message if name != "type"}
        return [ChatGenerationChunk(message=AIMessageChunk(**fields), generation_info=first.generation_info)]

    def listening(self, run_manager: Any) -> Any:
        if run_manager is None:
            return None
        own = copy.copy(run_manager)
        own.handlers = [*run_manager.handlers, self]
        return own

    def on_llm_new_token(self, token: Any, **_: Any) -> None:
        self.tokens.append(str.__str__(token) if isinstance(token, str) else token)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the model's own code."""
        outer = _generating.get()
        _generating.set(self._model)
        try:
            with self._run:
                try:
                    yield
                finally:
                    self._identities.of(self._model)  # what the model has changed in itself is then no input
        finally:
            _generating.set(outer)

    def keep(self, generations: Sequence[Any], output: Any = None) -> None:
        """Takes copies, because LangChain goes on to change what the model returns."""
        self._generations += [generation.model_copy(deep=True) for generation in generations]
        self._output = output

    def entries(self) -> tuple[list[Entry], float]:
        seconds, reads = time.perf_counter() - self._started, self._run.finish()
        whole = self.result().generations if self._generations else []
        if reads is None or not whole or not all(map(has_content, whole)):
            return [], 0
        self.section.meter.spent(tokens_of(whole), None)
        value = _CODEC.encode([storable(self._generations), self._output, self.tokens], "A LangChain answer")
        entries = [self.section.entry(self.key, value, self._began_at, seconds)] if value else []
        return self.section.traced(entries, reads), seconds


def storable(generations: Sequence[Any]) -> list[Any]:
    """LangChain keeps the text in a subclass of str."""
    return [item.model_copy(update={"text": str.__str__(item.text)}) for item in generations]


def has_content(generation: Generation) -> bool:
    message = getattr(generation, "message", None)
    if generation.text or message is None:
        return bool(generation.text)
    return bool(
        message.content or getattr(message, "tool_calls", None) or any(message.additional_kwargs.values())
    )


def tokens_of(generations: Sequence[Generation]) -> int:
    usage = getattr(getattr(generations[0], "message", None), "usage_metadata", None) if generations else None
    return int((usage or {}).get("total_tokens", 0))
