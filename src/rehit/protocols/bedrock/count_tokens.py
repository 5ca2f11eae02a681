"""POST /model/ID/count-tokens"""

from base64 import b64decode
from collections.abc import Mapping
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.anthropic import messages
from rehit.protocols.bedrock import converse
from rehit.protocols.bedrock.provider import BedrockApi
from rehit.protocols.generic.whole import TokenCountApi
from rehit.protocols.json_text import loads
from rehit.protocols.text import MISSHAPEN


class BedrockCountApi(BedrockApi, TokenCountApi):
    """Counts the tokens of a request to Converse or InvokeModel."""

    name = "bedrock-count"
    route = "/count-tokens"
    result_fields = ("inputTokens",)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        try:
            given = fields["input"]
            counted = given.get("converse") or loads(b64decode(given["invokeModel"]["body"]))
            is_hosted = converse.has_hosted_tool(counted) or messages.has_hosted_tool(counted)
        except MISSHAPEN:
            return Reason.UNUSUAL
        return Reason.HOSTED_TOOL if is_hosted else None
