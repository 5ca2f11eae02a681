"""Google's token counts and Imagen, and other makers' models on Vertex AI."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rehit.core.reasons import Reason
from rehit.protocols.anthropic.count_tokens import CountTokensApi
from rehit.protocols.anthropic.messages import MessagesApi
from rehit.protocols.base import ParsedRequest, Resemblance, field_at, is_random
from rehit.protocols.gemini.provider import GoogleApi, camel_case
from rehit.protocols.gemini.request import bypass_reason
from rehit.protocols.generic.whole import TokenCountApi, WholeRequestApi
from rehit.protocols.openai.chat import ChatApi
from rehit.protocols.text import TextApi


class GeminiCountApi(GoogleApi, TokenCountApi):
    """Counts the tokens of a request to Gemini."""

    name = "gemini-count"
    route = ":countTokens"
    prompt_field = "contents"
    result_fields = ("totalTokens",)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        inner = camel_case(fields).get("generateContentRequest")
        return bypass_reason(inner if type(inner) is dict else fields)


class ImagenApi(GoogleApi, WholeRequestApi):
    """Google's image generation. Every call without a seed draws a new picture."""

    name = "imagen"
    route = ":predict"
    prompt_field = "instances"

    def serves(self, path: str) -> bool:
        return super().serves(path) and self.model_in(path).startswith(("imagen", "imagegeneration"))

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        return is_random(None, field_at(query.body, "parameters.seed"), by_default=True)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        return Reason.STATEFUL if field_at(fields, "parameters.storageUri") else None  # it writes to a bucket

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        images = reply.get("predictions") or []
        if any(image.get("raiFilteredReason") for image in images):
            return Reason.UNUSABLE
        return None if any(image.get("bytesBase64Encoded") for image in images) else Reason.EMPTY


class _RawPredictApi(GoogleApi, TextApi):
    """Vertex AI passes these requests to the maker's own API, so only the path differs."""

    route = ":rawPredict"
    key_header = "authorization"
    required_headers: ClassVar[tuple[tuple[str, str], ...]] = ()
    batch_fields = frozenset()
    publisher: str

    def serves(self, path: str) -> bool:
        return (
            path.endswith((":rawPredict", ":streamRawPredict")) and f"/publishers/{self.publisher}/" in path
        )

    def plain_target(self, path: str, query_string: str) -> tuple[str, str]:
        return path.replace(":streamRawPredict", self.route), query_string

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.NONE


class VertexClaudeApi(_RawPredictApi, MessagesApi):
    """Claude on Vertex AI."""

    name = "vertex-messages"
    route_pattern = ":(rawPredict|streamRawPredict)"
    publisher = "anthropic"

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        body = super().question_body(model, question)
        del body["model"]
        return body | {"anthropic_version": "vertex-2023-10-16"}


class VertexMistralApi(_RawPredictApi, ChatApi):
    """Mistral's models on Vertex AI."""

    name = "vertex-chat"
    route_pattern = VertexClaudeApi.route_pattern
    publisher = "mistralai"


class VertexClaudeCountApi(GoogleApi, CountTokensApi):
    """Counts the tokens of a request to Claude on Vertex AI."""

    name = "vertex-count-tokens"
    route = "/count-tokens:rawPredict"
