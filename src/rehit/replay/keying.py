"""Gives a logged request the key that the gateway would."""

from typing import NamedTuple

from rehit.files.rows import excerpt
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context, Contexts
from rehit.pipeline.request.rules import Rules
from rehit.protocols.base import Api, BadRequest, Query
from rehit.protocols.registry import find_api, model_in
from rehit.replay.formats import Logged

_SERVICE = "replay"


class Keyed(NamedTuple):
    api: Api
    query: Query
    context: Context
    tenant: str
    bypass: str  # why the cache would stay out of it

    def key(self, identity: bytes | None = None) -> str:
        return self.context.key(self.tenant, self.api, _SERVICE, identity or self.query.identity)


class Keyer:
    def __init__(self, options: PipelineOptions, secret: bytes = bytes(32)) -> None:
        self._contexts = Contexts(secret, options)
        self._rules = Rules(options.exclude)
        self._ignore = options.ignore

    def read(self, logged: Logged) -> Keyed | None:
        """None for a route that is not cached. Raises InputError for a request that would be refused."""
        request = request_of(logged)
        api = find_api("POST", request.path)
        if api is None:
            return None
        if not request.path.startswith("/"):  # appended to a gateway's URL, it would change the host
            raise logged.error(f"a path must start with a slash, unlike {excerpt(request.path)}")
        try:
            context = self._contexts.of(request, api)
            query = api.parse(logged.body, context.headers, self._ignore)
        except BadRequest as error:
            raise logged.error(str(error).rstrip(".")) from None
        if query is None:
            raise logged.error(f"the body is not a request to {request.path}")
        query.model = query.model or model_in(request.path)
        bypass = query.bypass or ("" if context.scope.may_store else "no-store")
        if self._rules and self._rules.exclude(
            query.body, query.model, request.path, context.scope.namespace
        ):
            bypass = "rule"
        return Keyed(api, query, context, logged.tenant or context.scope.tenant, bypass)


def request_of(logged: Logged) -> Request:
    path, _, query_string = logged.path.encode(errors="replace").decode().partition("?")
    headers = [
        (name.encode(errors="replace"), value.encode(errors="replace"))
        for name, value in logged.headers.items()
    ]
    return Request("POST", path, query_string, headers, logged.body)
