"""Finds where a request to the private gateway was meant to go."""

import os
import re
from typing import NamedTuple

from rehit.pipeline.exchange import Request, Upstream, header_value
from rehit.run.variables import PLACEHOLDER_KEY, Target
from rehit.upstreams.http import HttpUpstream
from rehit.upstreams.services import aws_region, service_root
from rehit.upstreams.signing import AwsSigning, is_signed

_VERTEX_REGION = re.compile(r"/locations/([a-z0-9-]+)/")
_SIGNED_REGION = re.compile(r"Credential=[^/]*/\d+/([a-z0-9-]+)/")
_VERTEX_HOSTS = {
    "https://global-aiplatform.": "https://aiplatform.",
    "https://us-aiplatform.": "https://aiplatform.us.rep.",
    "https://eu-aiplatform.": "https://aiplatform.eu.rep.",
}


class Destination(NamedTuple):
    provider: str
    upstream: Upstream


class Upstreams:
    """Opens an upstream for each URL on first use, since most programs call only one provider."""

    def __init__(self, read_seconds: float) -> None:
        self._read_seconds = read_seconds
        self._opened: dict[tuple[str, bool], Upstream] = {}

    def destination(self, target: Target, request: Request) -> Destination:
        """Also names the owner of a credential that changes by itself."""
        authorization, signed = header_value(request.headers, b"authorization"), is_signed(request)
        # Only this user's own program knows the gateway's URL, so a signature or a token is that user's.
        if signed or authorization.startswith("Bearer ya29."):
            profile = (
                os.environ.get("AWS_PROFILE", "")
                if signed
                else os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
            )
            request.token_owner = f"this user {profile}"
        root = service_root(_with_region(target, request.path, authorization))
        if (root, signed) not in self._opened:
            self._opened[root, signed] = self._open(root, signed)
        return Destination(target.provider, self._opened[root, signed])

    async def aclose(self) -> None:
        for upstream in self._opened.values():
            await upstream.aclose()

    def _open(self, root: str, signed: bool) -> Upstream:
        upstream = HttpUpstream(root, read_seconds=self._read_seconds)
        return AwsSigning(upstream, root) if signed else upstream


def has_placeholder_key(request: Request) -> bool:
    return any(PLACEHOLDER_KEY.encode() in value for _, value in request.headers)


def _with_region(target: Target, path: str, authorization: str) -> str:
    if target.provider == "bedrock":
        signed_for = _SIGNED_REGION.search(authorization)
        return target.url.replace("{region}", signed_for[1] if signed_for else aws_region())
    in_path = _VERTEX_REGION.search(path)
    url = target.url.replace("{region}", in_path[1] if in_path else "global")
    for regional, real in _VERTEX_HOSTS.items():
        url = url.replace(regional, real)
    return url
