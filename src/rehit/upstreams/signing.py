"""AWS Signature Version 4. A signature covers the host, so a client's own cannot pass through a gateway."""

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from rehit.core.errors import ConfigError, RehitError
from rehit.core.extras import needs_extra
from rehit.pipeline.exchange import (
    Call,
    RepeatedHeaders,
    Reply,
    Request,
    Upstream,
    UpstreamError,
    header_value,
)
from rehit.pipeline.request.credentials import is_signature, names_credential, split_query
from rehit.upstreams.services import aws_region

AWS_KEY = "aws"  # as an upstream key, this stands for the machine's AWS credentials

_SIGNATURE_HEADERS = (b"authorization", b"x-amz-date", b"x-amz-security-token", b"x-amz-content-sha256")
_AWS_HOST = re.compile(r"(bedrock-mantle|bedrock|sagemaker)[\w.-]*?\.([a-z]{2}(?:-[a-z]+)+-\d+)\.")


def is_signed(request: Request) -> bool:
    memo = request.headers.memo if isinstance(request.headers, RepeatedHeaders) else {}
    if is_signed not in memo:
        memo[is_signed] = is_signature(header_value(request.headers, b"authorization"))
    return bool(memo[is_signed])


def without_signature(request: Request) -> Request:
    return replace(
        request, headers=[header for header in request.headers if header[0] not in _SIGNATURE_HEADERS]
    )


def aws_credentials() -> Any:
    """Looks where every AWS tool looks: variables, profiles, SSO, and the machine's role."""
    with needs_extra("aws", "Signing with AWS credentials"):
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
    try:
        credentials = Session().get_credentials()
    except BotoCoreError as error:
        raise ConfigError(f"the AWS credentials cannot be read: {error}") from None
    if credentials is None:
        raise ConfigError(
            "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret"
        )
    return credentials


class AwsSigning:
    """Wraps the upstream at `root`, and signs each call with the gateway's own credentials."""

    def __init__(self, upstream: Upstream, root: str, credentials: Any = None) -> None:
        """Without `credentials`, they are looked for at the first call."""
        self.service = upstream.service
        self._upstream, self._root, self._credentials = upstream, root, credentials
        in_host = _AWS_HOST.search(urlsplit(root).netloc)
        self._signing_name, self._region = in_host.groups() if in_host else ("bedrock", aws_region())

    async def send(self, call: Call) -> Reply:
        try:
            # Temporary credentials renew themselves over the network, and a long body takes time to hash.
            signed = await asyncio.to_thread(self._signed, call.request)
        except RehitError as error:
            raise UpstreamError(f"The gateway cannot sign the request: {error}") from None
        except Exception as error:
            raise UpstreamError(
                f"The gateway could not sign the request ({type(error).__name__})."
            ) from error
        return await self._upstream.send(replace(call, request=signed))

    async def aclose(self) -> None:
        await self._upstream.aclose()

    def _signed(self, request: Request) -> Request:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        self._credentials = self._credentials or aws_credentials()
        query_string, _ = split_query(request.query_string)
        headers = [
            pair for pair in without_signature(request).headers if not names_credential(pair[0].decode())
        ]
        covered = {
            name.decode(): value.decode("latin-1")
            for name, value in headers
            if name.startswith((b"x-amz", b"content-type"))
        }
        url = self._root + request.path + (f"?{query_string}" if query_string else "")
        to_sign = AWSRequest(request.method, url, covered, request.body)
        SigV4Auth(self._credentials.get_frozen_credentials(), self._signing_name, self._region).add_auth(
            to_sign
        )
        headers += [
            (name.lower().encode(), value.encode())
            for name, value in to_sign.headers.items()
            if name not in covered
        ]
        return replace(request, query_string=query_string, headers=headers)
