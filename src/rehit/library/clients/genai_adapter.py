"""A copy of a google-genai client whose HTTP clients are cached. All use of its private parts is here."""

import copy
from dataclasses import replace
from typing import Any

from rehit.core.errors import ConfigError
from rehit.library.clients.httpx_adapter import library_of
from rehit.library.clients.transports import cached_http_client
from rehit.library.clients.wrapping import Wrapping

_HTTP_CLIENTS = ("_httpx_client", "_async_httpx_client")


def wrap_genai(client: Any, wrapping: Wrapping) -> Any:
    """Takes a `genai.Client`, or its `aio`."""
    api: Any = getattr(client, "_api_client", None)
    if obstacle := _obstacle(api):
        raise ConfigError(f"wrap cannot cache this google.genai client: {obstacle}.")
    own, options = copy.copy(api), api._http_options
    wrapping = replace(wrapping, base_url=options.base_url or "", cloud_client=own)
    # The SDK closes a client when it is collected. So the copy holds the original, and never closes it.
    own._rehit_original, own._aiohttp_sessions = client, {}
    for name in _HTTP_CLIENTS:
        setattr(own, name, cached_http_client(getattr(api, name), wrapping, closes_original=False))
    # Async calls go through aiohttp wherever it is installed, unless the options name a transport.
    arguments = {**(options.async_client_args or {}), "transport": own._async_httpx_client._transport}
    own._http_options = options.model_copy(update={"async_client_args": arguments})
    return _rebound(client, api, own)


def _obstacle(api: Any) -> str:
    if not all(hasattr(api, name) for name in (*_HTTP_CLIENTS, "_http_options")):
        return "rehit does not know this version of the SDK"
    if (
        not all(library_of(getattr(api, name)) for name in _HTTP_CLIENTS)
        or getattr(api, "_use_google_auth_sync", bool)()
    ):
        return "it sends through google-auth's session, for mutual TLS"
    options = api._http_options
    if getattr(options, "aiohttp_client", None) or "ssl" in (options.async_client_args or {}):
        return "its options are for aiohttp. Pass httpx_async_client= in their place"
    return ""


def _rebound(part: Any, api: Any, own: Any) -> Any:
    """A copy of the client, or of one of its groups of methods, that calls `own` in place of `api`."""
    if part is api:
        return own
    if getattr(part, "__dict__", {}).get("_api_client") is not api:
        return part
    copied = copy.copy(part)
    vars(copied).update({name: _rebound(value, api, own) for name, value in vars(part).items()})
    return copied
