"""POST /model/ID/invoke and /invoke-with-response-stream, for the models that chat: Claude and Nova."""

from typing import Any, ClassVar

from msgspec.structs import replace

from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.anthropic.messages import MessagesApi
from rehit.protocols.base import Resemblance
from rehit.protocols.bedrock import converse_events, frames
from rehit.protocols.bedrock.converse import ConverseApi
from rehit.protocols.bedrock.provider import BedrockApi, invoke_headers, is_blocked
from rehit.protocols.framing import Events, Framing
from rehit.protocols.json_text import loads
from rehit.protocols.text import MISSHAPEN, Assembly, TextApi

INVOKE_PATTERN = "/invoke(-with-response-stream)?"

_GUARDRAIL_FIELDS = ("amazon-bedrock-guardrailAction", "amazon-bedrock-trace")


class _InvokedChatApi(BedrockApi, TextApi):
    route = "/invoke"
    route_pattern = INVOKE_PATTERN
    framing: ClassVar[Framing] = frames.CHUNKS

    def fits(self, body: bytes) -> bool:
        return b'"messages"' in body

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.NONE

    def is_ending(self, tail: bytes) -> bool:
        return frames.has_last_chunk(tail)

    def reply_headers(self, content_type: str, body: bytes) -> list[tuple[bytes, bytes]]:
        is_stream = self.is_stream(content_type)
        try:
            return invoke_headers(is_stream, None if is_stream else self.usage(loads(body)["usage"]))
        except MISSHAPEN:
            return []

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        """A guardrail gives its verdict on any of the model's events."""
        assembly = self._fold(events, request)
        for _, data in events:
            if b"amazon-bedrock-guardrailAction" in data and not is_blocked(assembly.reply):
                assembly.reply |= {n: value for n, value in loads(data).items() if n in _GUARDRAIL_FIELDS}
        return replace(assembly, fault=Reason.UNUSABLE) if is_blocked(assembly.reply) else assembly

    def _fold(self, events: Events, request: dict[str, Any]) -> Assembly:
        return super()._assemble(events, request)  # type: ignore[safe-super]

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        return Reason.UNUSABLE if is_blocked(reply) else super()._fault(reply)  # type: ignore[safe-super]


class BedrockClaudeApi(_InvokedChatApi, MessagesApi):
    """Claude on Bedrock: the Messages API in event frames. An ARN can hide the model, so the body tells."""

    name = "bedrock-messages"
    required_headers = ()
    prompt_cache = None  # Bedrock refuses breakpoints on some of the models
    batch_fields = frozenset()

    def fits(self, body: bytes) -> bool:
        return b'"anthropic_version"' in body and super().fits(body)

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        body = super().question_body(model, question)
        del body["model"]
        return body | {"anthropic_version": "bedrock-2023-05-31"}

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        if not reply.keys().isdisjoint(_GUARDRAIL_FIELDS):
            return None
        events = [loads(data) for _, data in sse.parse_events(b"".join(super()._stream(reply, form) or ()))]
        counts = reply["usage"]
        metrics = {"inputTokenCount": counts["input_tokens"], "outputTokenCount": counts["output_tokens"]}
        events[-1]["amazon-bedrock-invocationMetrics"] = metrics | {
            "invocationLatency": 0,
            "firstByteLatency": 0,
        }
        return [frames.chunk(event) for event in events]


class NovaApi(_InvokedChatApi, ConverseApi):
    """Amazon's Nova models, whose own format is that of Converse."""

    name = "bedrock-nova"

    def serves(self, path: str) -> bool:
        return "amazon.nova" in path and super().serves(path)

    def _fold(self, events: Events, request: dict[str, Any]) -> Assembly:
        documents: list[dict[str, Any]] = [
            {"error": {}} if name == b"error" else loads(data) for name, data in events
        ]
        named = [
            pair for one in documents for pair in one.items() if not pair[0].startswith("amazon-bedrock")
        ]
        # Nova may number each piece of text as a block of its own, which no plain reply does.
        return replace(converse_events.fold(named), is_whole=False)

    def _frame(self, name: str, event: dict[str, Any]) -> bytes:
        return frames.chunk({name: event})
