"""POST /model/ID/invoke and /invoke-with-response-stream, for every other family of models.

Each family has its own format. The tables below say where they put the same few facts, and a reply that fits
none of them is delivered and not stored.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from rehit.core.entry import Layer
from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import Answer, Api, ParsedRequest, SchemaCheck, field_at, is_random
from rehit.protocols.bedrock import frames
from rehit.protocols.bedrock.converse import has_hosted_tool
from rehit.protocols.bedrock.invoke_chat import INVOKE_PATTERN
from rehit.protocols.bedrock.provider import BedrockApi, invoke_headers, is_blocked
from rehit.protocols.generic.vectors import vector_fault
from rehit.protocols.generic.whole import WholeRequestApi
from rehit.protocols.json_text import loads
from rehit.protocols.openai import chunks
from rehit.protocols.openai.expectations import expectations
from rehit.protocols.text import MISSHAPEN, is_blank, only_client_tools
from rehit.protocols.usable import Choice, ToolCall, schema_checks
from rehit.protocols.usage import token_count

_METRICS = "amazon-bedrock-invocationMetrics"

# In requests
_TEMPERATURES = (
    "temperature",
    "textGenerationConfig.temperature",
    "inferenceConfig.temperature",
    "parameters.temperature",
)
_SEEDS = ("seed", "random_seed", "imageGenerationConfig.seed", "parameters.seed")
_LIMITS = (
    *("max_tokens", "max_completion_tokens", "max_tokens_to_sample", "max_gen_len", "maxTokens"),
    *("textGenerationConfig.maxTokenCount", "parameters.max_new_tokens"),
)
_IMAGE_FIELDS = ("text_prompts", "imageGenerationConfig", "textToImageParams", "aspect_ratio")

# In replies
_VECTORS = ("embedding", "embeddings", "embeddingsByType")
_ALTERNATIVES = ("choices", "results", "outputs", "completions", "generations")
_TEXTS = ("message.content", "text", "outputText", "generation", "completion", "data.text", "generated_text")
_STOPS = ("finish_reason", "stop_reason", "completionReason", "finishReason.reason", "details.finish_reason")
_FINISHED = frozenset(
    {"stop", "finish", "complete", "end_turn", "stop_sequence", "stop_criteria_met", "endoftext", "eos_token"}
    | {"tool_calls", "tool_use"}
)
_CUT = ("length", "max_tokens")
_FILTERED = ("content_filtered", "content_filter", "error_toxic")
_INPUT_COUNTS = (
    f"{_METRICS}.inputTokenCount",
    "inputTextTokenCount",
    "prompt_token_count",
    "usage.prompt_tokens",
)
_OUTPUT_COUNTS = (f"{_METRICS}.outputTokenCount", "generation_token_count", "usage.completion_tokens")


class InvokeApi(BedrockApi, WholeRequestApi):
    """Titan, Llama, Mistral, Cohere, AI21, Stability, and models in OpenAI's format."""

    name = "bedrock-invoke"
    route = "/invoke"
    route_pattern = INVOKE_PATTERN
    framing = frames.CHUNKS
    prompt_field = "prompt"
    header_names = (*Api.header_names, "accept")

    def is_ending(self, tail: bytes) -> bool:
        return frames.has_last_chunk(tail)

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        body, model = query.body, query.model
        if any(name in body for name in _IMAGE_FIELDS) or "stability." in model:
            return not _first(body, _SEEDS)  # to Stability, a seed of 0 means a random one
        if "rerank" in model:
            return False
        return is_random(_first(body, _TEMPERATURES), _first(body, _SEEDS), by_default)

    def schema_checks(self, query: ParsedRequest, answer: Answer) -> list[SchemaCheck] | None:
        try:
            is_stream = self.is_stream(answer.content_type)
            reply = self._read_stream(answer.body)[0] if is_stream else loads(answer.body)
            expected = expectations(query.body, query.body.get("tools") or [])
            expected.has_token_limit = bool(_first(query.body, _LIMITS))
            return schema_checks(
                expected, [_choice(one) for one in _alternatives(reply) if _stop_reason(one)]
            )
        except MISSHAPEN:
            return None

    def reply_headers(self, content_type: str, body: bytes) -> list[tuple[bytes, bytes]]:
        is_stream = self.is_stream(content_type)
        try:
            return invoke_headers(is_stream, None if is_stream else self._usage_in(loads(body)))
        except MISSHAPEN:
            return []

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return bool(fields)

    def _bypass(self, fields: dict[str, Any], headers: Mapping[str, str]) -> Reason | None:
        if headers.get("accept", "").startswith("image/"):  # the reply is then a bare picture
            return Reason.UNUSUAL
        is_local = only_client_tools(fields, lambda tool: field_at(tool, "type") in (None, "function"))
        return (
            Reason.HOSTED_TOOL
            if has_hosted_tool(fields) or fields.get("connectors") or not is_local
            else None
        )

    def _read_stream(self, body: bytes) -> tuple[dict[str, Any], Reason | None]:
        events = frames.CHUNKS.events(body)
        if any(name == b"error" for name, _ in events):
            return {}, Reason.ERROR
        pieces = [loads(data) for _, data in events]
        reply = {name: value for piece in pieces for name, value in piece.items()}
        if any(map(is_blocked, pieces)):
            return reply, Reason.UNUSABLE
        alternatives = [one for piece in pieces for one in _alternatives(piece)]
        if any("delta" in one for one in alternatives):
            reply["choices"] = chunks.fold(events, "", 1, False).reply["choices"]
        elif type(reply.get("response")) is dict:  # Cohere's last event repeats the whole answer
            reply["choices"] = [reply["response"] | {"finish_reason": reply.get("finish_reason")}]
        elif not pieces or any(_first(one, _TEXTS) is not None for one in alternatives):
            reply["choices"] = _joined(alternatives)
        else:
            return reply, Reason.MALFORMED
        has_stopped = reply["choices"] and all(map(_stop_reason, reply["choices"]))
        return reply, None if frames.CHUNKS.ends_cleanly(body) and (
            has_stopped or _METRICS in reply
        ) else Reason.CUT

    def _usage_in(self, reply: dict[str, Any]) -> Usage | None:
        prompt, output = (
            max(token_count(reply, n) for n in names) for names in (_INPUT_COUNTS, _OUTPUT_COUNTS)
        )
        output = output or sum(token_count(one, "tokenCount") for one in _alternatives(reply))
        return Usage(prompt, output) if prompt or output else None

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        if is_blocked(reply):
            return Reason.UNUSABLE
        if vectors := [reply[name] for name in _VECTORS if name in reply]:
            return vector_fault(vectors)
        if pictures := reply.get("images") or reply.get("artifacts"):
            verdicts = [
                *reply.get("finish_reasons", ()),
                *(field_at(one, "finishReason") for one in pictures),
            ]
            return None if all(pictures) and set(verdicts) <= {None, "SUCCESS"} else Reason.UNUSABLE
        alternatives = _alternatives(reply)
        if alternatives and all("relevance_score" in one for one in alternatives):
            return None
        for one in alternatives:
            choice = _choice(one)
            if _stop_reason(one) not in (*_FINISHED, *_CUT):
                return Reason.UNUSABLE if choice.is_refused else Reason.UNFINISHED
            if is_blank(choice.text) and not choice.calls:
                return Reason.EMPTY
        return None if alternatives else Reason.EMPTY


class InvokeEmbeddingsApi(InvokeApi):
    """Titan's, Nova's and Cohere's embeddings on Bedrock."""

    name = "bedrock-embeddings"
    layer = Layer.EMBEDDING

    def serves(self, path: str) -> bool:
        return super().serves(path) and "embed" in self.model_in(path)

    def asks_for_sample(self, query: ParsedRequest, by_default: bool) -> bool:
        return False


def _first(fields: Any, paths: Iterable[str]) -> Any:
    return next((value for path in paths if (value := field_at(fields, path)) is not None), None)


def _alternatives(reply: dict[str, Any]) -> list[dict[str, Any]]:
    listed = _first(reply, _ALTERNATIVES)
    return [reply] if listed is None else listed


def _stop_reason(alternative: dict[str, Any]) -> str:
    return str(_first(alternative, _STOPS) or "").lower()


def _joined(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A stream's pieces of text, as one alternative for each index."""
    by_index: dict[Any, dict[str, Any]] = {}
    for piece in pieces:
        whole = by_index.setdefault(piece.get("index") or 0, {"text": "", "tool_calls": []})
        whole["text"] += _first(piece, _TEXTS) or ""
        whole["tool_calls"] += field_at(piece, "message.tool_calls") or ()
        whole["stop_reason"] = _stop_reason(piece) or whole.get("stop_reason")
    return list(by_index.values())


def _choice(alternative: dict[str, Any]) -> Choice:
    calls = [
        call.get("function", call) for call in _first(alternative, ("message.tool_calls", "tool_calls")) or ()
    ]
    return Choice(
        text=_first(alternative, _TEXTS) or "",
        calls=[ToolCall(call["name"], _first(call, ("arguments", "parameters")) or {}) for call in calls],
        is_refused=_stop_reason(alternative) in _FILTERED or bool(field_at(alternative, "message.refusal")),
        is_cut=_stop_reason(alternative) in _CUT,
    )
