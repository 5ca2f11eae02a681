"""Puts a gateway together from its settings."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter
from typing import Any, NamedTuple

import msgspec

from rehit.admin.stats import read_stats
from rehit.core.errors import ConfigError
from rehit.gateway.access import is_loopback, refusing_foreign_pages, requiring_keys
from rehit.gateway.admin import Admin
from rehit.gateway.admin_token import admin_token
from rehit.gateway.app import App, Gateway, Handler
from rehit.gateway.services import Services, own_key, replica_urls
from rehit.gateway.uvicorn_adapter import Begin
from rehit.pipeline.exchange import Continuation, Reply, Request
from rehit.pipeline.pipeline import Pipeline
from rehit.semantic.factory import open_matcher
from rehit.settings.gateway import Settings


class Running(NamedTuple):
    app: App
    begin: Begin | None  # the fast path; None if a check or a log must see every request


def check(settings: Settings) -> None:
    """Refuses settings that do not go together, before anything is loaded."""
    services = settings.all_services()
    if not services and not settings.model:
        raise ConfigError(
            "there is nothing to serve: give --upstream URL (or openai, or anthropic) to cache a service, "
            "or --model NAME to run a model here"
        )
    for service in services:
        replica_urls(service)
        own_key(service)
    for name in ("upstream_key", "service"):
        if getattr(settings, name) and not settings.upstream:
            raise ConfigError(f"--{name.replace('_', '-')} goes with --upstream")
    defaults = Settings()
    for name in ("context", "kv", "weights", "prune", "tensor_parallel", "pipeline_parallel", "offload"):
        if getattr(settings, name) != getattr(defaults, name) and not settings.model:
            raise ConfigError(f"--{name.replace('_', '-')} goes with --model")
    if settings.workers > 1 and settings.store == "memory":
        raise ConfigError("workers cannot share --store memory; give a folder or Redis")
    if settings.workers > 1 and settings.model:
        raise ConfigError("--model runs in one worker, which already uses every core")
    if not all(key.strip() for key in settings.client_keys):
        raise ConfigError("one of --client-keys is empty")
    pays = settings.model or any(service.key for service in services)
    if pays and not is_loopback(settings.host) and not settings.client_keys:
        raise ConfigError(
            f"on {settings.host}, anyone could use this gateway's own model or upstream key. "
            "Give --client-keys (or REHIT_CLIENT_KEYS), or listen on 127.0.0.1"
        )


@asynccontextmanager
async def running_gateway(settings: Settings) -> AsyncIterator[Running]:
    """Builds the app and loads its models. On exit, finishes pending work and saves the store."""
    check(settings)
    semantic = settings.semantic_options()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(settings.open_store())
        services = Services(settings, store)
        stack.push_async_callback(services.aclose)
        options = msgspec.structs.replace(
            settings.pipeline_options(),
            leases=settings.workers > 1 or store.is_remote,
            refresh=settings.refresh.shared_by(settings.workers),
        )
        matcher = open_matcher(store, semantic, settings.prices)
        pipeline = Pipeline(store, options, matcher)
        stack.push_async_callback(pipeline.aclose)
        await matcher.start()

        upstream = services.simplest()

        def bare(request: Request) -> Awaitable[Reply]:
            request.path = services.full_path(request.path)
            return pipeline.handle(request, upstream)

        def begin(request: Request) -> Reply | Continuation:
            request.path = services.full_path(request.path)
            return pipeline.begin(request, upstream)

        handler: Handler = bare
        if settings.record:
            from rehit.replay.recorder import Recorder

            recorder = Recorder(settings.record, store.secret, options)
            stack.callback(recorder.close)

            async def recorded(request: Request) -> Reply:
                started = perf_counter()
                return recorder.watch(request, await bare(request), started)

            handler = recorded
        if settings.client_keys:
            handler = requiring_keys(handler, settings.client_keys, pipeline.contexts.credentials)
        if any(service.key for service in settings.all_services()):
            handler = refusing_foreign_pages(handler, (settings.host, *settings.allowed_hosts))

        def stats() -> dict[str, Any]:
            return {**read_stats(store, semantic), "replicas": services.replicas()}

        admin = Admin(store, admin_token(settings.store), pipeline, matcher, stats)
        app: App = Gateway(handler, admin.app(), settings.max_body)
        if settings.tracing:
            from rehit.gateway.tracing import Traced

            app = traced = Traced(app)
            stack.callback(traced.close)
        sees_every_request = handler is not bare or settings.verbose or settings.tracing
        yield Running(app, None if sees_every_request else begin)
