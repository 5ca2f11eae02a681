"""POST …/messages"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from rehit.core.prices import Usage
from rehit.core.reasons import Reason
from rehit.protocols import sse
from rehit.protocols.anthropic.provider import AnthropicApi, AnthropicPromptCache
from rehit.protocols.base import ParsedRequest, Resemblance, field_at
from rehit.protocols.canonical import COMMON_SHAPERS, canonical_parts, canonical_turns
from rehit.protocols.conversation import Content
from rehit.protocols.framing import Events
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.prompt_cache import PromptCache
from rehit.protocols.text import Assembly, TextApi, is_blank, only_client_tools
from rehit.protocols.usable import Choice, Expectations, ToolCall

_STATE_FIELDS = ("container", "thread", "resumption", "fallback_credit_token")
# Tool search runs at the provider, but only over the request's own tools.
_CLIENT_TOOLS = (
    "bash_",
    "text_editor_",
    "memory_",
    "computer",
    "browser_toolset_",
    "wait_",
    "tool_search_tool_",
)
_FINISHED = (
    "end_turn",
    "tool_use",
    "stop_sequence",
    "refusal",
    "max_tokens",
    "model_context_window_exceeded",
)
_THOUGHTS = ("thinking", "redacted_thinking")
_TOOL_USES = ("tool_use", "server_tool_use", "mcp_tool_use")
_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
_PIECES = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


def _shortest(content: Any) -> Any:
    """A string is shorthand for one text block. Clients switch between them to place a cache breakpoint."""
    if type(content) is list and len(content) == 1:
        block = content[0]
        if type(block) is dict and len(block) == 2 and block.get("type") == "text":
            return block["text"] if type(block.get("text")) is str else content
    return content


def _system(system: Any) -> Any:
    return _shortest(canonical_parts(system))


def _turns(turns: Any) -> Any:
    turns = canonical_turns(turns)
    for turn in turns:
        if type(turn) is dict and type(turn.get("content")) is list:
            turn["content"] = _shortest(turn["content"])
    return turns


class MessagesApi(AnthropicApi, TextApi):
    """Anthropic's Messages API."""

    name = "messages"
    route = "/messages"
    prompt_field = "messages"
    system_field = "system"
    harmless = frozenset({"stream", "metadata", "service_tier", "speed", "inference_geo", "cache_control"})
    shapers = COMMON_SHAPERS | {"messages": _turns, "system": _system}
    batch_fields = frozenset({"custom_id", "params"})
    prompt_cache: ClassVar[PromptCache | None] = AnthropicPromptCache(
        "messages", ("text", "image", "document", "search_result", "tool_use", "tool_result")
    )

    def recognises(self, body: dict[str, Any]) -> Resemblance:
        if "messages" not in body:
            return Resemblance.NONE
        is_claude = str(body.get("model", "")).lower().startswith("claude") and "max_tokens" in body
        return Resemblance.DISTINCT if "system" in body or is_claude else Resemblance.SHAPE

    def question_body(self, model: str, question: str) -> dict[str, Any]:
        return super().question_body(model, question) | {"max_tokens": 4096}  # required, and thinking counts

    def is_ending(self, tail: bytes) -> bool:
        tail = tail[-512:]
        return b"message_stop" in tail and any(
            b'"message_stop"' in data for _, data in sse.parse_events(tail)
        )

    def _bypass(self, fields: dict[str, Any], model: str) -> Reason | None:
        is_continued = field_at(fields, "diagnostics.previous_message_id")
        if is_continued or any(fields.get(name) is not None for name in _STATE_FIELDS):
            return Reason.STATEFUL
        if has_hosted_tool(fields):
            return Reason.HOSTED_TOOL
        return Reason.PREWARM if fields.get("max_tokens") == 0 else None

    def _assemble(self, events: Events, request: dict[str, Any]) -> Assembly:
        assembly = Assembly({}, Reason.CUT)
        open_blocks: dict[int, tuple[dict[str, Any], defaultdict[str, list[str]]]] = {}
        for name, data in events:
            if data == b"[DONE]":
                continue
            event = loads(b'{"type":"error"}' if name == b"error" else data)
            kind, reply = event.pop("type", None), assembly.reply
            if kind == "content_block_delta":
                block, pieces = open_blocks[event["index"]]
                assembly.is_whole &= _add_delta(block, pieces, event["delta"])
            elif kind == "content_block_start":
                reply["content"].append(event["content_block"])
                open_blocks[event["index"]] = event["content_block"], defaultdict(list)
            elif kind == "content_block_stop":
                assembly.is_whole &= _close_block(*open_blocks.pop(event["index"]))
            elif kind == "message_start":
                if reply:
                    return Assembly(reply, Reason.MALFORMED)
                assembly.reply = event["message"] | {"content": event["message"].get("content") or []}
            elif kind == "message_delta":
                counts = {
                    n: count for n, count in (event.pop("usage", None) or {}).items() if count is not None
                }
                delta = event.pop("delta") | event | {"usage": (reply.get("usage") or {}) | counts}
                reply |= {n: value for n, value in delta.items() if value is not None or n not in reply}
            elif kind == "message_stop":
                assembly.fault = Reason.UNFINISHED if open_blocks else None
            elif kind == "error" or event.get("error"):
                return Assembly(reply, Reason.ERROR)
            elif kind != "ping":
                assembly.is_whole = False
        return assembly

    def _fault(self, reply: dict[str, Any]) -> Reason | None:
        blocks, reason = reply["content"], reply.get("stop_reason")
        if reason not in _FINISHED:
            return Reason.UNFINISHED
        if any(map(_is_hosted_call, blocks)):
            return Reason.HOSTED_TOOL  # a turn can add tools that the request's list does not show
        has_substance = any(
            block["type"] not in _THOUGHTS and not (block["type"] == "text" and is_blank(block["text"]))
            for block in blocks
        )
        return None if has_substance or reason == "refusal" else Reason.EMPTY

    def _stream(self, reply: dict[str, Any], form: str) -> list[bytes] | None:
        usage = reply["usage"]
        stop = {name: reply[name] for name in _STOP_FIELDS if name in reply}
        begun: dict[str, Any] = (
            reply | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 0}}
        )
        events = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(reply["content"]):
            events += _block_events(block, index)
        events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
        return [sse.event(event, str(event["type"])) for event in events]

    def _expectations(self, fields: dict[str, Any]) -> Expectations:
        tools = {tool.get("name"): tool.get("input_schema") for tool in fields.get("tools") or ()}
        # A toolset does not name its tools, and a turn can add more.
        is_open = None in tools or any(map(_adds_tools, fields["messages"]))
        choice = field_at(fields, "tool_choice.type")
        if choice in ("tool", "none"):
            tools = {name: tools[name] for name in tools if name == fields["tool_choice"].get("name")}
        schema = field_at(fields, "output_config.format.schema") or field_at(fields, "output_format.schema")
        return Expectations(
            schema=schema,
            tools=None if is_open else tools,
            needs_call=choice in ("any", "tool"),
            has_token_limit="max_tokens" in fields,
        )

    def _choices(self, reply: dict[str, Any]) -> list[Choice]:
        blocks, reason = reply["content"], reply["stop_reason"]
        choice = Choice(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=[
                ToolCall(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"
            ],
            is_refused=reason == "refusal",
            is_cut=reason == "max_tokens",
            is_out_of_context=reason == "model_context_window_exceeded"
            or (reason == "max_tokens" and blocks[-1]["type"] in _THOUGHTS),
        )
        return [choice]

    def _content(self, reply: dict[str, Any]) -> Content:
        blocks = reply["content"]
        return Content(
            text="".join(block["text"] for block in blocks if block["type"] == "text"),
            calls=tuple(
                f"{block['name']}({dumps(block['input']).decode()})"
                for block in blocks
                if block["type"] in _TOOL_USES
            ),
            refused=reply["stop_reason"] == "refusal",
        )

    def _reply(
        self, query: ParsedRequest, name: str, text: str, created: int, usage: Usage
    ) -> dict[str, Any]:
        return {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": query.model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.input,
                "cache_creation_input_tokens": usage.cache_write + usage.cache_write_long,
                "cache_read_input_tokens": usage.cache_read,
                "output_tokens": usage.output,
            },
        }


def has_hosted_tool(fields: dict[str, Any]) -> bool:
    return bool(fields.get("mcp_servers")) or not only_client_tools(fields, _runs_on_client)


def _runs_on_client(tool: Any) -> bool:
    if type(tool) is not dict:
        return False
    kind = tool.get("type")
    return kind in (None, "custom") or (type(kind) is str and kind.startswith(_CLIENT_TOOLS))


def _adds_tools(turn: dict[str, Any]) -> bool:
    content = turn.get("content")
    return type(content) is list and any(block.get("type") == "tool_addition" for block in content)


def _is_hosted_call(block: dict[str, Any]) -> bool:
    is_search = str(block.get("name")).startswith("tool_search_tool_")
    return block["type"] in ("server_tool_use", "mcp_tool_use") and not is_search


def _add_delta(block: dict[str, Any], pieces: defaultdict[str, list[str]], delta: dict[str, Any]) -> bool:
    """False if the delta holds something that the block cannot take."""
    kind = delta["type"]
    if kind in _PIECES:
        pieces[_PIECES[kind]].append(delta[_PIECES[kind]])
    elif kind == "signature_delta":
        block["signature"] = delta["signature"]
    elif kind == "citations_delta":
        block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
    else:
        return False
    return sum(value is not None for value in delta.values()) <= 2


def _close_block(block: dict[str, Any], pieces: defaultdict[str, list[str]]) -> bool:
    """False if a tool's input is not JSON, as when a token limit cut it."""
    arguments = "".join(pieces.pop("partial_json", ()))
    for name, texts in pieces.items():
        block[name] = (block.get(name) or "") + "".join(texts)
    try:
        if arguments:
            block["input"] = loads(arguments)
    except ValueError:
        block["input"] = arguments  # so that the answer is found unusable
        return False
    return True


def _block_events(block: dict[str, Any], index: int) -> Iterator[dict[str, Any]]:
    """A block of any other type comes whole in its first event."""
    kind, begun, deltas = block["type"], dict(block), []
    if kind == "text":
        deltas += [{"type": "citations_delta", "citation": cited} for cited in block.get("citations") or ()]
        begun |= {"text": "", "citations": []} if deltas else {"text": ""}
        deltas.append({"type": "text_delta", "text": block["text"]})
    elif kind == "thinking":
        begun["thinking"] = ""
        deltas.append({"type": "thinking_delta", "thinking": block["thinking"]})
        if block.get("signature"):
            begun["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
    elif kind in _TOOL_USES:
        begun["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": dumps(block["input"]).decode()})
    yield {"type": "content_block_start", "index": index, "content_block": begun}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}
