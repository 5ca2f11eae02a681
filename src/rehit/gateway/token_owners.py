"""Lets a caller keep its cache when its access token rotates, as Entra's and Google's do every hour."""

import asyncio
import time
from base64 import urlsafe_b64decode
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from rehit.core.bounded import BoundedMap
from rehit.core.entry import Scope
from rehit.core.keys import fingerprint
from rehit.gateway.http.routes import Handler
from rehit.pipeline.exchange import (
    Call,
    Continuation,
    Reply,
    Request,
    Upstream,
    UpstreamError,
    discard,
    header_value,
)
from rehit.protocols.base import BadRequest
from rehit.protocols.json_text import dumps, loads

_MAX_REMEMBERED = 8192
_PROBE_SECONDS = 2.0
_RECHECK_SECONDS = 600.0
_ROTATING_SECONDS = 2 * 86_400  # a token that lasts longer is an API key, and stays its own tenant
_ROTATING_ISSUERS = (
    "https://sts.windows.net/",
    "https://login.microsoftonline.",
    "https://accounts.google.com",
)
# These differ between two tokens of one owner. Every other claim counts, such as the roles and scopes.
_PER_TOKEN_CLAIMS = frozenset(
    {"exp", "iat", "nbf", "jti", "auth_time", "nonce", "at_hash", "c_hash", "sid", "session_state"}
    | {"uti", "aio", "rh", "ipaddr", "xms_ftd", "xms_rd", "xms_tcdt"}  # Entra's own
)


class TokenOwners:
    """Names a JSON Web Token's tenant by its claims, once the upstream has shown that it verified them.

    Anyone can write claims. So the upstream gets two empty requests, which cost nothing: it must let the
    token pass, and refuse the same token with a broken signature. Until then the token is its own tenant.
    """

    def __init__(self, secret: bytes, upstream_of: Callable[[Request], Upstream | None]) -> None:
        self._secret, self._upstream_of = secret, upstream_of
        self._owners: BoundedMap[str, tuple[str, float]] = BoundedMap(_MAX_REMEMBERED)
        self._verifying: dict[str, asyncio.Task[None]] = {}

    def around(self, handler: Handler, head: Request) -> Handler:
        """The handler for requests with this head. Only a rotating token makes it another one."""
        scheme, _, token = header_value(head.headers, b"authorization").partition(" ")
        claims = rotating_claims(token.strip()) if scheme.lower() == "bearer" else None
        return handler if claims is None else partial(self._handle, handler, token.strip(), claims)

    def _handle(
        self, handler: Handler, token: str, claims: dict[str, Any], request: Request
    ) -> Reply | Continuation:
        try:
            upstream = self._upstream_of(replace(request))
        except BadRequest:
            upstream = None
        if upstream is None or time.time() >= claims["exp"]:
            return handler(request)
        name = fingerprint(self._secret, "token", upstream.service, token)
        owner, until = self._owners.get(name, ("", 0.0))
        if time.time() < until:
            return handler(replace(request, token_owner=owner))

        async def after_verifying() -> Reply:
            if name not in self._verifying:
                self._verifying[name] = asyncio.create_task(
                    self._verify(name, upstream, request, token, claims)
                )
                self._verifying[name].add_done_callback(lambda _: self._verifying.pop(name))
            await asyncio.shield(self._verifying[name])
            begun = handler(replace(request, token_owner=self._owners.get(name, ("", 0.0))[0]))
            return begun if isinstance(begun, Reply) else await begun()

        return after_verifying

    async def _verify(
        self, name: str, upstream: Upstream, request: Request, token: str, claims: dict[str, Any]
    ) -> None:
        self._upstream_of(request := replace(request, body=b"{}"))  # this gives it the upstream's own path
        content, _, signature = token.rpartition(".")
        broken = f"{content}.{'B' if signature[:1] == 'A' else 'A'}{signature[1:]}"
        status = await _status_with(upstream, request, token)
        is_verified = status in (200, 400, 422) and await _status_with(upstream, request, broken) in (
            401,
            403,
        )
        owner = fingerprint(self._secret, "token owner", lasting_claims(claims)) if is_verified else ""
        self._owners[name] = (owner, time.time() + (_RECHECK_SECONDS if status < 429 else 5.0))


def lasting_claims(claims: dict[str, Any]) -> bytes:
    """What all of one owner's tokens have in common."""
    return dumps({claim: claims[claim] for claim in sorted(claims) if claim not in _PER_TOKEN_CLAIMS})


def rotating_claims(token: str) -> dict[str, Any] | None:
    """The claims, unverified, of a short-lived token that names its issuer and its subject."""
    try:
        _, payload, _ = token.split(".")
        claims: dict[str, Any] = loads(urlsafe_b64decode(payload + "=="))
        is_short = claims["exp"] - claims.get("iat", time.time()) <= _ROTATING_SECONDS
        rotates = is_short or claims["iss"].startswith(_ROTATING_ISSUERS)
        return claims if rotates and claims["iss"] and (claims.get("oid") or claims["sub"]) else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


async def _status_with(upstream: Upstream, request: Request, token: str) -> int:
    headers = [
        header
        for header in request.headers
        if header[0] != b"authorization" and not header[0].startswith(b"rehit-")
    ]
    headers.append((b"authorization", f"Bearer {token}".encode("latin-1")))
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            reply = await upstream.send(Call(replace(request, headers=headers), Scope(may_store=False)))
            await discard(reply)
    except (UpstreamError, TimeoutError):
        return 503
    return reply.status
