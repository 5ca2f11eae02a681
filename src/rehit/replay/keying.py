"""Gives a logged request the key that the gateway would."""

from collections import Counter
from typing import NamedTuple

from rehit.core.reasons import Reason
from rehit.files.rows import excerpt
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.reader import KeyedRequest, RequestReader
from rehit.protocols.base import Api, BadRequest, ParsedRequest
from rehit.protocols.registry import find_api
from rehit.replay.formats import Logged

_SERVICE = "replay"


class Keyed(NamedTuple):
    """A logged request as the pipeline would read it."""

    request: KeyedRequest
    api: Api
    query: ParsedRequest
    context: Context
    tenant: str  # the one in the log, whose credentials are gone
    bypass: str  # why the cache would store nothing for it

    def key(self, identity: bytes | None = None) -> str:
        return self.request.key_for(self.tenant, identity or self.query.identity)


class Keyer:
    """Reads logged requests with the pipeline's own reader."""

    def __init__(self, options: PipelineOptions, secret: bytes = bytes(32)) -> None:
        self._reader = RequestReader(secret, options)
        self._samples_in_runs: Counter[tuple[str, str]] = Counter()

    def read(self, logged: Logged) -> Keyed | None:
        """None for a route that is not cached. Raises InputError for a request that would be refused."""
        request = request_of(logged)
        api = find_api("POST", request.path, request.body)
        if api is None:
            return None
        if not request.path.startswith("/"):  # appended to a gateway's URL, it would change the host
            raise logged.error(f"a path must start with a slash, unlike {excerpt(request.path)}")
        try:
            context = self._reader.contexts.of(request, api)
            query = self._reader.parse(request, api, context)
        except BadRequest as error:
            raise logged.error(str(error).rstrip(".")) from None
        if query is None:
            raise logged.error(f"the body is not a request to {request.path}")
        keyed = self._reader.key(request, api, context, query, _SERVICE)
        tenant = logged.tenant or context.scope.tenant
        if keyed.is_sampled and context.controls.run:
            name = (context.controls.run, keyed.key_for(tenant, query.identity))
            keyed = keyed.numbered(self._samples_in_runs[name] + 1, query.identity)
            self._samples_in_runs[name] += not logged.failed
        bypass = keyed.bypass or (
            Reason.SAMPLED if keyed.is_sampled else "" if keyed.scope.may_store else "no-store"
        )
        return Keyed(keyed, api, query, context, tenant, bypass)


def request_of(logged: Logged) -> Request:
    path, _, query_string = logged.path.encode(errors="replace").decode().partition("?")
    headers = [
        (name.encode(errors="replace"), value.encode(errors="replace"))
        for name, value in logged.headers.items()
    ]
    return Request("POST", path, query_string, headers, logged.body)
