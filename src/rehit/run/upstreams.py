"""Finds where a request to the private gateway was meant to go."""

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from rehit.gateway.token_owners import lasting_claims, rotating_claims
from rehit.pipeline.exchange import Request, Upstream, header_value
from rehit.protocols.base import BadRequest
from rehit.run.variables import PLACEHOLDER_KEY, VERTEX_URL, Target
from rehit.upstreams.http import HttpUpstream
from rehit.upstreams.services import PROVIDERS, aws_region, service_root
from rehit.upstreams.signing import AwsSigning, is_signed

_VERTEX_PATH = re.compile(r"/v1beta1/|/[^/]+/(projects|publishers)/")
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
        """Also names the owner of a credential that changes by itself. Raises BadRequest."""
        authorization, signed = header_value(request.headers, b"authorization"), is_signed(request)
        request.token_owner = _token_owner(authorization, signed)
        target = _as_meant(target, request)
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


def this_user() -> str:
    """People may share a store and not their keys."""
    return f"{Path.home()} {platform.node()}"


def _token_owner(authorization: str, signed: bool) -> str:
    """Only this user's own program knows the gateway's URL, so a signature or a token is that user's."""
    if signed:
        lasting_key = "" if os.environ.get("AWS_SESSION_TOKEN") else os.environ.get("AWS_ACCESS_KEY_ID", "")
        account = f"{os.environ.get('AWS_PROFILE', '')} {lasting_key}"
    elif authorization.startswith("Bearer ya29."):
        account = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    elif claims := rotating_claims(authorization.removeprefix("Bearer ")):
        account = lasting_claims(claims).decode()
    else:
        return ""
    return ascii(f"{this_user()} {account}")


def _as_meant(target: Target, request: Request) -> Target:
    """Some SDKs read a variable that was set for another, and would have called another URL without it."""
    if target.url == PROVIDERS["gemini"] and _VERTEX_PATH.match(request.path):
        return Target("vertex", VERTEX_URL)
    if target.url == PROVIDERS["anthropic"] and not request.path.startswith(("/v1/", "/api/")):
        request.path = f"/v1{request.path}"  # the Vercel AI SDK takes the version for part of the base URL
    if target.url == f"{PROVIDERS['openai']}/v1" and "api-version=" in request.query_string:
        raise BadRequest(
            "This call is for Azure, and its client took OPENAI_BASE_URL for its endpoint, so rehit did not "
            "send it. Export AZURE_OPENAI_ENDPOINT, and give rehit run the JavaScript command itself."
        )
    return target


def _with_region(target: Target, path: str, authorization: str) -> str:
    if target.provider == "bedrock":
        signed_for = _SIGNED_REGION.search(authorization)
        return target.url.replace("{region}", signed_for[1] if signed_for else aws_region())
    in_path = _VERTEX_REGION.search(path)
    url = target.url.replace("{region}", in_path[1] if in_path else "global")
    for regional, real in _VERTEX_HOSTS.items():
        url = url.replace(regional, real)
    return url
