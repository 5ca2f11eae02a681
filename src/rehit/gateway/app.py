"""Decides, from a request's URL and headers, what will answer it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from rehit.core.units import format_size
from rehit.gateway.cors import Cors
from rehit.gateway.http.routes import Handler, Route
from rehit.gateway.observing import OnEnd, observed
from rehit.gateway.token_owners import TokenOwners
from rehit.pipeline.exchange import Continuation, Reply, Request, header_value
from rehit.pipeline.reply import replies
from rehit.protocols.base import Api
from rehit.protocols.registry import find_api

Check = Callable[[Request], Reply | None]  # returns a refusal, or None to let the request in


@dataclass
class Gateway:
    """The server's application. Sends /rehit/ to the admin routes, and every other request to the cache.

    All that depends only on the URL and headers is settled here, so a client's later requests skip it.
    """

    cache: Handler
    admin: Handler
    checks: Sequence[Check]
    observers: Sequence[Callable[[Request], OnEnd]]
    max_body_bytes: int
    token_owners: TokenOwners | None = None
    reads_every_body: bool = False  # the model in a body chooses its service, on any route

    def __post_init__(self) -> None:
        self._cors = Cors(self.cache)

    def __call__(self, head: Request) -> Route:
        if head.path.startswith("/rehit/") or head.path == "/rehit":
            return Route(self.admin)
        route = self._route(head)
        for observer in self.observers:
            route = Route(observed(route.handler, observer), route.max_held_bytes)
        return route

    def _route(self, head: Request) -> Route:
        for check in self.checks:
            if refusal := check(head):
                return Route(lambda _: refusal)
        api = find_api(head.method, head.path)
        if api is None:
            return Route(self.cache, self.max_body_bytes) if self.reads_every_body else Route(self.cache)
        handler: Handler = partial(self._within_limit, api)
        if self.token_owners is not None:
            handler = self.token_owners.around(handler, head)
        if origin := header_value(head.headers, b"origin"):
            handler = self._cors.around(handler, origin)
        return Route(handler, self.max_body_bytes)

    def _within_limit(self, api: Api, request: Request) -> Reply | Continuation:
        if request.rest is None:
            return self.cache(request)
        message = (
            f"The request is over {format_size(self.max_body_bytes)}, this gateway's limit (--max-body)."
        )
        return replies.refusal(api, 413, message)
