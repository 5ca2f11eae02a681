"""The routes under /rehit/."""

import asyncio
import hmac
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rehit import __version__
from rehit.admin.history import read_history
from rehit.admin.inspection import find_entry, inspect
from rehit.admin.purging import purge, purge_and_report, purge_report
from rehit.core.errors import InputError, StoreError
from rehit.gateway import metrics
from rehit.gateway.dashboard.routes import api_routes, page_routes, read_json
from rehit.pipeline import exchange
from rehit.pipeline.matcher import Matcher
from rehit.pipeline.pipeline import Pipeline
from rehit.settings.gateway import Settings
from rehit.stores.tiered.store import TieredStore

_CAUSES_REUSE = 20  # a slow result is reused for this many times as long as it took, to spare the gateway
_FEEDBACK = "/rehit/api/feedback"


class _Purge(msgspec.Struct, forbid_unknown_fields=True):
    key: str | None = None
    tag: str | None = None
    namespace: str | None = None
    model: str | None = None
    tenant: str | None = None
    credential: str | None = None
    user: str | None = None
    pinned: bool = False
    all: bool = False


class _Feedback(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    correct: bool


@dataclass
class Admin:
    """Serves health, metrics, the dashboard and the admin API, and checks the admin token."""

    _store: TieredStore
    _token: str = field(repr=False)
    _pipeline: Pipeline
    _matcher: Matcher
    _read_stats: Callable[[], dict[str, Any]]
    _settings: Settings = field(default_factory=Settings, repr=False)
    _analysing: threading.Lock = field(default_factory=threading.Lock, init=False)
    _last_causes: tuple[float, bytes] = field(default=(0.0, b""), init=False)  # until when, and the JSON

    def app(self) -> Starlette:
        routes = [
            Route("/rehit/health", self._health),
            Route("/rehit/ready", _ready),
            Route("/rehit/metrics", self._metrics),
            Route("/rehit/api/stats", self._stats),
            Route("/rehit/api/history", self._history),
            Route("/rehit/api/causes", self._causes),
            Route("/rehit/api/inspect", self._inspect),
            Route("/rehit/api/purge", self._purge, methods=["POST"]),
            Route(_FEEDBACK, self._feedback, methods=["POST"]),
            *page_routes(),
            *api_routes(self._store, self._settings),
        ]
        return Starlette(
            routes=routes,
            middleware=[Middleware(self._guarded)],
            exception_handlers={HTTPException: _error, InputError: _error, StoreError: _error},
        )

    def _guarded(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope.get("path", "")
            is_closed = path.startswith(("/rehit/api", "/rehit/metrics")) and path != _FEEDBACK
            refused = is_closed and not self._is_admin(Request(scope))
            await (_unauthorised() if refused else app)(scope, receive, send)

        return guarded

    def _is_admin(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        brought = token.strip().encode("latin-1")
        return scheme.lower() == "bearer" and hmac.compare_digest(brought, self._token.encode())

    async def _health(self, _: Request) -> Response:
        """Needs no token, so it names the failing part but not the cause."""
        problems = {"store": self._store.problem, "semantic": self._matcher.problem}
        failing = [part for part, problem in problems.items() if problem]
        return JSONResponse(
            {"status": "degraded" if failing else "ok", "failing": failing, "version": __version__}
        )

    def _metrics(self, _: Request) -> Response:
        return Response(metrics.render(self._store), media_type=metrics.CONTENT_TYPE)

    def _stats(self, _: Request) -> Response:
        return JSONResponse(self._read_stats())

    def _history(self, request: Request) -> Response:
        query = request.query_params
        return JSONResponse(read_history(self._store, query.get("since"), query.get("by", "day")))

    def _causes(self, _: Request) -> Response:
        from rehit.replay.causes.live import live_causes

        with self._analysing:
            began, (until, body) = time.monotonic(), self._last_causes
            if began >= until:
                body = msgspec.json.encode(live_causes(self._store, self._settings))
                seconds = time.monotonic() - began
                self._last_causes = began + seconds * _CAUSES_REUSE * (seconds > 0.5), body
        return Response(body, media_type="application/json")

    def _inspect(self, request: Request) -> Response:
        described = inspect(self._store, request.query_params.get("key", ""))
        if described is None:
            raise HTTPException(404, "There is no entry with that key.")
        return JSONResponse(described)

    async def _purge(self, request: Request) -> Response:
        filters = msgspec.structs.asdict(await read_json(request, _Purge))
        return JSONResponse(await asyncio.to_thread(purge_and_report, self._store, **filters))

    async def _feedback(self, request: Request) -> Response:
        from rehit.semantic.feedback import take_feedback

        feedback = await read_json(request, _Feedback)
        entry = await asyncio.to_thread(find_entry, self._store, feedback.key)
        if not self._is_admin(request):
            caller = exchange.Request("POST", _FEEDBACK, request.url.query, request.scope["headers"], b"")
            if entry is None or not self._pipeline.may_change(caller, entry):
                # The same answer whether or not it exists, so that no one learns of another's entries.
                return _unauthorised()
            if entry.pinned and not feedback.correct:
                raise HTTPException(403, "Only the admin token can remove a pinned answer.")
        if entry is None:
            raise HTTPException(404, "There is no entry with that key.")
        purged = await asyncio.to_thread(
            take_feedback, self._store, entry, feedback.correct, lambda: purge(self._store, key=entry.key)
        )
        return JSONResponse(purge_report(purged or {}))


async def _ready(_: Request) -> Response:
    """The port is open only from when the store and the models are loaded until a stop signal comes.

    A failing store or upstream does not make the gateway unready, since it answers from the other.
    """
    return JSONResponse({"status": "ready"})


def _unauthorised() -> Response:
    message = "This route needs the header Authorization: Bearer and the admin token."
    return JSONResponse({"error": {"message": message}}, 401, {"www-authenticate": "Bearer"})


def _error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": {"message": error.detail}}, error.status_code, error.headers)
    return JSONResponse({"error": {"message": str(error)}}, 503 if isinstance(error, StoreError) else 400)
