"""POST …/moderations and …/responses/input_tokens: calls that inspect a prompt and generate nothing."""

from collections.abc import Mapping
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.generic.whole import TokenCountApi, WholeRequestApi
from rehit.protocols.openai.provider import OpenAiApi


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
        return Reason.STATEFUL if fields.get("conversation") or fields.get("prompt") else None
