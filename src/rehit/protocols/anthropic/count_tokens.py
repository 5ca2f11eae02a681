"""POST …/messages/count_tokens"""

from rehit.protocols.anthropic.provider import AnthropicApi
from rehit.protocols.generic.whole import TokenCountApi


class CountTokensApi(AnthropicApi, TokenCountApi):
    """Counts the tokens of a request to the Messages API."""

    name = "count-tokens"
    route = "/messages/count_tokens"
    prompt_field = "messages"
    system_field = "system"
    result_fields = ("input_tokens",)
