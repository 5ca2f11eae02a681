"""All that a request's URL and headers say, worked out once for each distinct set of them."""

from collections import defaultdict
from fnmatch import fnmatchcase
from functools import partial

from blake3 import blake3
from msgspec import Struct
from msgspec.structs import replace

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Layer, Scope
from rehit.core.keys import derive_key, fingerprint
from rehit.pipeline.exchange import RepeatedHeaders, Request
from rehit.pipeline.options import PipelineOptions
from rehit.pipeline.request.controls import Controls, read_controls
from rehit.pipeline.request.credentials import (
    Credentials,
    credential_tag,
    header_credentials,
    is_signature,
    names_credential,
    split_query,
    tenant_of,
)
from rehit.pipeline.request.groups import Groups, Placement
from rehit.pipeline.request.headers import is_harmless
from rehit.protocols.base import Api, BadRequest

_MAX_REMEMBERED = 8192
_MAX_REMEMBERED_BYTES = 8192
_MAX_CREDENTIALS = 128
_TOKEN_HEADERS = ("authorization", "x-amz-security-token")


class Context(Struct, frozen=True, kw_only=True):
    """The tenant, controls and address that a request's URL and headers give. It holds no credential."""

    digest: bytes
    headers: dict[str, str]  # those that the API reads
    controls: Controls
    account: str  # the tenant that the credentials would be without groups
    placement: Placement
    scope: Scope
    address: str  # the path, the query and the configured headers: each changes the answer
    unknown_headers: dict[str, str] = {}  # a hash of each other header that is not known to be harmless
    cookies: dict[str, str] = {}  # the key of each credential cookie's record in `UpstreamCookies`
    is_signed: bool = False  # with a signature, which says who is calling only to whoever can verify it

    @property
    def full_address(self) -> str:
        return (
            "\n".join([self.address, *map(": ".join, self.unknown_headers.items())])
            if self.unknown_headers
            else self.address
        )


class Contexts:
    """Builds a `Context` for each request, and reuses it for later ones with the same URL and headers."""

    def __init__(self, secret: bytes, options: PipelineOptions) -> None:
        self._secret = secret
        self._groups = Groups(options.groups)
        self._credential_headers = {name.lower() for name in options.credential_headers}
        self._vary_headers = sorted(name.lower() for name in options.vary_headers)
        self._ignored_headers = [rule.header.lower() for rule in options.ignore if rule.header]
        self._is_shadow = options.shadow
        self._matters: defaultdict[Api | None, BoundedMap[bytes, bool]] = defaultdict(
            partial(BoundedMap, _MAX_REMEMBERED)
        )
        self._remembered: BoundedMap[bytes, Context] = BoundedMap(_MAX_REMEMBERED)

    def of(
        self, request: Request, api: Api | None, upstream_cookies: frozenset[str] = frozenset()
    ) -> Context:
        """Leaves out the named cookies. Raises BadRequest for a wrong control header on a cached route."""
        headers = request.headers
        if upstream_cookies or not isinstance(headers, RepeatedHeaders):
            return self._of(request, api, upstream_cookies)
        name = (
            self,
            api,
            request.method,
            request.path,
            request.query_string,
            request.token_owner,
            request.account,
        )
        context: Context | None = headers.memo.get(name)
        if context is None:
            context = headers.memo[name] = self._of(request, api, upstream_cookies)
        return context

    def _of(self, request: Request, api: Api | None, upstream_cookies: frozenset[str]) -> Context:
        matters = self._matters[api]
        # Without an API the controls are not read, so that is another context.
        line = f"{api is None} {request.method} {request.path}?{request.query_string}"
        pieces = [f"{line} {request.token_owner} {request.account}".encode()]
        for header in request.headers:
            wanted = matters.get(header[0])
            if wanted is None:
                wanted = matters[header[0]] = self._header_matters(header[0].decode("latin-1"), api)
            if wanted:
                pieces += header
        if upstream_cookies:
            pieces += (b"", *sorted(name.encode(errors="replace") for name in upstream_cookies))
        # HTTP allows a line break in none of the pieces.
        text = b"\n".join(pieces)
        digest = blake3(text).digest()
        context = self._remembered.get(digest)
        if context is None:
            context = self._build(digest, request, api, upstream_cookies)
            if len(text) <= _MAX_REMEMBERED_BYTES:
                self._remembered[digest] = context
        return context

    def credentials(self, request: Request) -> Credentials:
        _, in_query = split_query(request.query_string, self._credential_headers)
        headers = {
            name: value for name, value in _decoded(request).items() if self._header_matters(name, None)
        }
        return in_query + header_credentials(headers, self._credential_headers)

    def without_credentials(self, request: Request) -> Request:
        names = self._credential_headers
        headers = [
            header for header in request.headers if not names_credential(header[0].decode("latin-1"), names)
        ]
        return replace(request, query_string=split_query(request.query_string, names)[0], headers=headers)

    def _header_matters(self, name: str, api: Api | None) -> bool:
        if name == "cache-control" or name.startswith("rehit-") or name in self._credential_headers:
            return True
        if any(fnmatchcase(name, pattern) for pattern in self._ignored_headers):
            return False
        return (
            name in self._vary_headers
            or (api is not None and name in api.header_names)
            or not is_harmless(name)
        )

    def _unknown_headers(self, headers: dict[str, str], api: Api) -> dict[str, str]:
        """The values are hashed, since one may be confidential."""
        known = {"cache-control", *self._vary_headers, *api.header_names}
        return {
            name: fingerprint(self._secret, "header", value)
            for name, value in sorted(headers.items())
            if not (
                name in known or name.startswith("rehit-") or names_credential(name, self._credential_headers)
            )
        }

    def _build(
        self, digest: bytes, request: Request, api: Api | None, upstream_cookies: frozenset[str]
    ) -> Context:
        headers = {
            name: value for name, value in _decoded(request).items() if self._header_matters(name, api)
        }
        controls = read_controls(headers) if api else Controls(no_store=True)
        if self._is_shadow:  # every request goes upstream
            controls = replace(controls, only_if_cached=False)
        credentials = [pair for pair in self.credentials(request) if pair[0] not in upstream_cookies]
        if api and len(credentials) > _MAX_CREDENTIALS:
            raise BadRequest(f"A request may carry {_MAX_CREDENTIALS} credentials and cookies at most.", 431)
        if owner := request.token_owner:  # no header can have this name
            account = tenant_of(
                self._secret,
                [("token owner", owner), *(c for c in credentials if c[0] not in _TOKEN_HEADERS)],
            )
        else:
            account = request.account or tenant_of(self._secret, credentials)
        cookies = [pair for pair in credentials if pair[0].startswith("cookie ")]
        bare_account = (
            tenant_of(self._secret, [pair for pair in credentials if pair not in cookies])
            if cookies
            else account
        )
        placement = self._groups.place(account, credentials)
        marks = dict.fromkeys(credential_tag(self._secret, value) for _, value in credentials)
        query_string, _ = split_query(request.query_string, self._credential_headers)
        path, query_string = (
            api.plain_target(request.path, query_string) if api else (request.path, query_string)
        )
        lines = [f"{path}?{query_string}" if query_string else path]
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
            is_signed=not (owner or request.account) and any(is_signature(value) for _, value in credentials),
            unknown_headers=self._unknown_headers(headers, api) if api else {},
            cookies={name: cookie_key(self._secret, bare_account, name, value) for name, value in cookies},
        )


def cookie_key(secret: bytes, account: str, name: str, value: str) -> str:
    """Where the store records that the upstream gave this cookie to this account."""
    return derive_key(Layer.ROUTE, account, "", "cookie 1", fingerprint(secret, name, value))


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
