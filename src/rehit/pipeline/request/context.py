"""All that a request's URL and headers say, worked out once for each distinct set of them."""

from collections import defaultdict
from functools import partial

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Scope
from rehit.core.keys import derive_key
from rehit.pipeline.exchange import Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.controls import Controls, read_controls
from rehit.pipeline.request.credentials import (
    Credentials,
    credential_tag,
    header_credentials,
    names_credential,
    split_query,
    tenant_of,
)
from rehit.pipeline.request.groups import Groups, Placement
from rehit.protocols.base import Api, BadRequest

_MAX_REMEMBERED = 8192
_MAX_CREDENTIALS = 128


class Context(Struct, frozen=True, kw_only=True):
    """The tenant, controls and address that a request's URL and headers give. It holds no credential."""

    digest: bytes
    headers: dict[str, str]  # those that the API reads
    controls: Controls
    account: str  # the tenant that the credentials would be without groups
    placement: Placement
    scope: Scope
    address: str  # the path, the query and the configured headers: each changes the answer

    def key(self, tenant: str, api: Api, service: str, identity: bytes) -> str:
        sample = str(self.controls.sample)
        return derive_key(
            api.layer, tenant, self.scope.namespace, api.name, service, self.address, sample, identity
        )


class Contexts:
    """Builds a `Context` for each request, and reuses it for later ones with the same URL and headers."""

    def __init__(self, secret: bytes, options: PipelineOptions) -> None:
        self._secret = secret
        self._groups = Groups(options.groups)
        self._credential_headers = {name.lower() for name in options.credential_headers}
        self._vary_headers = sorted(name.lower() for name in options.vary_headers)
        self._is_shadow = options.shadow
        self._matters: defaultdict[Api | None, BoundedMap[bytes, bool]] = defaultdict(
            partial(BoundedMap, _MAX_REMEMBERED)
        )
        self._remembered: BoundedMap[bytes, Context] = BoundedMap(_MAX_REMEMBERED)

    def of(self, request: Request, api: Api | None) -> Context:
        """Raises BadRequest for a wrong control header, on a cached route only."""
        matters = self._matters[api]
        pieces = [f"{request.method} {request.path}?{request.query_string}".encode()]
        for header in request.headers:
            wanted = matters.get(header[0])
            if wanted is None:
                wanted = matters[header[0]] = self._header_matters(header[0].decode("latin-1"), api)
            if wanted:
                pieces += header
        # HTTP allows a line break in none of the pieces.
        digest = blake3(b"\n".join(pieces)).digest()
        context = self._remembered.get(digest)
        if context is None:
            context = self._remembered[digest] = self._build(digest, request, api)
        return context

    def credentials(self, request: Request) -> Credentials:
        _, in_query = split_query(request.query_string, self._credential_headers)
        return in_query + header_credentials(_decoded(request), self._credential_headers)

    def _header_matters(self, name: str, api: Api | None) -> bool:
        return (
            name == "cache-control"
            or name.startswith("rehit-")
            or name in self._vary_headers
            or (api is not None and name in api.header_names)
            or names_credential(name, self._credential_headers)
        )

    def _build(self, digest: bytes, request: Request, api: Api | None) -> Context:
        headers = _decoded(request)
        controls = read_controls(headers) if api else Controls(no_store=True)
        if self._is_shadow:  # every request goes upstream
            controls = replace(controls, only_if_cached=False)
        credentials = self.credentials(request)
        if api and len(credentials) > _MAX_CREDENTIALS:
            raise BadRequest(f"A request may carry {_MAX_CREDENTIALS} credentials and cookies at most.", 431)
        account = tenant_of(self._secret, credentials)
        placement = self._groups.place(account, credentials)
        marks = dict.fromkeys(credential_tag(self._secret, value) for _, value in credentials)
        query_string, _ = split_query(request.query_string, self._credential_headers)
        lines = [f"{request.path}?{query_string}" if query_string else request.path]
        lines += (f"{name}: {headers[name]!a}" for name in self._vary_headers if name in headers)
        return Context(
            digest=digest,
            headers={name: headers[name] for name in (api.header_names if api else ()) if name in headers},
            controls=controls,
            account=account,
            placement=placement,
            scope=Scope(
                tenant=placement.reads[0],
                namespace=controls.namespace,
                tags=(*controls.tags, *marks),
                may_store=not controls.no_store,
                ttl_seconds=controls.ttl,
            ),
            address="\n".join(lines),
        )


def _decoded(request: Request) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in request.headers:
        name = raw_name.decode("latin-1")
        try:
            value = raw_value.decode().strip(" \t")
        except UnicodeDecodeError:
            value = raw_value.decode("latin-1").strip(" \t")
        if name in headers:
            value = headers[name] + ("; " if name == "cookie" else ",") + value
        headers[name] = value
    return headers
