"""Puts a gateway together from its settings."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import msgspec

from rehit.admin.stats import read_stats
from rehit.core.errors import ConfigError, StoreError
from rehit.core.price_list import PriceList
from rehit.gateway.access import is_loopback, refusing_foreign_pages, requiring_keys
from rehit.gateway.admin import Admin
from rehit.gateway.admin_token import admin_token
from rehit.gateway.app import Check, Gateway
from rehit.gateway.http.asgi import asgi_handler
from rehit.gateway.http.routes import Handler
from rehit.gateway.logs import RequestLog
from rehit.gateway.observing import OnEnd
from rehit.gateway.services import Services, own_key, replica_urls
from rehit.gateway.token_owners import TokenOwners
from rehit.pipeline.exchange import Continuation, Reply, Request
from rehit.pipeline.pipeline import Pipeline
from rehit.semantic.factory import open_matcher
from rehit.settings.gateway import Settings
from rehit.upstreams.signing import AWS_KEY, aws_credentials

if TYPE_CHECKING:
    from rehit.replay.recorder import Recorder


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
        if not settings.offline:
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
async def running_gateway(settings: Settings) -> AsyncIterator[Gateway]:
    """Builds the app, for `http.server.serving`, and loads its models.

    On exit, finishes pending work and saves the store.
    """
    check(settings)
    semantic = settings.semantic_options()
    async with AsyncExitStack() as stack:
        store = stack.enter_context(settings.open_store())
        services = Services(settings, store)
        stack.push_async_callback(services.aclose)
        options = msgspec.structs.replace(
            settings.pipeline_options(),
            paid_services=services.paid,
            leases=settings.workers > 1 or store.is_remote,
            refresh=settings.refresh.shared_by(settings.workers),
        )
        matcher = open_matcher(store, semantic, settings.prices)
        pipeline = Pipeline(store, options, matcher)
        stack.push_async_callback(pipeline.aclose)
        await matcher.start()
        if settings.shadow or settings.refresh.money_per_hour is not None:
            await asyncio.to_thread(PriceList({}).price, "any")  # loads the list before a request needs it

        def begin(request: Request) -> Reply | Continuation:
            return pipeline.begin(request, services.locate(request))

        handler: Handler = begin
        if settings.record:
            from rehit.replay.recorder import Recorder

            recorder = Recorder(settings.record, store.secret, options, pipeline.upstream_cookies)
            stack.callback(recorder.close)
            handler = partial(_recorded, handler, recorder, services)

        def stats() -> dict[str, Any]:
            return {**read_stats(store, semantic), "replicas": services.replicas()}

        admin = Admin(store, admin_token(settings.store), pipeline, matcher, stats, settings)
        owners = TokenOwners(store.secret, services.checker_of)
        checks, observers = _checks(settings, pipeline), _observers(settings, stack)
        yield Gateway(
            handler,
            asgi_handler(admin.app()),
            checks,
            observers,
            settings.max_body,
            owners,
            services.routes_by_model,
        )


async def dry_run(settings: Settings) -> None:
    """Raises what a start would, short of loading a model, taking the port or changing the store's limit."""
    check(settings)
    semantic = settings.semantic_options()
    if settings.model:
        settings.engine_options()
        import_module("rehit.engine.openai_api.upstream")  # it names a missing extra
    if not settings.offline and any(service.key == AWS_KEY for service in settings.all_services()):
        aws_credentials()
    if settings.record and not os.access(Path(settings.record).parent, os.W_OK):
        raise ConfigError(f"cannot record to {settings.record}: its folder is missing or read-only")
    async with AsyncExitStack() as stack:
        unlimited = msgspec.structs.replace(settings, max_size=Settings().max_size)
        store = stack.enter_context(unlimited.open_store())
        if store.problem:
            raise StoreError(store.problem)
        await open_matcher(store, semantic, settings.prices).aclose()
        _checks(settings, Pipeline(store, settings.pipeline_options()))
        _observers(settings, stack)


def _checks(settings: Settings, pipeline: Pipeline) -> list[Check]:
    checks = []
    if any(service.key for service in settings.all_services()):
        checks.append(refusing_foreign_pages((settings.host, *settings.allowed_hosts)))
    if settings.client_keys:
        checks.append(requiring_keys(settings.client_keys, pipeline.contexts))
    return checks


def _observers(settings: Settings, stack: AsyncExitStack) -> list[Callable[[Request], OnEnd]]:
    observers: list[Callable[[Request], OnEnd]] = []
    if settings.verbose:
        request_log = RequestLog(settings.log_format)
        stack.callback(request_log.flush)
        observers.append(request_log.on_start)
    if settings.tracing:
        from rehit.gateway.tracing import Tracer

        tracer = Tracer()
        stack.callback(tracer.close)
        observers.append(tracer.on_start)
    return observers


def _recorded(
    handler: Handler, recorder: "Recorder", services: Services, request: Request
) -> Reply | Continuation:
    prefix = services.prefix_in(request.path)  # the handler strips it
    started, begun = perf_counter(), handler(request)
    if isinstance(begun, Reply):
        return recorder.watch(request, begun, started, prefix)

    async def finish() -> Reply:
        return recorder.watch(request, await begun(), started, prefix)

    return finish
