"""The canonical form of a request. Changing what it yields for any request orphans that request's entries.

Every field counts unless it is listed as harmless. The fields of the envelope, of turns and of their parts
are sorted. Anything else, such as a schema or a tool's input, keeps its order: a model reads it as text.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.base import ANSWER_HEADERS, PLAIN, ParsedRequest
from rehit.protocols.json_text import dumps

CACHE_MARKS = frozenset({"cache_control", "prompt_cache_breakpoint"})

# What clients copy from a reply into the next request's history. No model reads it.
_REPLY_METADATA = frozenset(
    {"usage", "usage_metadata", "response_metadata", "parsed", "parsed_arguments", "parsed_output"}
)
# SDK objects dump these whether or not the reply had them.
_REPLY_OPTIONALS = frozenset(
    {"annotations", "audio", "caller", "citations", "content", "function_call", "logprobs", "namespace"}
    | {"phase", "refusal", "status", "tool_calls"}
)
_KNOWN_PARTS = frozenset(
    {"text", "image_url", "input_audio", "file", "refusal", "video_url"}
    | {"input_text", "input_image", "input_file", "output_text", "summary_text", "reasoning_text"}
    | {"image", "document", "search_result", "thinking", "redacted_thinking", "tool_use", "tool_result"}
    | {"server_tool_use", "tool_reference", "compaction"}
)
_REPLY_ITEMS = ("function_call", "custom_tool_call", "reasoning")
_MEDIA_FIELDS = ("image_url", "input_audio", "file", "source", "video_url")
_STEERING_NAME = re.compile(
    r"^tags?$|guardrail|polic(y|ies)|^rout(e|er|ing)|fallback|^model(_group)?$", re.IGNORECASE
)
_TRACING_NAME = re.compile("trace|span|generation|langfuse|langsmith", re.IGNORECASE)


def steering_metadata(metadata: Any) -> dict[str, Any]:
    """The part of `metadata` that a proxy may route or filter by.

    Providers take only plain labels there, so a list, an object or a switch is meant for a proxy.
    """
    if type(metadata) is not dict:
        return {}
    return {
        name: value
        for name, value in sorted(metadata.items())
        if _STEERING_NAME.search(name)
        or (type(value) in (list, dict, bool) and not _TRACING_NAME.search(name))
    }


def identity_headers(headers: Mapping[str, str]) -> dict[str, str]:
    found = {name: headers[name] for name in ANSWER_HEADERS if name in headers}
    if "anthropic-beta" in found:
        found["anthropic-beta"] = ",".join(sorted({n.strip() for n in found["anthropic-beta"].split(",")}))
    return found


def identity_of(headers: dict[str, str], canonical: dict[str, Any]) -> bytes:
    return dumps((headers, canonical))


def is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("content-encoding", "").strip().lower() not in ("", "identity")


def bypassed(reason: Reason, model: Any = "") -> ParsedRequest:
    """A request that is passed on unread."""
    return ParsedRequest(body={}, model=model_name(model), identity=b"", form=PLAIN, bypass=reason)


def model_name(model: Any) -> str:
    """The name without lone surrogates, which stores and logs cannot hold. The key uses the exact name."""
    if type(model) is not str:
        return ""
    return model if model.isascii() else model.encode(errors="replace").decode()


def canonical_fields(
    body: dict[str, Any], harmless: frozenset[str], shapers: Mapping[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    return {
        name: shapers[name](body[name]) if name in shapers else body[name]
        for name in sorted(body)
        if name not in harmless
    }


def canonical_turns(turns: Any) -> Any:
    if type(turns) is not list:
        return turns
    return [
        {"content": turn["content"], "role": turn["role"]}
        if type(turn) is dict and len(turn) == 2 and "role" in turn and type(turn.get("content")) is str
        else _turn(turn)
        for turn in turns
    ]


def canonical_parts(parts: Any, is_reply: bool = False) -> Any:
    return [_part(part, is_reply) for part in parts] if type(parts) is list else parts


def canonical_tools(tools: Any) -> Any:
    """Chat templates print a tool's definition as it was sent, so its order stays."""
    if type(tools) is not list:
        return tools
    return [
        {name: value for name, value in tool.items() if name not in CACHE_MARKS}
        if type(tool) is dict and not CACHE_MARKS.isdisjoint(tool)
        else tool
        for tool in tools
    ]


def sorted_fields(value: Any) -> Any:
    return {name: value[name] for name in sorted(value)} if type(value) is dict else value


def output_settings(value: Any) -> Any:
    """Sorts the wrappers around a schema, and leaves the schema alone."""
    if type(value) is not dict or "properties" in value:
        return value
    value = sorted_fields(value)
    for name in ("format", "json_schema"):
        if type(value.get(name)) is dict and "schema" in value[name]:
            value[name] = sorted_fields(value[name])
    return value


def _fraction(value: Any) -> Any:
    """JavaScript writes 1.0 as 1."""
    return float(value) if type(value) is int and abs(value) < 1000 else value


COMMON_SHAPERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), _fraction),
    **dict.fromkeys(("tool_choice", "reasoning", "thinking", "audio", "logit_bias"), sorted_fields),
    **dict.fromkeys(("response_format", "text", "output_config", "output_format"), output_settings),
    "tools": canonical_tools,
}


def _turn(turn: Any) -> Any:
    if type(turn) is not dict:
        return turn
    is_reply = turn.get("role") == "assistant" or turn.get("type") in _REPLY_ITEMS
    result = _kept_fields(turn, is_reply)
    for name in ("content", "output", "summary"):
        if name in result:
            result[name] = canonical_parts(result[name], is_reply)
    if is_reply and type(result.get("tool_calls")) is list:
        result["tool_calls"] = [_call(call) for call in result["tool_calls"]]
    return result


def _part(part: Any, is_reply: bool) -> Any:
    kind = part.get("type") if type(part) is dict else None
    if type(kind) is not str:
        return part
    if kind not in _KNOWN_PARTS:
        return sorted_fields(part)
    result = _kept_fields(part, is_reply)
    if "content" in result:
        result["content"] = canonical_parts(result["content"])
    if kind != "text":
        for name in _MEDIA_FIELDS:
            if name in result:
                result[name] = sorted_fields(result[name])
    return result


def _call(call: Any) -> Any:
    if type(call) is not dict:
        return call
    result = _kept_fields(call, is_reply=True)
    result.pop("index", None)  # left by stream accumulators; the list gives the order
    if type(result.get("function")) is dict:
        result["function"] = _kept_fields(result["function"], is_reply=True)
    return result


def _kept_fields(fields: dict[str, Any], is_reply: bool) -> dict[str, Any]:
    if not is_reply:
        return {name: fields[name] for name in sorted(fields) if name not in CACHE_MARKS}
    return {
        name: fields[name]
        for name in sorted(fields)
        if name not in CACHE_MARKS
        and name not in _REPLY_METADATA
        and not (name in _REPLY_OPTIONALS and fields[name] in (None, []))
    }
