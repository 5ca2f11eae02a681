"""Who may use a gateway that spends its own key or runs its own model."""

import ipaddress
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from rehit.core.bounded import BoundedMap
from rehit.gateway.app import Check
from rehit.pipeline.exchange import Call, Reply, Request, Upstream, header_value, is_inference_server
from rehit.pipeline.reply import replies
from rehit.pipeline.request.context import Contexts
from rehit.pipeline.request.groups import Callers, digest_name
from rehit.protocols.registry import find_api, is_model_list, is_provider_route

_MAX_REMEMBERED = 4096

_is_provider_route = lru_cache(maxsize=64)(is_provider_route)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class CachedRoutesOnly:
    """An upstream that is called with the gateway's own key, which could also read files or delete models."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    @property
    def service(self) -> str:
        return self._upstream.service

    @property
    def is_inference_server(self) -> bool:
        return is_inference_server(self._upstream)

    async def send(self, call: Call) -> Reply:
        request = call.request
        if request.method == "POST" and _is_provider_route(request.path):
            if call.api is None:
                return _refusal(request, 400, f"The body is not a request for {request.path}.")
        elif not (request.method == "GET" and is_model_list(request.path)):
            return _refusal(
                request, 403, "With its own key, this gateway forwards only cached routes and /models."
            )
        return await self._upstream.send(call)

    async def aclose(self) -> None:
        await self._upstream.aclose()


def requiring_keys(keys: Sequence[str], contexts: Contexts) -> Check:
    """Each key is the key itself, `env:NAME` or `sha256:DIGEST`."""
    names = [key if key.startswith(("env:", "sha256:")) else digest_name(key) for key in keys]
    allowed = Callers(names, "client_keys")
    admitted: BoundedMap[bytes, None] = BoundedMap(_MAX_REMEMBERED)

    def checked(request: Request) -> Reply | None:
        digest = contexts.of(request, None).digest  # it covers every credential, and no tracing header
        if digest in admitted or _is_preflight(request):
            return None
        if allowed.include("", contexts.credentials(request)):
            admitted[digest] = None
            return None
        return _refusal(request, 401, "This gateway needs one of its client keys as the API key.")

    return checked


def refusing_foreign_pages(hosts: Sequence[str]) -> Check:
    """Any web page can post to a local port, or point a name of its own at it, and so spend the key."""
    known = {host.lower().strip("[]") for host in hosts}

    @lru_cache(maxsize=64)
    def refusal_message(host: str, origin: str) -> str:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not is_loopback(name) and name not in known:
            return f"The Host {host!r} is not one of this gateway's --allowed-hosts."
        if origin and origin.lower().partition("://")[2] != host.lower():
            return "This gateway takes no requests from other sites' pages (Origin)."
        return ""

    def checked(request: Request) -> Reply | None:
        message = refusal_message(
            header_value(request.headers, b"host"), header_value(request.headers, b"origin")
        )
        return _refusal(request, 403, message) if message else None

    return checked


def _is_preflight(request: Request) -> bool:
    """A browser sends no key with one."""
    return request.method == "OPTIONS" and bool(
        header_value(request.headers, b"access-control-request-method")
    )


def _refusal(request: Request, status: int, message: str) -> Reply:
    return replies.refusal(find_api(request.method, request.path), status, message)
