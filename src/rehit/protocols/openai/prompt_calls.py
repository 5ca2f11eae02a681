"""POST …/moderations, …/responses/input_tokens and …/responses/compact: calls that work on a prompt."""

from collections.abc import Mapping
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.generic.whole import TokenCountApi, WholeRequestApi
from rehit.protocols.openai.provider import OpenAiApi
from rehit.protocols.openai.responses import bypass_reason


class ModerationsApi(OpenAiApi, WholeRequestApi):
    """OpenAI's moderation. A text and an image in one request get one verdict, so inputs are not split."""

    name = "moderations"
    route = "/moderations"
    result_fields = ("results",)


class InputTokensApi(OpenAiApi, TokenCountApi):
    """Counts the tokens of a request to the Responses API."""

    name = "input-tokens"
    route = "/responses/input_tokens"
    result_fields = ("input_tokens",)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        return bypass_reason(fields, "")


class CompactApi(OpenAiApi, WholeRequestApi):
    """Shortens a conversation. A rerun of an agent can go on hitting only if it gets the same summary."""

    name = "compact"
    route = "/responses/compact"
    harmless = frozenset({"prompt_cache_key"})
    result_fields = ("output",)

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return "input" in fields or "previous_response_id" in fields

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        return bypass_reason(fields, "")
