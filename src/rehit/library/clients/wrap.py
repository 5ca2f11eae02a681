"""`cache.wrap`: a copy of an SDK client whose HTTP transport is the cache."""

from typing import Any

import httpx2

from rehit.core.errors import ConfigError
from rehit.library.clients.connections import Connections
from rehit.library.clients.httpx_adapter import transport_of
from rehit.library.clients.pipeline_thread import PipelineThread
from rehit.library.clients.transports import AsyncCachingTransport, CachingTransport, Wrapping
from rehit.library.fingerprint.sdk_adapter import http_client_of
from rehit.pipeline.exchange import Headers

_KEPT_SETTINGS = ("auth", "params", "headers", "timeout", "follow_redirects", "max_redirects", "event_hooks")


def wrap(client: Any, pipeline: PipelineThread, service: str | None, controls: Headers) -> Any:
    inner = http_client_of(client)
    if not isinstance(inner, httpx2.Client | httpx2.AsyncClient):
        raise ConfigError(
            f"wrap needs a client that sends with httpx2, and this one uses {type(inner).__module__}. "
            "Upgrade the SDK, and make any http_client= with httpx2."
        )
    base_url = httpx2.URL(str(client.base_url))
    if isinstance(transport := transport_of(inner, base_url), CachingTransport | AsyncCachingTransport):
        # Unwrap a client that is wrapped already, or the inner call would wait for the outer one.
        inner = transport.wrapping.connections.http_client
    pipeline.start()
    wrapping = Wrapping(pipeline, Connections(inner), base_url, service, controls)
    # Credentials, cookies and hooks apply above the transport, so the cache sees each request as it is sent.
    shared: dict[str, Any] = {name: getattr(inner, name) for name in _KEPT_SETTINGS}
    shared |= {"base_url": inner.base_url, "cookies": inner.cookies.jar, "trust_env": False}
    if isinstance(inner, httpx2.Client):
        return client.copy(http_client=httpx2.Client(transport=CachingTransport(wrapping), **shared))
    return client.copy(http_client=httpx2.AsyncClient(transport=AsyncCachingTransport(wrapping), **shared))
