"""POST …/responses"""

import re
from typing import Any, Final

from msgspec.structs import replace

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.base import PLAIN, STREAM, Answer, ParsedRequest, Resemblance, field_at
from rehit.protocols.canonical import COMMON_SHAPERS, canonical_turns
from rehit.protocols.conversation import Content, Conversation
from rehit.protocols.framing import Events
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.openai.choices import is_searching_model
from rehit.protocols.openai.expectations import expectations
from rehit.protocols.openai.provider import HARMLESS_FIELDS, OpenAiApi, OpenAiPromptCache
from rehit.protocols.openai.response_events import events_of
from rehit.protocols.text import Assembly, TextApi, is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall
from rehit.protocols.usage import input_tokens

# Ends the form of a request with `store: false`: its reply's id cannot be a `previous_response_id`.
_UNSTORED: Final = "+unstored"

# A response or an item never changes, so a request that names one by its id needs no place here.
_STATE_FIELDS = ("conversation", "background", "prompt")
# Tool search may run at the provider, but only over the request's own tools.
_CLIENT_TOOLS = ("function", "custom", "local_shell", "apply_patch", "tool_search")
_NAMED_CALLS = ("function_call", "custom_tool_call")
_HOSTED_CALLS = frozenset(
    {"clock_call", "web_search_call", "x_search_call", "file_search_call", "code_interpreter_call", "program"}
    | {"image_generation_call", "mcp_call", "mcp_list_tools", "mcp_approval_request", "shell_call_output"}
    | {"video_metadata_call", "video_read_call"}
)
_ENDINGS = {
    "response.completed": None,
    "response.incomplete": None,
    "response.failed": Reason.ERROR,
}
_SUCCESSFUL_ENDING = re.compile(rb'"response\.(completed|incomplete)"')
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"(resp[^"]{1,200})"')
_RESPONSE_PATH = re.compile(r"/responses/([^/]+)")


class ResponsesApi(OpenAiApi, TextApi):
    """OpenAI's Responses API."""

    name = "responses"
    route = "/responses"
    prompt_field = "input"
    system_field = "instructions"
    harmless = HARMLESS_FIELDS | {"stream_options"}
    echo_fields = ("user", "safety_identifier", "metadata", "prompt_cache_key")
    shapers = COMMON_SHAPERS | {"input": canonical_turns}
    prompt_cache = OpenAiPromptCache("input", ("input_text", "input_image", "input_file"))

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        return Resemblance.SHAPE if "input" in body else Resemblance.NONE

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return super().question_body(model, question) | {"store": False}

    def stored_reply_id(self, first_bytes: bytes) -> str:
        match = _RESPONSE_ID.search(first_bytes)
        return match[1].decode("latin-1") if match else ""

    def stored_reply_in(self, path: str) -> str:
        match = _RESPONSE_PATH.search(path)
        return match[1] if match else ""

    def continued_reply(self, query: ParsedRequest) -> str:
        previous = query.body.get("previous_response_id")
        return previous if isinstance(previous, str) else ""

    def conversation(self, query: ParsedRequest) -> Conversation:
        """A request that names earlier turns only by their ids has a history that cannot be read here."""
        conversation = super().conversation(query)
        return replace(conversation, is_agent_turn=conversation.is_agent_turn or _is_chained(query.body))

    def is_ending(self, tail: bytes) -> bool:
        if not tail.endswith((b"\n", b"\r")):
            return False
        events = sse.last_events(tail, 2)
        if not events:  # the last event repeats the request, and can be longer than the tail
            return len(tail) >= 60_000 and tail.endswith((b"\n\n", b"\r\n\r\n", b"\r\r"))
        return any(data == b"[DONE]" or _SUCCESSFUL_ENDING.search(data) for _, data in events)

    def _has_shape(self, fields: dict[str, Any]) -> bool:
        return type(fields.get("input")) in (str, list) or any(
            map(fields.get, (*_STATE_FIELDS, "previous_response_id"))
        )

    def _canonical(self, fields: dict[str, Any]) -> dict[str, Any]:
        canonical = super()._canonical(fields)
        # A model ignores reasoning items that were made for another end user, so the user counts here.
        if fields.get("safety_identifier") and any(
            item.get("type") == "reasoning" for item in _items(fields)
        ):
            canonical["safety_identifier"] = fields["safety_identifier"]
        options = fields.get("stream_options")
        if options and not (
            type(options) is dict and options.keys() <= {"include_obfuscation", "include_usage"}
        ):
            canonical["stream_options"] = options
        return canonical

    def _form(self, fields: dict[str, Any], stream: bool) -> str:
        return (STREAM if stream else PLAIN) + (_UNSTORED if fields.get("store") is False else "")

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        return bypass_reason(fields, model)

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        reply: dict[str, Any] = {}
        fault: Reason | None = Reason.CUT
        finished_items: dict[int, Any] = {}
        for name, data in events:
            if data == b"[DONE]":
                fault = Reason.UNFINISHED if fault == Reason.CUT else fault
                continue
            event = loads(b'{"type":"error"}' if name == b"error" else data)
            kind = event.get("type")
            if kind in ("error", "response.error") or event.get("error"):
                return Assembly(reply, Reason.ERROR)
            if kind == "response.output_item.done":
                finished_items[event.get("output_index", len(finished_items))] = event["item"]
            elif kind in _ENDINGS and fault in (Reason.CUT, None):
                reply, fault = event["response"], _ENDINGS[kind]
        if not fault and not reply.get("output"):  # some servers do not repeat the items at the end
            reply["output"] = [finished_items[index] for index in sorted(finished_items)]
        return Assembly(reply, fault)

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        is_cut = (
            reply["status"] == "incomplete"
            and field_at(reply, "incomplete_details.reason") == "max_output_tokens"
        )
        if reply["status"] != "completed" and not is_cut:
            return Reason.ERROR if reply["status"] == "failed" else Reason.UNFINISHED
        if any(item["type"] in _HOSTED_CALLS for item in reply["output"]):
            return Reason.HOSTED_TOOL  # a server can run some tools that the request does not list
        return None if any(map(_has_substance, reply["output"])) else Reason.EMPTY

    def _convert(self, query: ParsedRequest, answer: Answer) -> tuple[str, bytes] | None:
        if answer.form.endswith(_UNSTORED) and not query.form.endswith(_UNSTORED):
            return None
        if query.stream == answer.form.startswith(STREAM):
            return answer.content_type, answer.body
        return super()._convert(query, answer)

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        return events_of(reply)

    def _with_own_fields(self, query: ParsedRequest, body: bytes) -> bytes:
        own = {
            name: query.body.get(name) or ({} if name == "metadata" else None) for name in self.echo_fields
        }

        def corrected(document: bytes) -> bytes:
            event = {} if document == b"[DONE]" else loads(document)
            reply = event.get("response", {}) if query.stream else event
            changes = {
                name: own[name]
                for name in own.keys() & reply.keys()
                if (reply[name] or own[name]) and reply[name] != own[name]
            }
            reply |= changes
            return dumps(event) if changes else document

        if not query.stream:
            return corrected(body)
        events = sse.parse_events(body)
        mended = [(name, corrected(data)) for name, data in events]
        if mended == events:
            return body
        return b"".join(
            sse.DONE if data == b"[DONE]" else sse.event(loads(data), name.decode()) for name, data in mended
        )

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        tools = [tool for owner in (fields, *_items(fields)) for tool in owner.get("tools") or ()]
        return expectations(fields, tools)

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        items = reply["output"]
        messages = [item["content"] for item in items if item["type"] == "message"]
        calls = [
            ToolCall(item["name"], item.get("arguments") or {})
            if item["type"] in _NAMED_CALLS
            else ToolCall("", {})
            for item in items
            if item["type"].endswith("_call") and item.get("execution") != "server"
        ]
        choice = Choice(
            text="".join(part.get("text") or "" for part in messages[-1]) if messages else "",
            calls=calls,
            is_refused=any(part["type"] == "refusal" for parts in messages for part in parts),
            is_cut=reply["status"] == "incomplete",
        )
        return [choice]

    def _content(self, reply: dict[str, Any]) -> Content:
        parts = [part for item in reply["output"] if item["type"] == "message" for part in item["content"]]
        return Content(
            text="".join(part.get("text") or part.get("refusal") or "" for part in parts),
            calls=tuple(
                _call(item) for item in reply["output"] if item["type"] not in ("message", "reasoning")
            ),
            refused=any(part["type"] == "refusal" for part in parts),
        )

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        message = {"id": f"msg_{name}", "type": "message", "status": "completed", "role": "assistant"}
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": created,
            "status": "completed",
            "error": None,
            "incomplete_details": None,
            "model": query.model,
            "output": [message | {"content": [{"type": "output_text", "text": text, "annotations": []}]}],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "store": False,
            "usage": {
                "input_tokens": input_tokens(usage),
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read,
                    "cache_write_tokens": usage.cache_write,
                },
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total,
            },
        }


def bypass_reason(fields: dict[str, Any], model: str) -> Reason | None:
    items = _items(fields)
    if any(map(fields.get, _STATE_FIELDS)):
        return Reason.STATEFUL
    if field_at(fields, "prompt_cache_options.prewarm"):
        return Reason.PREWARM
    is_local = all(only_client_tools(owner, _runs_on_client) for owner in (fields, *items))
    searches = is_searching_model(model) or fields.get("plugins")
    return Reason.HOSTED_TOOL if searches or not is_local else None


def _items(fields: dict[str, Any]) -> list[dict[str, Any]]:
    items = fields.get("input")
    return [item for item in items if type(item) is dict] if type(items) is list else []


def _is_chained(fields: dict[str, Any]) -> bool:
    return bool(fields.get("previous_response_id")) or any(map(_is_reference, _items(fields)))


def _is_reference(item: dict[str, Any]) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _runs_on_client(tool: Any) -> bool:
    kind = tool.get("type") if type(tool) is dict else None
    if kind == "namespace":
        return only_client_tools(tool, _runs_on_client)
    if kind == "shell":
        return bool(field_at(tool, "environment.type") == "local")
    return kind in _CLIENT_TOOLS or (type(kind) is str and kind.startswith("computer"))


def _has_substance(item: dict[str, Any]) -> bool:
    if item["type"] != "message":
        return bool(item["type"] != "reasoning")
    return any(part["type"] != "output_text" or not is_blank(part["text"]) for part in item["content"])


def _call(item: dict[str, Any]) -> str:
    rest = {name: value for name, value in item.items() if name not in ("id", "call_id", "status", "type")}
    return f"{item.get('name', item['type'])}({item.get('arguments', item.get('input', rest))})"
