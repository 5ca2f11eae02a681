"""Builds the services that the settings name, and picks one for each request."""

import re
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from rehit.core.errors import ConfigError
from rehit.gateway.access import CachedRoutesOnly
from rehit.gateway.unrecorded import explain_unrecorded
from rehit.pipeline.exchange import PagedUpstream, Request, ServiceSelector, Upstream, header_value
from rehit.pipeline.request.credentials import secret_value
from rehit.protocols.base import BadRequest
from rehit.protocols.model_names import named_model
from rehit.protocols.registry import lacks_version
from rehit.settings.gateway import Service, Settings
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.cache_salt import CacheSalting
from rehit.upstreams.http import HttpUpstream
from rehit.upstreams.offline import OfflineUpstream
from rehit.upstreams.prompt_caching.upstream import PromptCaching
from rehit.upstreams.routing.router import Router
from rehit.upstreams.services import service_root
from rehit.upstreams.signing import AWS_KEY, AwsSigning, aws_credentials, is_signed, without_signature

_ANY = ("*",)
_PROVIDER_DOMAINS = (
    "openai.com anthropic.com azure.com openrouter.ai groq.com deepseek.com mistral.ai googleapis.com "
    "amazonaws.com together.xyz together.ai fireworks.ai x.ai cohere.com cohere.ai perplexity.ai "
    "cerebras.ai"
).split()


class _Route(NamedTuple):
    service: Service
    upstream: Upstream

    def takes(self, request: Request) -> bool:
        """Whether the request's path and client fit, whatever its model."""
        client = "anthropic" if header_value(request.headers, b"anthropic-version") else "openai"
        return self.service.client in ("any", client) and _fits(request.path, self.service.paths)


class _Group(ServiceSelector):
    """The services under one prefix. A request goes to the first that fits its path, client and model."""

    def __init__(self, routes: list[_Route]) -> None:
        self._routes = routes
        urls = [url for route in routes if route.service.upstream for url in replica_urls(route.service)]
        self.is_versioned = all(url.rstrip("/").endswith("/v1") or "://" not in url for url in urls)
        self.pays = any(route.service.key for route in routes)
        self.simplest: Upstream | ServiceSelector = self
        if routes and all(route.upstream is routes[-1].upstream for route in routes):
            last = routes[-1].service
            if (last.paths, last.models, last.client) == (_ANY, _ANY, "any"):
                self.simplest = routes[-1].upstream

    def choose(self, request: Request, model: str) -> Upstream:
        routes = [route for route in self._routes if route.takes(request)]
        if not model and any(route.service.models != _ANY for route in routes):
            model = _model_of(request)
        for route in routes:
            if _fits(model, route.service.models):
                return route.upstream
        asked = f"the model {model!r} at {request.path}" if model else request.path
        raise BadRequest(f"No service of this gateway is configured for {asked}.", 404)


class Services:
    """Builds every upstream that the settings name, and finds the ones that a request may go to."""

    def __init__(self, settings: Settings, store: TieredStore) -> None:
        self._settings, self._store = settings, store
        self._routers: list[Router] = []
        routes = [
            _Route(replace(service, client=_client_of(service, settings)), self._remote(service))
            for service in settings.all_services()
        ]
        self._paid = [route.upstream for route in routes if route.service.key]
        self.paid = frozenset(
            upstream.service for upstream in self._paid
        )  # the gateway has its own key for them
        self.routes_by_model = bool(settings.model) or any(route.service.models != _ANY for route in routes)
        if settings.model:
            from rehit.engine.openai_api.upstream import EngineUpstream

            engine = EngineUpstream(settings.model, settings.engine_options(), store)
            routes.insert(0, _Route(Service((), models=(settings.model,)), engine))
            if not settings.upstream:
                routes.append(_Route(Service(()), engine))
        self._upstreams = {id(route.upstream): route.upstream for route in routes}.values()
        prefixes = sorted({"", *(prefix_of(route.service) for route in routes)}, key=len, reverse=True)
        self._groups = {
            prefix: _Group([r for r in routes if prefix_of(r.service) == prefix]) for prefix in prefixes
        }

    def prefix_in(self, path: str) -> str:
        """The longest of the services' prefixes that the path starts with, if any."""
        for prefix in self._groups:
            if prefix and f"{path}/".startswith(f"{prefix}/"):
                return prefix
        return ""

    def locate(self, request: Request) -> Upstream | ServiceSelector:
        """Also rewrites the request as its service expects it: without the prefix, and with a missing /v1."""
        prefix = self.prefix_in(request.path)
        group = self._groups[prefix]
        if prefix:
            request.path = request.path.removeprefix(prefix) or "/"
        if group.is_versioned and lacks_version(request.path):
            request.path = "/v1" + request.path
        if group.pays and is_signed(request):  # the gateway cannot verify it, and sends its own credential
            request.headers = without_signature(request).headers
        return group.simplest

    def checker_of(self, request: Request) -> Upstream | None:
        """The upstream that checks the request's credential. Like `locate`, this rewrites the request."""
        located = self.locate(request)
        upstream = located.choose(request, "") if isinstance(located, ServiceSelector) else located
        is_checked = not (
            self._settings.offline or upstream in self._paid or isinstance(upstream, PagedUpstream)
        )
        return upstream if is_checked else None

    def replicas(self) -> list[dict[str, Any]]:
        return [replica for router in self._routers for replica in router.status()]

    async def aclose(self) -> None:
        for upstream in self._upstreams:
            await upstream.aclose()

    def _remote(self, service: Service) -> Upstream:
        settings, urls = self._settings, replica_urls(service)
        name = service.name or service_root(urls[0])
        if settings.offline:
            return OfflineUpstream(
                name, partial(explain_unrecorded, self._store, settings.pipeline_options())
            )
        replicas = {service_root(url): self._replica(service, url, name) for url in urls}
        upstream = next(iter(replicas.values()))
        if len(urls) > 1:
            is_shared = settings.workers > 1 or self._store.is_remote
            upstream = router = Router(
                replicas, self._store, settings.routing, settings.health_check, is_shared=is_shared
            )
            router.start()
            self._routers.append(router)
        if _provider(service_root(urls[0])) is None:
            upstream = salting = CacheSalting(upstream, self._store)
            salting.start()
        if settings.prompt_caching == "auto":
            upstream = PromptCaching(upstream, self._store, settings.prompt_cache)
        return CachedRoutesOnly(upstream) if service.key else upstream

    def _replica(self, service: Service, url: str, name: str) -> Upstream:
        upstream = HttpUpstream(
            url,
            name,
            read_seconds=self._settings.upstream_timeout,
            counters=self._store.counters,
            key=None if service.key == AWS_KEY else own_key(service),
            key_header=service.key_header,
            credential_headers={name.lower() for name in self._settings.credential_headers},
        )
        return AwsSigning(upstream, upstream.root, aws_credentials()) if service.key == AWS_KEY else upstream


def prefix_of(service: Service) -> str:
    return f"/{service.prefix.strip('/')}" if service.prefix else ""


def base_url_hint(service: Service, gateway_url: str) -> str:
    """The base URL that a client of this service should be given."""
    given, base = replica_urls(service)[0].strip().rstrip("/"), gateway_url + prefix_of(service)
    root = service_root(given)
    if given.endswith("/v1") or given.lower() in ("openai", "openrouter"):
        return f"{base}/v1"
    if urlsplit(root).path or given.lower() in ("anthropic", "gemini", "cohere", "bedrock"):
        return base
    return f"{base}/v1 for OpenAI clients, {base} for others"


def _model_of(request: Request) -> str:
    """A request whose model is unknown goes nowhere, or its key and body might reach the wrong service."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in request.headers}
    model = named_model(request.path, request.query_string, headers, None if request.rest else request.body)
    if model is None:
        raise BadRequest(
            "This gateway chooses a service by model, and cannot read the model of this request. "
            "Send it uncompressed and within --max-body, or give the service a prefix."
        )
    return model


def replica_urls(service: Service) -> tuple[str, ...]:
    """Refuses replicas that are different providers: one would be sent the other's credentials."""
    urls = (service.upstream,) if isinstance(service.upstream, str) else service.upstream
    if not urls:
        raise ConfigError("a [[services]] table needs an upstream")
    roots = [service_root(url) for url in urls]
    for root in roots:
        if re.search(r"[\s\\]", root):
            raise ConfigError(f"the upstream {root!r} is not a valid URL: it holds a space or a backslash")
    if len({_provider(root) for root in roots}) > 1:
        raise ConfigError(
            f"{' and '.join(roots)} are different providers, not replicas of one service. "
            "To use both, give each a [[services]] table in rehit.toml."
        )
    return urls


def own_key(service: Service) -> str:
    """Refuses at the start what would make every request fail."""
    key = secret_value(service.key, "the upstream key")
    if not key.isprintable():
        raise ConfigError("the upstream key holds a line break or another control character")
    if key and not re.fullmatch(r"[\w.-]+", service.key_header, re.ASCII):
        raise ConfigError(f"the upstream key's header, {service.key_header!r}, is no header name")
    return key


def _client_of(service: Service, settings: Settings) -> Literal["any", "openai", "anthropic"]:
    """Beside other services, OpenAI never gets what falls through from an Anthropic client, key and all."""
    is_openai = _provider(service_root(replica_urls(service)[0])) == "openai.com"
    return "openai" if is_openai and settings.services else service.client


def _provider(root: str) -> str | None:
    host = f".{urlsplit(root).hostname}"
    return next((domain for domain in _PROVIDER_DOMAINS if host.endswith(f".{domain}")), None)


def _fits(text: str, patterns: tuple[str, ...]) -> bool:
    return text in patterns or any(fnmatchcase(text, pattern) for pattern in patterns)
