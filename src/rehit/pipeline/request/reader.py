"""Turns an HTTP request into the facts that the cache decides by. The pipeline and replay share it."""

from msgspec import Struct

from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context, Contexts
from rehit.pipeline.request.rules import Rules
from rehit.protocols.base import Api, ParsedRequest
from rehit.protocols.json_text import dumps
from rehit.protocols.per_input import PerInputApi

MAX_INPUTS = 16_384
_MAX_REPEATED_BYTES = 16_000_000


class KeyedRequest(Struct, frozen=True, gc=False):
    """All that `decide` knows of a request. It holds no prompt and no credential, so it may be remembered."""

    api: Api
    context: Context
    service: str
    key: str
    form: str
    bypass: Reason | None = None


class RequestReader:
    """Parses requests and derives their keys, under one configuration."""

    def __init__(self, secret: bytes, options: PipelineOptions) -> None:
        self.contexts = Contexts(secret, options)
        self.rules = Rules(options.exclude)
        self._ignore = options.ignore

    def parse(self, request: Request, api: Api, context: Context) -> ParsedRequest | None:
        """None if the body has another API's shape. Raises BadRequest."""
        return api.parse(request.body, context.headers, self._ignore, request.path)

    def key(
        self, request: Request, api: Api, context: Context, query: ParsedRequest, service: str
    ) -> KeyedRequest:
        key = context.key(context.scope.tenant, api, service, query.identity)
        return KeyedRequest(
            api, context, service, key, query.form, self._bypass(request, api, context, query)
        )

    def _bypass(self, request: Request, api: Api, context: Context, query: ParsedRequest) -> Reason | None:
        if self.rules and self.rules.exclude(query.body, query.model, request.path, context.scope.namespace):
            return Reason.RULE
        if query.bypass:
            return query.bypass
        if isinstance(api, PerInputApi) and _is_too_large(api, query):
            return Reason.TOO_LARGE
        return None


def _is_too_large(api: PerInputApi, query: ParsedRequest) -> bool:
    """Each input's key and entry repeat the request's other fields, so their total size is limited too."""
    num_inputs = len(api.inputs(query))
    repeated = num_inputs * len(dumps({**query.body, api.prompt_field: None}))
    return num_inputs > MAX_INPUTS or repeated > _MAX_REPEATED_BYTES
