"""Gives a logged request the key that the gateway would."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rehit.core.entry import ANONYMOUS
from rehit.core.reasons import Reason
from rehit.files.rows import excerpt
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context
from rehit.pipeline.request.groups import Groups
from rehit.pipeline.request.reader import KeyedRequest, RequestReader
from rehit.protocols.base import Api, BadRequest, ParsedRequest
from rehit.protocols.ignore import IgnoreRule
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
    sent: Request

    def key(self, identity: bytes | None = None) -> str:
        return self.request.key_for(self.tenant, identity or self.query.identity)

    def with_unknown_headers(self, hashes: dict[str, str]) -> "Keyed":
        """A stored request has only the hashes that its entry kept."""
        context = replace(self.context, unknown_headers=hashes)
        return self._replace(context=context, request=replace(self.request, context=context))

    def identity_under(self, rules: Sequence[IgnoreRule]) -> bytes:
        """The identity that the request would have with these ignore rules."""
        sent = self.sent
        query = self.api.parse(sent.body, self.context.headers, rules, sent.path, sent.query_string)
        return (query or self.query).identity


class Keyer:
    """Reads logged requests with the pipeline's own reader."""

    def __init__(self, options: PipelineOptions, secret: bytes = bytes(32)) -> None:
        self._reader = RequestReader(secret, options)
        self._groups = Groups(options.groups)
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
        tenant = tenant_in_groups(self._groups, logged.tenant) if logged.tenant else context.scope.tenant
        if keyed.is_sampled and context.controls.run:
            name = (context.controls.run, keyed.key_for(tenant, query.identity))
            keyed = keyed.numbered(self._samples_in_runs[name] + 1, query.identity)
            self._samples_in_runs[name] += not logged.failed
        bypass = keyed.bypass or (
            Reason.SAMPLED if keyed.is_sampled else "" if keyed.scope.may_store else "no-store"
        )
        return Keyed(keyed, api, query, context, tenant, bypass, request)


def tenant_in_groups(groups: Groups, tenant: str) -> str:
    """Where a logged tenant's entries would live. Its key is gone, but it had one unless it is anonymous."""
    if tenant.startswith("group:"):
        return tenant
    return groups.place(tenant, [] if tenant == ANONYMOUS else [("authorization", "")]).reads[0]


def request_of(logged: Logged) -> Request:
    path, _, query_string = logged.path.encode(errors="replace").decode().partition("?")
    headers = [
        (name.encode(errors="replace"), value.encode(errors="replace"))
        for name, value in logged.headers.items()
    ]
    return Request("POST", path, query_string, headers, logged.body)
