"""`cache.wrap` for a LangChain model: a copy whose SDK clients are wrapped.

The model's own code runs on every call, so streams, callbacks, tools and structured output behave as they
do without the cache.
"""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.fingerprint.sdk_adapter import clients_of_model


def wrap_model(model: Any, wrapped_part: Callable[[Any], Any]) -> Any:
    from langchain_core.language_models import BaseChatModel, BaseLanguageModel
    from langchain_core.runnables.base import RunnableBindingBase

    if isinstance(model, RunnableBindingBase):  # from `bind_tools`, `with_config` and the like
        return model.model_copy(update={"bound": wrap_model(model.bound, wrapped_part)})
    name = type(model).__name__
    if not isinstance(model, BaseLanguageModel):
        raise ConfigError(f"wrap cannot cache a {name}. Wrap the chat model, and then build on the result.")
    parts = {attribute: wrapped_part(part) for attribute, part in clients_of_model(model).items()}
    if not any(parts.values()) or any(parts.get(main, True) is None for main in ("client", "_client")):
        raise ConfigError(
            f"wrap cannot cache a {name}, which holds no SDK client that rehit knows. Give the model "
            "cache=rehit.integrations.langchain.RehitCache(cache)."
        )
    wrapped = model.model_copy(update={"cache": False})  # LangChain's own cache would answer first
    private = wrapped.__pydantic_private__ or {}
    for attribute, part in parts.items():
        if part is not None:
            (private if attribute in private else vars(wrapped))[attribute] = part
    if isinstance(model, BaseChatModel) and not hasattr(model, "_rehit_wrapped"):
        object.__setattr__(wrapped, "__class__", _with_fresh_ids(type(model)))
    return wrapped


@functools.cache
def _with_fresh_ids(kind: Any) -> type:
    """A subclass whose messages do not take the provider's id, so LangChain gives each a new one.

    A hit repeats that id, and LangGraph replaces a message in a thread by any later one with the same id.
    """
    from langchain_core.language_models import BaseChatModel

    def cleared(model: Any, generation: Any) -> Any:
        if model.output_version != "v0":  # this old format sends the id back to the provider
            generation.message.id = None
        return generation

    def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = kind._generate(self, *args, **kwargs)
        result.generations = [cleared(self, generation) for generation in result.generations]
        return result

    async def _agenerate(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = await kind._agenerate(self, *args, **kwargs)
        result.generations = [cleared(self, generation) for generation in result.generations]
        return result

    def _stream(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for chunk in kind._stream(self, *args, **kwargs):
            yield cleared(self, chunk)

    async def _astream(self: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(kind._astream(self, *args, **kwargs)) as chunks:
            async for chunk in chunks:
                yield cleared(self, chunk)

    # LangChain reads each method's signature, and asks whether the model's class overrides it.
    members: dict[str, Any] = {
        method.__name__: functools.wraps(inherited)(method)
        for method in (_generate, _agenerate, _stream, _astream)
        if (inherited := getattr(kind, method.__name__)) is not getattr(BaseChatModel, method.__name__)
    }
    members |= {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_rehit_wrapped": lambda _: True,
    }
    return type(kind.__name__, (kind,), members)
