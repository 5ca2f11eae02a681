"""What Bedrock's APIs share: paths, errors, guardrails and token counts."""

import re
from typing import Any
from urllib.parse import quote

from rehit.core.prices import Usage
from rehit.protocols.base import Api
from rehit.protocols.json_text import dumps
from rehit.protocols.usage import token_count

_EXCEPTIONS = {
    401: "UnrecognizedClientException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    502: "ServiceUnavailableException",
    503: "ServiceUnavailableException",
}
_STREAM_SUFFIX = re.compile(r"(-with-response)?-stream/?$")


class BedrockApi(Api):
    """The base of Bedrock's APIs, whose paths name the model or its ARN, and whether to stream."""

    version_prefix = "/model/model"
    prefix_pattern = r"/model/(?!.*\.\.)([\w.:@-]|%3[Aa]|%2[Ff])+"
    model_in_path = re.compile(r"/model/(.+)/[\w-]+/?$")
    key_header = "authorization"

    def serves(self, path: str) -> bool:
        return "/model/" in path and super().serves(path)

    def plain_target(self, path: str, query_string: str) -> tuple[str, str]:
        return _STREAM_SUFFIX.sub("", path), query_string

    def with_model(self, path: str, model: str) -> str:
        return f"{path.partition('/model/')[0]}/model/{quote(model, safe='')}{self.route}"

    def error_body(self, status: int, message: str) -> bytes:
        kind = _EXCEPTIONS.get(status, "InternalServerException" if status >= 500 else "ValidationException")
        return dumps({"__type": kind, "message": message})

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> bool:
        return _STREAM_SUFFIX.search(path) is not None


def invoke_headers(is_stream: bool, usage: Usage | None) -> list[tuple[bytes, bytes]]:
    """What InvokeModel says in headers. LangChain and pydantic-ai take their token counts from there."""
    if is_stream:
        return [(b"x-amzn-bedrock-content-type", b"application/json")]
    counts = {b"input": usage.input, b"output": usage.output} if usage else {}
    return [(b"x-amzn-bedrock-%b-token-count" % side, b"%d" % count) for side, count in counts.items()]


def is_blocked(reply: dict[str, Any]) -> bool:
    """Whether a guardrail replaced InvokeModel's answer. One that it only masked is still of use."""
    if reply.get("amazon-bedrock-guardrailAction") != "INTERVENED":
        return False
    trace = dumps(reply.get("amazon-bedrock-trace"))
    return b'"action":"BLOCKED"' in trace or b'"action":"ANONYMIZED"' not in trace


def converse_usage(counts: Any) -> Usage | None:
    """The input count leaves out the tokens that the provider cached."""
    if type(counts) is not dict or not ("inputTokens" in counts or "outputTokens" in counts):
        return None
    read, written = (
        token_count(counts, f"cache{use}InputTokens") or token_count(counts, f"cache{use}InputTokenCount")
        for use in ("Read", "Write")
    )
    details = counts.get("cacheDetails") or ()
    for_long = min(written, sum(token_count(one, "inputTokens") for one in details if one.get("ttl") == "1h"))
    tokens = token_count(counts, "inputTokens"), token_count(counts, "outputTokens")
    return Usage(*tokens, read, written - for_long, for_long)
