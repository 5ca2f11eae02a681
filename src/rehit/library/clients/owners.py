"""Gives a signed request, or one with a rotating token, the lasting tenant of the credentials behind it.

The pipeline sees the account in place of the signature or token, which is put back on the way upstream. An
account is taken only from credentials that provably made the request, since a copy of a wrapped client can
hold others.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rehit.core.keys import fingerprint
from rehit.library.clients.upstreams import HttpRequest
from rehit.library.fingerprint.cloud_accounts import (
    Account,
    aws_account,
    aws_credentials_of,
    google_account,
    google_credentials_of,
)
from rehit.pipeline.exchange import Headers, header_value

_SIGV4 = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<scope>[^/]+/\d+/(?P<region>[^/]+)/(?P<service>[^/]+)/aws4_request), ?"
    r"SignedHeaders=(?P<names>[^,]+), ?Signature=(?P<signature>\w+)"
)
_PROOF = b"x-account-secret"
_SHORT_LIVED = (b"authorization", b"x-amz-date", b"x-amz-security-token")


class Owner(NamedTuple):
    """The account behind one request, and how to authorise a request that the pipeline makes of it."""

    account: Account
    original: HttpRequest
    authorization: Callable[[HttpRequest], str]

    def lasting_headers(self, secret: bytes) -> Headers:
        """The store's secret keeps a gateway's callers from claiming this tenant by its name."""
        proof = fingerprint(secret, "account", *self.account)
        kept = [header for header in self.original.headers if header[0] not in _SHORT_LIVED]
        return [*kept, (b"authorization", self.account.name.encode()), (_PROOF, proof.encode())]

    def authorized(self, request: HttpRequest) -> HttpRequest:
        # The pipeline may have changed the body, and a signature covers it without the checksum header.
        dropped = (*_SHORT_LIVED, _PROOF, b"x-amz-content-sha256")
        headers = [header for header in request.headers if header[0] not in dropped]
        headers += [header for header in self.original.headers if header[0] in _SHORT_LIVED[1:]]
        authorization = self.authorization(request._replace(headers=headers))
        return request._replace(headers=[*headers, (b"authorization", authorization.encode())])


def is_signed(headers: Headers) -> bool:
    return header_value(headers, b"authorization").startswith("AWS4-")


def owner_of(request: HttpRequest, client: Any) -> Owner | None:
    """None unless the client's AWS or Google credentials made this request."""
    authorization = header_value(request.headers, b"authorization")
    if signed := _SIGV4.fullmatch(authorization):
        for credentials in aws_credentials_of(client):
            keys = credentials.get_frozen_credentials()
            sign = partial(_signed_like, signed, keys)
            if sign(request).endswith(f"={signed['signature']}"):
                return Owner(aws_account(credentials, keys), request, sign)
    elif (credentials := google_credentials_of(client)) and authorization == f"Bearer {credentials.token}":
        account = google_account(credentials)
        return Owner(account, request, lambda _: authorization) if account else None
    return None


def _signed_like(signed: re.Match[str], keys: Any, request: HttpRequest) -> str:
    """The Authorization header for a request, with the time, scope and header names of an earlier one."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    message = AWSRequest(request.method, request.url, data=request.body)
    names = signed["names"].encode().split(b";")
    for name, value in request.headers:
        if name in names:
            message.headers[name.decode()] = value.decode(errors="replace")
    message.context["timestamp"] = header_value(request.headers, b"x-amz-date")
    signer = SigV4Auth(keys, signed["service"], signed["region"])
    signature = signer.signature(signer.string_to_sign(message, signer.canonical_request(message)), message)
    covered = signer.signed_headers(signer.headers_to_sign(message))
    return f"AWS4-HMAC-SHA256 Credential={signed['scope']}, SignedHeaders={covered}, Signature={signature}"
