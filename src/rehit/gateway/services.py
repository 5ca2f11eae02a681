"""Builds the services that the settings name, and picks one for each request."""

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from rehit.core.errors import ConfigError
from rehit.gateway.access import CachedRoutesOnly
from rehit.pipeline.exchange import Request, ServiceSelector, Upstream, header_value
from rehit.pipeline.request.credentials import secret_value
from rehit.protocols.base import BadRequest
from rehit.protocols.registry import lacks_version
from rehit.settings.gateway import Service, Settings
from rehit.stores.tiered.store import TieredStore
from rehit.upstreams.http import HttpUpstream
from rehit.upstreams.prompt_caching.upstream import PromptCaching
from rehit.upstreams.routing.router import Router
from rehit.upstreams.services import service_root

_PROVIDER_DOMAINS = (
    "openai.com anthropic.com azure.com openrouter.ai groq.com deepseek.com mistral.ai googleapis.com "
    "amazonaws.com together.xyz together.ai fireworks.ai x.ai cohere.com cohere.ai perplexity.ai "
    "cerebras.ai"
).split()


class _Route(NamedTuple):
    paths: tuple[str, ...]
    models: tuple[str, ...]
    upstream: Upstream
    client: str = "any"


class Services(ServiceSelector):
    def __init__(self, settings: Settings, store: TieredStore) -> None:
        self._settings, self._store = settings, store
        self._routers: list[Router] = []
        self.paid: frozenset[str] = frozenset()  # the services for which the gateway has its own key
        self._routes = [
            _Route(service.paths, service.models, self._remote(service), _client_of(service, settings))
            for service in settings.all_services()
        ]
        urls = [url for service in settings.all_services() for url in replica_urls(service)]
        self._are_versioned = all(url.rstrip("/").endswith("/v1") or "://" not in url for url in urls)
        if settings.model:
            from rehit.engine.openai_api.upstream import EngineUpstream

            engine = EngineUpstream(settings.model, settings.engine_options(), store)
            self._routes.insert(0, _Route(("*",), (settings.model,), engine))
            if not settings.upstream:
                self._routes.append(_Route(("*",), ("*",), engine))

    def simplest(self) -> Upstream | ServiceSelector:
        """One service needs no choosing."""
        last = self._routes[-1]
        alone = all(route.upstream is last.upstream for route in self._routes)
        return last.upstream if alone and last == _Route(("*",), ("*",), last.upstream) else self

    def choose(self, request: Request, model: str) -> Upstream:
        path = request.path
        client = "anthropic" if header_value(request.headers, b"anthropic-version") else "openai"
        for route in self._routes:
            if route.client in ("any", client) and _fits(path, route.paths) and _fits(model, route.models):
                return route.upstream
        asked = f"the model {model!r} at {path}" if model else path
        raise BadRequest(f"No service of this gateway is configured for {asked}.", 404)

    def full_path(self, path: str) -> str:
        """Adds the /v1 that every upstream was given with, where the client's base URL lacks it."""
        return "/v1" + path if self._are_versioned and lacks_version(path) else path

    def replicas(self) -> list[dict[str, Any]]:
        return [replica for router in self._routers for replica in router.status()]

    async def aclose(self) -> None:
        for upstream in {id(route.upstream): route.upstream for route in self._routes}.values():
            await upstream.aclose()

    def _remote(self, service: Service) -> Upstream:
        settings = self._settings
        urls = replica_urls(service)
        replicas = [
            HttpUpstream(
                url,
                service.name or service_root(urls[0]),
                read_seconds=settings.upstream_timeout,
                counters=self._store.counters,
                key=own_key(service),
                key_header=service.key_header,
                credential_headers={name.lower() for name in settings.credential_headers},
            )
            for url in urls
        ]
        upstream: Upstream = replicas[0]
        if len(replicas) > 1:
            by_url: dict[str, Upstream] = {replica.root: replica for replica in replicas}
            is_shared = settings.workers > 1 or self._store.is_remote
            upstream = router = Router(
                by_url, self._store, settings.routing, settings.health_check, is_shared=is_shared
            )
            router.start()
            self._routers.append(router)
        if settings.prompt_caching == "auto":
            upstream = PromptCaching(upstream, self._store, settings.prompt_cache)
        if not service.key:
            return upstream
        self.paid |= {upstream.service}
        return CachedRoutesOnly(upstream)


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


def _client_of(service: Service, settings: Settings) -> str:
    """Beside other services, OpenAI never gets what falls through from an Anthropic client, key and all."""
    is_openai = _provider(service_root(replica_urls(service)[0])) == "openai.com"
    return "openai" if is_openai and settings.services else service.client


def _provider(root: str) -> str | None:
    host = f".{urlsplit(root).hostname}"
    return next((domain for domain in _PROVIDER_DOMAINS if host.endswith(f".{domain}")), None)


def _fits(text: str, patterns: tuple[str, ...]) -> bool:
    return text in patterns or any(fnmatchcase(text, pattern) for pattern in patterns)
