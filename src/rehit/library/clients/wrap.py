"""`cache.wrap`: a copy of an SDK client, or of a LangChain model, whose HTTP transport is the cache."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.clients.genai_adapter import wrap_genai
from rehit.library.clients.httpx_adapter import library_of
from rehit.library.clients.transports import cached_http_client
from rehit.library.clients.wrapping import Wrapping
from rehit.library.fingerprint.sdk_adapter import http_client_of, modules_of

Wrapper = Callable[[Any, Wrapping], Any]


def wrap(client: Any, wrapping: Wrapping) -> Any:
    if "langchain_core.runnables.base" in modules_of(client):
        from rehit.library.clients.langchain_models import wrap_model

        wrapped = wrap_model(client, wrapping, lambda part: _wrapped_part(part, wrapping))
    elif wrapper := _wrapper_for(client):
        wrapped = wrapper(client, wrapping)
    else:
        kind = client if isinstance(client, type) else type(client)
        article = "the class" if kind is client else "a"
        raise ConfigError(
            f"wrap cannot cache {article} {kind.__module__}.{kind.__qualname__}. "
            "It takes a client of openai, anthropic, google-genai, ollama or boto3, such as openai.OpenAI(), "
            "or a LangChain chat model. Use cache.memoize for any other call."
        )
    wrapping.pipeline.start()
    return wrapped


def _wrapper_for(client: Any) -> Wrapper | None:
    modules = modules_of(client)
    if "google.genai.client" in modules:
        return wrap_genai
    if "botocore.client" in modules and "aiobotocore.client" not in modules:
        from rehit.library.clients.botocore_adapter import wrap_boto

        return wrap_boto
    if library_of(http_client_of(client)) is None:
        return None
    if "ollama._client" in modules:
        return _wrap_ollama
    return _wrap_stainless if hasattr(client, "copy") and hasattr(client, "base_url") else None


def _wrap_stainless(client: Any, wrapping: Wrapping) -> Any:
    """The SDKs of OpenAI and Anthropic, and others from the same generator, such as Groq's."""
    wrapping = replace(wrapping, base_url=str(client.base_url))
    wrapped = client.copy(http_client=cached_http_client(http_client_of(client), wrapping))
    if hasattr(client, "aws_profile"):  # older SDKs leave it out of a copy, which then uses another account
        wrapped.aws_profile = client.aws_profile
    if vars(client).keys() & {"aws_region", "access_token", "_creds_state"}:
        wrapping.cloud_client = wrapped
    return wrapped


def _wrap_ollama(client: Any, wrapping: Wrapping) -> Any:
    wrapped = copy.copy(client)
    wrapped._client = _wrap_http(http_client_of(client), wrapping)
    return wrapped


def _wrap_http(http_client: Any, wrapping: Wrapping) -> Any:
    return cached_http_client(http_client, replace(wrapping, base_url=str(http_client.base_url)))


def _wrapped_part(part: Any, wrapping: Wrapping) -> Any:
    """A cached copy of an attribute of a LangChain model, or None if it makes no model calls."""
    if library_of(part):
        return _wrap_http(part, wrapping) if str(part.base_url) else None
    if wrapper := _wrapper_for(part):
        is_other_aws_service = "botocore.client" in modules_of(part) and not hasattr(part, "invoke_model")
        return None if is_other_aws_service else wrapper(part, wrapping)
    if (
        _wrapper_for(root := http_client_of(part)) is _wrap_stainless
    ):  # routes, such as `client.chat.completions`
        return type(part)(_wrap_stainless(root, wrapping))
    return None
