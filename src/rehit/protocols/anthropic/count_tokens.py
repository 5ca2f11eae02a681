"""POST …/messages/count_tokens"""

from collections.abc import Mapping
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.anthropic.messages import has_hosted_tool
from rehit.protocols.anthropic.provider import AnthropicApi
from rehit.protocols.generic.whole import TokenCountApi


class CountTokensApi(AnthropicApi, TokenCountApi):
    """Counts the tokens of a request to the Messages API."""

    name = "count-tokens"
    route = "/messages/count_tokens"
    prompt_field = "messages"
    system_field = "system"
    result_fields = ("input_tokens",)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        return Reason.HOSTED_TOOL if has_hosted_tool(fields) else None
