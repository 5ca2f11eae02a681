"""All that rehit uses of the private parts of httpx and httpx2, and of their connection pools."""

import copy
import os
import sys
from typing import Any

from rehit.core.errors import ConfigError

# rehit depends on neither library, so no installer holds these bounds. A later major version is refused.
_MAJOR_VERSIONS = {"httpx": "0", "httpx2": "2"}
_KEPT_SETTINGS = "auth base_url event_hooks follow_redirects headers max_redirects params timeout".split()
_POOL_LISTS = ("_connections", "_requests")
_WITHOUT_SOCKETS = ("MockTransport", "ASGITransport", "WSGITransport")


def library_of(http_client: Any) -> Any:
    """The module, httpx or httpx2, whose client this is. None for anything else."""
    for name in _MAJOR_VERSIONS:
        if (http := sys.modules.get(name)) and isinstance(http_client, http.Client | http.AsyncClient):
            return http
    return None


def transport_of(http_client: Any, url: Any) -> Any:
    """The transport that the client would send this URL through, given its proxies and mounts."""
    http = library_of(http_client)
    major = _MAJOR_VERSIONS.get(http.__name__)
    if http.__version__.partition(".")[0] != major or not hasattr(http_client, "_transport_for_url"):
        raise ConfigError(
            f"wrap does not work with {http.__name__} {http.__version__}. Upgrade rehit, or install an "
            f"earlier {http.__name__} {major}.x."
        )
    return http_client._transport_for_url(url)


def with_transport(http_client: Any, transport: Any) -> Any:
    """A client with the same credentials, cookies and hooks. These apply above the transport."""
    http = library_of(http_client)
    kind = http.Client if isinstance(http_client, http.Client) else http.AsyncClient
    if not type(http_client).send.__module__.startswith(("httpx", "google.genai")):
        own = copy.copy(http_client)  # a subclass's `send` may add a credential, so it must still run
        own._transport, own._mounts = transport, {}
        return own
    settings = {name: getattr(http_client, name) for name in _KEPT_SETTINGS}
    return kind(transport=transport, cookies=http_client.cookies.jar, trust_env=False, **settings)


def has_connections(transport: Any) -> bool:
    pool = getattr(transport, "_pool", None)
    return bool(getattr(pool, "connections", None)) or any(map(has_connections, _inside(transport).values()))


def socket_path_of(transport: Any) -> str:
    path = getattr(getattr(transport, "_pool", None), "_uds", None)
    return os.path.abspath(path) if path else "".join(map(socket_path_of, _inside(transport).values()))


def with_empty_pool(transport: Any) -> Any:
    """A copy with the same settings that shares no socket, or None if its pool is not one that we know."""
    if _is_one_of(transport, _WITHOUT_SOCKETS):
        return transport
    pool: Any = getattr(transport, "_pool", None)
    if all(hasattr(pool, name) for name in (*_POOL_LISTS, "_optional_thread_lock", "connections")):
        pool = copy.copy(pool)
        vars(pool).update({name: [] for name in _POOL_LISTS})
        pool._optional_thread_lock = type(pool._optional_thread_lock)()
        parts = {"_pool": None if pool.connections else pool}
    else:
        parts = {name: with_empty_pool(inner) for name, inner in _inside(transport).items()}
    if not parts or None in parts.values():
        return None
    own = copy.copy(transport)
    vars(own).update(parts)
    return own


def _inside(transport: Any) -> dict[str, Any]:
    """The transports that this one wraps, by attribute."""
    return {
        name: value
        for name, value in getattr(transport, "__dict__", {}).items()
        if _is_one_of(value, ("BaseTransport", "AsyncBaseTransport"))
    }


def _is_one_of(value: Any, names: tuple[str, ...]) -> bool:
    libraries = filter(None, map(sys.modules.get, _MAJOR_VERSIONS))
    return isinstance(value, tuple(getattr(http, name) for http in libraries for name in names))
