"""`cache.wrap` for a LangChain model: a copy whose SDK clients are wrapped.

The model's own code then runs on every call, so streams, callbacks, tools and structured output behave as
they do without the cache. A chat model with no such client has its generations stored instead.
"""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, nullcontext
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.runnables.base import RunnableBindingBase

from rehit.core.errors import ConfigError
from rehit.library.clients.components import WRAPPED, ComponentIdentities, original_class
from rehit.library.clients.langchain_generations import GenerationCache, ModelCall
from rehit.library.clients.wrapping import Wrapping
from rehit.library.fingerprint.sdk_adapter import clients_of_model

_GENERATIONS = "_rehit_generations"


def wrap_model(model: Any, wrapping: Wrapping, wrapped_part: Callable[[Any], Any]) -> Any:
    if isinstance(model, RunnableBindingBase):  # from `bind_tools`, `with_config` and the like
        return model.model_copy(update={"bound": wrap_model(model.bound, wrapping, wrapped_part)})
    is_chat = isinstance(model, BaseChatModel)
    clients = clients_of_model(model) if isinstance(model, BaseLanguageModel) else {}
    parts = {name: part for name, client in clients.items() if (part := wrapped_part(client)) is not None}
    if (clients.keys() - parts.keys()) & {"client", "_client"}:  # its main client is of an unknown SDK
        parts = {}
    if not (parts or is_chat):
        raise ConfigError(
            f"wrap cannot cache a {type(model).__name__}. Wrap a chat model and build on the result, or use "
            "rehit.integrations.langchain."
        )
    wrapped = model.model_copy(update={"cache": False})  # LangChain's own cache would answer first
    private = wrapped.__pydantic_private__ or {}
    for name, part in parts.items():
        (private if name in private else vars(wrapped))[name] = part
    if is_chat:
        object.__setattr__(wrapped, "__class__", _subclass_of(original_class(model)))
    if not parts:
        identities = ComponentIdentities(wrapping.service, "service")
        vars(wrapped)[_GENERATIONS] = GenerationCache(wrapping.generations, identities)
    return wrapped


@functools.cache
def _subclass_of(kind: Any) -> type:
    # LangChain asks whether a model's class overrides each method, so only those that it does are replaced.
    members: dict[str, Any] = {
        name: _around(method, _taking_a_run_manager(getattr(kind, name)))
        for name, method in _METHODS.items()
        if getattr(kind, name) is not getattr(BaseChatModel, name)
    }
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, WRAPPED: True}
    return type(kind.__name__, (kind,), members | names)


def _around(method: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, messages, stop=None, run_manager=None, **options: method(
        self, own, messages, stop, run_manager, options
    )


def _taking_a_run_manager(method: Callable[..., Any]) -> Callable[..., Any]:
    """A custom model's method may lack that parameter."""
    if "run_manager" in inspect.signature(method).parameters:
        return method
    return lambda *args, run_manager, **options: method(*args, **options)


def _call_of(model: Any, messages: list[Any], stop: Any, options: dict[str, Any]) -> ModelCall | None:
    cache: GenerationCache | None = vars(model).get(_GENERATIONS)
    return cache.call(model, messages, stop, options) if cache else None


def _without_id(model: Any, generation: Any) -> Any:
    """A hit repeats the provider's id, and LangGraph replaces a message by any later one with the same id.

    LangChain gives a new id to a message that has none.
    """
    if model.output_version != "v0":  # this old format sends the id back to the provider
        generation.message.id = None
    return generation


def _generate(model: Any, own: Any, messages: Any, stop: Any, run_manager: Any, options: Any) -> Any:
    if (call := _call_of(model, messages, stop, options)) is None:
        result = own(model, messages, stop=stop, run_manager=run_manager, **options)
    elif call.is_hit(call.section.get(call.key)):
        result = call.result()
        for token in call.tokens if run_manager else ():
            run_manager.on_llm_new_token(token)
    else:
        with call.running():
            result = own(model, messages, stop=stop, run_manager=call.listening(run_manager), **options)
        call.keep(result.generations, result.llm_output)
        call.section.put(*call.entries())
    result.generations = [_without_id(model, generation) for generation in result.generations]
    return result


async def _agenerate(model: Any, own: Any, messages: Any, stop: Any, run_manager: Any, options: Any) -> Any:
    if (call := _call_of(model, messages, stop, options)) is None:
        result = await own(model, messages, stop=stop, run_manager=run_manager, **options)
    elif call.is_hit(await call.section.aget(call.key)):
        result = call.result()
        for token in call.tokens if run_manager else ():
            await run_manager.on_llm_new_token(token)
    else:
        with call.running():
            result = await own(model, messages, stop=stop, run_manager=call.listening(run_manager), **options)
        call.keep(result.generations, result.llm_output)
        await call.section.aput(*call.entries())
    result.generations = [_without_id(model, generation) for generation in result.generations]
    return result


def _stream(model: Any, own: Any, messages: Any, stop: Any, run_manager: Any, options: Any) -> Iterator[Any]:
    call = _call_of(model, messages, stop, options)
    if call and call.is_hit(call.section.get(call.key)):
        yield from (_without_id(model, chunk) for chunk in call.chunks())
        return
    chunks = iter(own(model, messages, stop=stop, run_manager=run_manager, **options))
    while True:
        with call.running() if call else nullcontext():
            if (chunk := next(chunks, None)) is None:
                break
        if call:
            call.keep([chunk])
        yield _without_id(model, chunk)
    if call:
        call.section.put(*call.entries())


async def _astream(
    model: Any, own: Any, messages: Any, stop: Any, run_manager: Any, options: Any
) -> AsyncIterator[Any]:
    call = _call_of(model, messages, stop, options)
    if call and call.is_hit(await call.section.aget(call.key)):
        for chunk in call.chunks():
            yield _without_id(model, chunk)
        return
    async with aclosing(own(model, messages, stop=stop, run_manager=run_manager, **options)) as chunks:
        while True:
            with call.running() if call else nullcontext():
                if (chunk := await anext(chunks, None)) is None:
                    break
            if call:
                call.keep([chunk])
            yield _without_id(model, chunk)
    if call:
        await call.section.aput(*call.entries())


_METHODS: dict[str, Any] = {method.__name__: method for method in (_generate, _agenerate, _stream, _astream)}
