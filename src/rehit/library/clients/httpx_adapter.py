"""All that rehit uses of the private parts of httpx2 and httpcore2."""

import copy
from typing import Any

import httpx2

from rehit.core.errors import ConfigError

_POOL_STATE = ("_connections", "_requests", "_optional_thread_lock")
_WITHOUT_SOCKETS = (httpx2.MockTransport, httpx2.ASGITransport, httpx2.WSGITransport)


def transport_of(http_client: Any, url: httpx2.URL) -> Any:
    """The transport that the client would send this URL through, given its proxies and mounts."""
    if not hasattr(http_client, "_transport_for_url"):
        raise ConfigError(f"wrap does not work with httpx2 {httpx2.__version__}. Upgrade rehit.")
    return http_client._transport_for_url(url)


def with_empty_pool(transport: Any) -> Any:
    """A copy with the same settings and no connections, or None if its pool is not one that we know."""
    pool: Any = getattr(transport, "_pool", None)
    if not all(hasattr(pool, name) for name in (*_POOL_STATE, "connections")):
        return None
    own = copy.copy(transport)
    own._pool = pool = copy.copy(pool)
    pool._connections, pool._requests = [], []
    pool._optional_thread_lock = type(pool._optional_thread_lock)()
    return None if pool.connections else own


def for_forked_child(transport: Any) -> Any:
    """A transport that shares no socket with the parent's. Raises ConfigError if none can be made."""
    if isinstance(transport, _WITHOUT_SOCKETS):
        return transport
    if (own := with_empty_pool(transport)) is not None:
        return own
    wrapped = {
        name: for_forked_child(value)
        for name, value in vars(transport).items()
        if isinstance(value, httpx2.BaseTransport | httpx2.AsyncBaseTransport)
    }
    if not wrapped:
        raise ConfigError(
            f"A wrapped client cannot use its {type(transport).__name__} after a fork, since parent and "
            "child could read each other's replies. Create and wrap the client in the child."
        )
    own = copy.copy(transport)
    vars(own).update(wrapped)
    return own
