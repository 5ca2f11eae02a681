"""POST /v2/chat"""

from typing import Any

from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import ParsedRequest, field_at
from rehit.protocols.canonical import COMMON_SHAPERS, canonical_turns
from rehit.protocols.cohere.provider import CohereApi
from rehit.protocols.conversation import Conversation
from rehit.protocols.framing import Events
from rehit.protocols.json_text import loads
from rehit.protocols.text import Assembly, TextApi, is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall
from rehit.protocols.usage import input_tokens, token_count

_FINISHED = ("COMPLETE", "STOP_SEQUENCE", "MAX_TOKENS", "TOOL_CALL")


class CohereChatApi(CohereApi, TextApi):
    """Cohere's chat. A stream answers only streams; a plain reply of text alone answers both."""

    name = "cohere-chat"
    route = "/v2/chat"
    prompt_field = "messages"
    harmless = frozenset({"stream", "priority"})
    shapers = COMMON_SHAPERS | {"messages": canonical_turns}
    sampling_fields = ("temperature", "p", "k", "seed")
    embeddings_api = "cohere-embed"

    def usage(self, counts: Any) -> Usage | None:
        """The billed counts, which leave out what Cohere adds to a prompt."""
        billed = field_at(counts, "billed_units") or field_at(counts, "tokens")
        return (
            Usage(token_count(billed, "input_tokens"), token_count(billed, "output_tokens"))
            if billed
            else None
        )

    def is_ending(self, tail: bytes) -> bool:
        return b'"message-end"' in tail[-4096:] and tail.endswith(b"\n")

    def conversation(self, query: ParsedRequest) -> Conversation:
        """Documents ground the answer as a tool's result would, so no pinned text may stand in."""
        conversation = super().conversation(query)
        return replace(conversation, has_tools=conversation.has_tools or bool(query.body.get("documents")))

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        is_local = only_client_tools(fields, lambda tool: field_at(tool, "type") in (None, "function"))
        return None if is_local and not fields.get("connectors") else Reason.HOSTED_TOOL

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        text, calls = [], {}
        assembly = Assembly({}, Reason.CUT, is_whole=False)
        for name, data in events:
            if name == b"error":
                return Assembly({}, Reason.ERROR)
            event: dict[str, Any] = {"type": ""} if data == b"[DONE]" else loads(data)
            kind, said = event["type"], field_at(event, "delta.message")
            if kind in ("content-start", "content-delta"):
                text.append(field_at(said, "content.text") or "")
            elif kind == "tool-call-start":
                calls[event.get("index")] = {"arguments": ""} | said["tool_calls"]["function"]
            elif kind == "tool-call-delta":
                calls[event.get("index")]["arguments"] += said["tool_calls"]["function"]["arguments"]
            elif kind == "message-end":
                assembly.reply, assembly.fault = event["delta"], None
        assembly.reply["message"] = {
            "content": [{"text": "".join(text)}],
            "tool_calls": [{"function": function} for function in calls.values()],
        }
        return assembly

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        if reply["finish_reason"] not in _FINISHED:
            return Reason.ERROR if str(reply["finish_reason"]).startswith("ERROR") else Reason.UNFINISHED
        (choice,) = self._choices(reply)
        return Reason.EMPTY if is_blank(choice.text) and not choice.calls else None

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        message = reply["message"]
        if reply.get("logprobs") or any(message[name] for name in message.keys() - {"role", "content"}):
            return None
        opening = {"role": "assistant", "content": [], "tool_plan": "", "tool_calls": [], "citations": []}
        events: list[dict[str, Any]] = [
            {"type": "message-start", "id": reply["id"], "delta": {"message": opening}}
        ]
        for index, part in enumerate(message["content"]):
            kind = part["type"]
            for name, piece in (("start", {"type": kind, kind: ""}), ("delta", {kind: part[kind]})):
                events.append(
                    {"type": f"content-{name}", "index": index, "delta": {"message": {"content": piece}}}
                )
            events.append({"type": "content-end", "index": index})
        events.append({"type": "message-end", "delta": {n: reply[n] for n in ("finish_reason", "usage")}})
        return [*(sse.event(event, event["type"]) for event in events), sse.DONE]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        functions = [tool["function"] for tool in fields.get("tools") or ()]
        offered = {function["name"]: function.get("parameters") for function in functions}
        return Expectations(
            wants_json=field_at(fields, "response_format.type") == "json_object",
            schema=field_at(fields, "response_format.json_schema")
            or field_at(fields, "response_format.schema"),
            tools={} if fields.get("tool_choice") == "NONE" else offered,
            needs_call=fields.get("tool_choice") == "REQUIRED",
            has_token_limit=bool(fields.get("max_tokens")),
        )

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        functions = [call["function"] for call in reply["message"].get("tool_calls") or ()]
        # Cohere writes `null` for a call without arguments.
        given = [(function["name"], function.get("arguments")) for function in functions]
        choice = Choice(
            text="".join(part.get("text") or "" for part in reply["message"].get("content") or ()),
            calls=[ToolCall(name, "{}" if text in (None, "null") else text) for name, text in given],
            is_cut=reply["finish_reason"] == "MAX_TOKENS",
        )
        return [choice]

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        counts = {"input_tokens": input_tokens(usage), "output_tokens": usage.output}
        return {
            "id": name,
            "message": {"role": "assistant", "content": [{"type": "text", "text": text}]},
            "finish_reason": "COMPLETE",
            "usage": {"billed_units": counts, "tokens": counts},
        }
