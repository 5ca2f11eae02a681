"""POST /model/ID/converse and /converse-stream"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.anthropic import messages
from rehit.protocols.base import ParsedRequest, Resemblance, field_at
from rehit.protocols.bedrock import converse_events, frames
from rehit.protocols.bedrock.provider import BedrockApi, converse_usage
from rehit.protocols.canonical import sorted_fields
from rehit.protocols.conversation import Conversation
from rehit.protocols.framing import Events, Framing
from rehit.protocols.json_text import loads
from rehit.protocols.remote_content import has_remote_media
from rehit.protocols.text import Assembly, TextApi, is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall
from rehit.protocols.usage import input_tokens

_EXTRA = "additionalModelRequestFields"
_FINISHED = ("end_turn", "tool_use", "stop_sequence", "max_tokens")
_UNUSABLE = (
    *("guardrail_intervened", "content_filtered", "refusal"),
    *("malformed_model_output", "malformed_tool_use", "model_context_window_exceeded"),
)
_LIMIT_FIELDS = ("inferenceConfig.maxTokens", "inferenceConfig.max_new_tokens", f"{_EXTRA}.max_tokens")
_BLOCK_TYPES = {"text": "text", "reasoningContent": "thinking", "toolUse": "tool", "toolResult": "tool"}


def _blocks(blocks: Any) -> Any:
    """Cache points mark what the provider should keep, and cannot change the answer."""
    if type(blocks) is not list:
        return blocks
    return [block for block in blocks if not (type(block) is dict and block.keys() == {"cachePoint"})]


def _turns(turns: list[Any]) -> list[Any]:
    return [
        sorted_fields(turn | {"content": _blocks(turn.get("content"))}) if type(turn) is dict else turn
        for turn in turns
    ]


def _tool_config(config: Any) -> Any:
    return sorted_fields(config | {"tools": _blocks(config.get("tools"))}) if type(config) is dict else config


class ConverseApi(BedrockApi, TextApi):
    """Bedrock's Converse, one format for all of its chat models."""

    name = "converse"
    route = "/converse"
    route_pattern = "/converse(-stream)?"
    framing: ClassVar[Framing] = frames.FRAMES
    prompt_field = "messages"
    system_field = "system"
    tools_field = "toolConfig"
    sampling_fields = (
        "inferenceConfig.temperature",
        "inferenceConfig.topP",
        f"{_EXTRA}.top_k",
        f"{_EXTRA}.seed",
    )
    harmless = frozenset()
    shapers: ClassVar[dict[str, Any]] = {
        "messages": _turns,
        "system": _blocks,
        "toolConfig": _tool_config,
        "inferenceConfig": sorted_fields,
    }

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        """Its content blocks have no `type`."""
        turns = body.get("messages")
        blocks = field_at(turns[0], "content") if type(turns) is list and turns else None
        is_own = type(blocks) is list and any(type(b) is dict and "type" not in b for b in blocks)
        return Resemblance.DISTINCT if is_own else Resemblance.NONE

    def usage(self, counts: Any) -> Usage | None:
        return converse_usage(counts)

    def is_ending(self, tail: bytes) -> bool:
        return b"\x00\x08metadata" in tail  # the value of a frame's header, behind its length

    def has_remote_content(self, query: ParsedRequest) -> bool:
        return has_remote_media(query.body["messages"])

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return {"messages": [self._turn("user", question)]}

    def conversation(self, query: ParsedRequest) -> Conversation:
        conversation, body = super().conversation(query), query.body
        has_format = field_at(body, "outputConfig.textFormat") or field_at(
            body, f"{_EXTRA}.output_config.format"
        )
        return replace(
            conversation,
            # A guardrail must see each new question, so no other question's answer may stand in.
            question="" if body.get("guardrailConfig") else conversation.question,
            has_tools=bool(body.get("toolConfig") or field_at(body, f"{_EXTRA}.tools")),
            has_schema=bool(has_format),
        )

    def _turn(self, role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": [{"text": text}]}

    def _labelled_turns(self, fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        for label, turn in super()._labelled_turns(fields):
            if type(turn) is not dict or type(turn.get("content")) is not list:
                yield label, turn
            elif turn["content"] or label != self.system_field:
                yield label, turn | {"content": [_typed(block) for block in turn["content"]]}

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        if ":prompt/" in model or fields.get("promptVariables"):  # a saved prompt, which can be edited
            return Reason.STATEFUL
        return Reason.HOSTED_TOOL if has_hosted_tool(fields) else None

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        return converse_events.fold((n.decode(), {} if n == b"error" else loads(data)) for n, data in events)

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        if reply["stopReason"] not in _FINISHED:
            return Reason.UNUSABLE if reply["stopReason"] in _UNUSABLE else Reason.UNFINISHED
        blocks = reply["output"]["message"]["content"]
        if any("toolResult" in b or field_at(b, "toolUse.type") == "server_tool_use" for b in blocks):
            return Reason.HOSTED_TOOL
        has_substance = any(
            not is_blank(b["text"]) if "text" in b else "reasoningContent" not in b for b in blocks
        )
        return None if has_substance else Reason.EMPTY

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        events = converse_events.unfold(reply)
        return None if events is None else [self._frame(name, event) for name, event in events]

    def _frame(self, name: str, event: dict[str, Any]) -> bytes:
        return frames.frame(name, event)

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        specs = [
            tool["toolSpec"] for tool in field_at(fields, "toolConfig.tools") or () if "toolSpec" in tool
        ]
        choice = field_at(fields, "toolConfig.toolChoice") or {}
        chosen = field_at(choice, "tool.name")
        offered = {s["name"]: field_at(s, "inputSchema.json") for s in specs if chosen in (None, s["name"])}
        schema = field_at(fields, f"{_EXTRA}.output_config.format.schema")
        text_format = field_at(fields, "outputConfig.textFormat")
        with suppress(ValueError, TypeError):
            schema = loads(field_at(text_format, "structure.jsonSchema.schema"))
        has_more_tools = field_at(fields, f"{_EXTRA}.tools") or any(_blocks_named(fields, "toolAddition"))
        return Expectations(
            wants_json=bool(text_format),
            schema=schema,
            tools=None if has_more_tools else offered,
            needs_call="any" in choice or "tool" in choice,
            has_token_limit=any(field_at(fields, name) for name in _LIMIT_FIELDS),
        )

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        blocks = reply["output"]["message"]["content"]
        texts = [part for block in blocks for part in field_at(block, "citationsContent.content") or [block]]
        uses = [block["toolUse"] for block in blocks if "toolUse" in block]
        choice = Choice(
            text="".join(part.get("text", "") for part in texts),
            calls=[ToolCall(use["name"], use.get("input", {})) for use in uses],
            is_cut=reply["stopReason"] == "max_tokens",
        )
        return [choice]

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        return {
            "output": {"message": self._turn("assistant", text)},
            "stopReason": "end_turn",
            "usage": {
                "inputTokens": input_tokens(usage),
                "outputTokens": usage.output,
                "totalTokens": usage.total,
            },
            "metrics": {"latencyMs": 0},
        }


def has_hosted_tool(fields: dict[str, Any]) -> bool:
    """Tools come in Converse's own format, or in the model's among the additional fields."""
    config, extra = fields.get("toolConfig"), fields.get(_EXTRA)
    if type(config) is dict and not only_client_tools(config, _runs_on_client):
        return True
    return type(extra) is dict and messages.has_hosted_tool(extra)


def _runs_on_client(tool: Any) -> bool:
    return type(tool) is dict and tool.keys() <= {"toolSpec", "cachePoint"}


def _blocks_named(fields: dict[str, Any], kind: str) -> Iterable[Any]:
    return (field_at(block, kind) for turn in fields["messages"] for block in turn.get("content") or ())


def _typed(block: Any) -> Any:
    """A block with a type, as the other APIs write it."""
    if type(block) is not dict or not block:
        return block
    kind = next(iter(block))
    return {"type": _BLOCK_TYPES.get(kind, kind)} | block
