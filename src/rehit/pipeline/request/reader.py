"""Turns an HTTP request into the facts that the cache decides by. The pipeline and replay share it."""

from msgspec import Struct
from msgspec.structs import replace

from rehit.core.entry import Scope
from rehit.core.keys import derive_key, fingerprint
from rehit.core.reasons import Reason
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.context import Context, Contexts
from rehit.pipeline.request.credentials import user_tag
from rehit.pipeline.request.rules import Rules
from rehit.protocols.base import Api, ParsedRequest
from rehit.protocols.ignore import rules_for, without_fields
from rehit.protocols.json_text import dumps
from rehit.protocols.per_input import PerInputApi

MAX_INPUTS = 16_384
_MAX_REPEATED_BYTES = 16_000_000


class KeyedRequest(Struct, frozen=True, gc=False):
    """All that `decide` knows of a request. It holds no prompt and no credential, so it may be remembered."""

    api: Api
    context: Context
    scope: Scope
    service: str
    form: str
    echo: str
    user: str  # a hash of the end user's names, if they count in the key
    sample: int
    is_sampled: bool  # it asks for a new sample, and has no sample number
    bypass: Reason | None
    key: str = ""
    loose_key: str = ""  # the key without the end user and unknown headers

    def key_for(self, tenant: str, identity: bytes) -> str:
        """A request without an end user or unknown headers has the key that release 0.1.0 gave it."""
        return self._derive(tenant, self.context.full_address, identity, *filter(None, [self.user]))

    def keyed(self, identity: bytes) -> "KeyedRequest":
        key = loose_key = self.key_for(self.scope.tenant, identity)
        if self.user or self.context.unknown_headers:
            loose_key = self._derive(self.scope.tenant, self.context.address, identity)
        return replace(self, key=key, loose_key=loose_key)

    def numbered(self, sample: int, identity: bytes) -> "KeyedRequest":
        return replace(self, sample=sample, is_sampled=False).keyed(identity)

    def _derive(self, tenant: str, address: str, *rest: bytes | str) -> str:
        api, namespace = self.api, self.scope.namespace
        return derive_key(
            api.layer, tenant, namespace, api.name, self.service, address, str(self.sample), *rest
        )


class RequestReader:
    """Parses requests and derives their keys, under one configuration."""

    def __init__(self, secret: bytes, options: PipelineOptions) -> None:
        self.contexts = Contexts(secret, options)
        self.rules = Rules(options.exclude)
        self._secret, self._options, self._ignore = secret, options, options.ignore

    def parse(self, request: Request, api: Api, context: Context) -> ParsedRequest | None:
        """None if the body has another API's shape. Raises BadRequest."""
        return api.parse(request.body, context.headers, self._ignore, request.path, request.query_string)

    def key(
        self, request: Request, api: Api, context: Context, query: ParsedRequest, service: str
    ) -> KeyedRequest:
        options, controls, scope = self._options, context.controls, context.scope
        bypass = self._bypass(request, api, context, query)
        if bypass is Reason.RULE:
            scope = replace(scope, may_store=False)
        user = ""
        if users := api.end_users(query.body):
            tags = (user_tag(self._secret, name) for name in users)
            scope = replace(scope, tags=tuple(dict.fromkeys((*scope.tags, *tags))))
            counted = api.end_users(without_fields(query.body, rules_for(self._ignore, query.model)))
            if counted and not options.share_users:
                user = fingerprint(self._secret, "users", *counted)
        is_sampled = (
            controls.sample is None
            and options.samples != "shared"
            and api.asks_for_sample(query, by_default=options.samples == "all")
        )
        keyed = KeyedRequest(
            api,
            context,
            scope,
            service,
            query.form,
            query.echo,
            user,
            controls.sample or 1,
            is_sampled,
            bypass,
        )
        return keyed.keyed(query.identity)

    def _bypass(self, request: Request, api: Api, context: Context, query: ParsedRequest) -> Reason | None:
        if self.rules and self.rules.exclude(query.body, query.model, request.path, context.scope.namespace):
            return Reason.RULE
        if context.is_signed:
            return Reason.CREDENTIAL
        if query.bypass:
            return query.bypass
        if isinstance(api, PerInputApi) and _is_too_large(api, query):
            return Reason.TOO_LARGE
        if context.controls.ttl is None and api.has_remote_content(query):
            return Reason.REMOTE_CONTENT
        return None


def _is_too_large(api: PerInputApi, query: ParsedRequest) -> bool:
    """Each input's key and entry repeat the request's other fields, so their total size is limited too."""
    num_inputs = len(api.inputs(query))
    repeated = num_inputs * len(dumps({**query.body, api.prompt_field: None}))
    return num_inputs > MAX_INPUTS or repeated > _MAX_REPEATED_BYTES
