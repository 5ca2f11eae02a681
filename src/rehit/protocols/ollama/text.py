"""POST /api/chat and /api/generate"""

from datetime import UTC, datetime
from typing import Any, ClassVar

from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols.base import ParsedRequest, Resemblance, field_at
from rehit.protocols.canonical import canonical_turns, sorted_fields
from rehit.protocols.conversation import Conversation
from rehit.protocols.framing import Events
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.ollama.provider import JsonLines, OllamaApi
from rehit.protocols.text import Assembly, TextApi, is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall
from rehit.protocols.usage import input_tokens, token_count

_JOINED = ("content", "response", "thinking", "tool_calls", "logprobs", "images")
_ON_EVERY_LINE = ("model", "created_at", "remote_model", "remote_host", "done", "role")


class _OllamaTextApi(OllamaApi, TextApi):
    """A stream's lines have the shape of the plain reply, and the last one has the counts."""

    framing = JsonLines()
    harmless = frozenset({"stream", "keep_alive"})
    shapers: ClassVar[dict[str, Any]] = {"messages": canonical_turns, "options": sorted_fields}
    sampling_fields = ("options.temperature", "options.top_p", "options.top_k", "options.seed")
    usage_field = ""
    embeddings_api = "ollama-embed"

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        is_own = self.prompt_field in body and ("options" in body or "keep_alive" in body)
        return Resemblance.DISTINCT if is_own else Resemblance.NONE

    def usage(self, counts: Any) -> Usage | None:
        usage = Usage(token_count(counts, "prompt_eval_count"), token_count(counts, "eval_count"))
        return usage if usage.total else None

    def is_ending(self, tail: bytes) -> bool:
        return tail.endswith(b"\n") and b'"done_reason"' in tail

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return super().question_body(model, question) | {"stream": False}

    def conversation(self, query: ParsedRequest) -> Conversation:
        conversation, body = super().conversation(query), query.body
        has_images = body.get("images") or any(
            field_at(turn, "images") for turn in body.get("messages") or ()
        )
        return replace(conversation, has_schema=bool(body.get("format")), has_media=bool(has_images))

    def _asks_for_stream(self, fields: dict[str, Any], path: str) -> Any:
        return True if fields.get("stream") is None else fields["stream"]

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        """A request without a prompt loads or unloads the model."""
        return None if fields.get(self.prompt_field) else Reason.PREWARM

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        assembly = Assembly({}, Reason.CUT)
        for _, data in events:
            line = loads(data)
            if line.get("error"):
                return Assembly(assembly.reply, Reason.ERROR)
            if assembly.fault is None:
                return Assembly(assembly.reply, Reason.MALFORMED)  # it goes on after its end
            assembly.fault = None if line["done"] else Reason.CUT
            assembly.is_whole &= _merge(assembly.reply, line)
        return assembly

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        if not reply["done"] or reply.get("done_reason", "stop") not in ("stop", "length"):
            return Reason.UNFINISHED
        (choice,) = self._choices(reply)
        return Reason.EMPTY if is_blank(choice.text) and not choice.calls else None

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        """As from Ollama, the last line says nothing more: some clients take only its counts."""
        said = {n: reply[n] for n in reply if n in (*_JOINED, *_ON_EVERY_LINE, "message")} | {"done": False}
        ending = {name: reply[name] for name in reply if name not in _JOINED} | self._saying("")
        return [dumps(line) + b"\n" for line in (said, ending)]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        wanted, limit = fields.get("format"), field_at(fields, "options.num_predict")
        functions = [tool["function"] for tool in fields.get("tools") or ()]
        return Expectations(
            wants_json=bool(wanted),
            schema=wanted if type(wanted) is dict and wanted else None,
            tools={function["name"]: function.get("parameters") for function in functions},
            has_token_limit=type(limit) in (int, float) and limit > 0,
        )

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        functions = [call["function"] for call in field_at(reply, "message.tool_calls") or ()]
        choice = Choice(
            text=field_at(reply, "message.content") or reply.get("response") or "",
            calls=[ToolCall(function["name"], function.get("arguments") or {}) for function in functions],
            is_cut=reply.get("done_reason") == "length",
        )
        return [choice]

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        moment = datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        counts = {"prompt_eval_count": input_tokens(usage), "eval_count": usage.output}
        ending = {"done": True, "done_reason": "stop", **counts}
        return {"model": query.model, "created_at": moment, **self._saying(text), **ending}

    def _saying(self, text: str) -> dict[str, Any]:
        return {"message": self._turn("assistant", text)} if self.is_chat else {"response": text}


class OllamaChatApi(_OllamaTextApi):
    """Ollama's chat."""

    name = "ollama-chat"
    route = "/api/chat"
    prompt_field = "messages"

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return "model" in fields and type(fields.get("messages", [])) is list

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        if not only_client_tools(fields, lambda tool: field_at(tool, "function.name") is not None):
            return Reason.HOSTED_TOOL
        return super()._bypass(fields, model)


class OllamaGenerateApi(_OllamaTextApi):
    """Ollama's answer to a single prompt. Its reply's `context` holds the prompt's own tokens."""

    name = "ollama-generate"
    route = "/api/generate"
    prompt_field = "prompt"
    system_field = "system"
    is_chat = False

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return {"model": model, "prompt": question, "stream": False}

    def conversation(self, query: ParsedRequest) -> Conversation:
        """No other question's answer may stand in, since the caller can go on from its `context`."""
        return replace(super().conversation(query), question="")

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return "model" in fields and type(fields.get("prompt", "")) is str and "messages" not in fields


def _merge(reply: dict[str, Any], line: dict[str, Any]) -> bool:
    """False if an unknown field comes on several lines, since it may be in pieces."""
    is_whole = True
    for name, value in line.items():
        if name == "message":
            is_whole &= _merge(reply.setdefault(name, {}), value)
        elif name in _JOINED and reply.get(name):
            reply[name] += value or type(reply[name])()
        else:
            is_whole &= name in _ON_EVERY_LINE or not reply.get(name)
            reply[name] = value
    return is_whole
