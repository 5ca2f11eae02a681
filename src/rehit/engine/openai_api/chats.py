"""Parses what only a chat request has: messages, tools and the format of the answer."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rehit.core.errors import InputError
from rehit.engine.text.grammar import Constraint, Schema
from rehit.engine.text.template import Chat, Message, call_id

_MAX_TOOLS = 128
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHOWN = ("name", "reasoning_content")  # the template decides whether these show
# Clients send back what their SDK added to an answer, and hints for providers' caches.
_IGNORED = ("annotations", "parsed", "reasoning", "provider_specific_fields", "cache_control")
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct, tag="function"):
    function: _Function


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class _CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Struct):
    function: _CalledFunction
    id: str = ""


class _JsonSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema: dict[str, Any] | None = None  # llama.cpp's clients send it with `json_object`


def convert(value: Any, kind: Any, place: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{place} is not valid: {str(error).replace('`$', f'`{place}'):.300}") from None


def read_chat(fields: dict[str, Any]) -> tuple[Chat, Constraint | None]:
    def read(name: str, kind: Any, default: Any) -> Any:
        return convert(fields[name], kind, name) if name in fields else default

    if not fields["messages"]:
        raise InputError("messages is empty")
    ids: dict[str, str] = {}
    messages = [_message(each, f"messages[{index}]", ids) for index, each in enumerate(fields["messages"])]
    variables = read("chat_template_kwargs", dict[str, Any], {})
    if effort := read("reasoning_effort", str, ""):
        variables = {"reasoning_effort": effort} | variables

    functions = [tool.function for tool in read("tools", list[_Tool], [])]
    tools = _parameters(functions)
    choice = read("tool_choice", Literal["none", "auto", "required"] | _Tool | _AllowedTools, "auto")
    is_parallel = read("parallel_tool_calls", bool, True) and not isinstance(choice, _Tool)
    if not isinstance(choice, str):
        allowed = _Allowed("required", [choice]) if isinstance(choice, _Tool) else choice.allowed_tools
        names = [tool.function.name for tool in allowed.tools]
        if unknown := set(names) - tools.keys():
            raise InputError(f"tool_choice names {min(unknown)!r:.80}, which is not in tools")
        choice, tools = allowed.mode, {name: tools[name] for name in names}
    if choice == "required" and not tools:
        raise InputError("tool_choice requires a call, but there is no tool to call")
    if choice == "none":
        functions, tools = [], {}

    wanted = read("response_format", _ResponseFormat, _ResponseFormat("text"))
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise InputError("response_format has the type json_schema, and no json_schema")
    given = wanted.json_schema or _JsonSchema(wanted.schema)
    answer = None
    if wanted.type != "text":
        answer = Schema(given.schema or {"type": "object"}, bool(given.strict), "response_format")
    chat = Chat(messages, list(map(_shown, functions)), given.schema if answer else None, variables)
    return chat, Constraint(answer, tools, choice == "required", is_parallel) if answer or tools else None


def text_parts(content: Any, place: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise InputError(f"{place}.content must be a string or a list of text parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise InputError(
                f"the embedded engine reads only text; {place} has a part of type {part.get('type')!r:.80}"
            )
    return [part["text"] for part in content]


def _parameters(functions: list[_Function]) -> dict[str, Schema]:
    if len(functions) > _MAX_TOOLS:
        raise InputError(f"tools may hold at most {_MAX_TOOLS} functions, not {len(functions)}")
    schemas = {}
    for index, function in enumerate(functions):
        if not re.fullmatch(r"[\w.:/-]{1,128}", function.name) or function.name in schemas:
            raise InputError(f"tools[{index}] needs a name of its own, of 1 to 128 letters, digits or _.:/-")
        schema = {"type": "object"} | (function.parameters or {"properties": {}})
        if schema["type"] != "object":
            raise InputError(f"the parameters of tools[{index}] must have the type object")
        # JSON Schema allows unlisted properties, but a function fails on an argument that it does not have.
        listed, required = schema.get("properties"), schema.get("required", [])
        is_plain = schema.keys() <= _PLAIN_OBJECT and isinstance(listed, dict) and isinstance(required, list)
        if is_plain and all(str(name) in schema["properties"] for name in required):
            schema["additionalProperties"] = False
        schemas[function.name] = Schema(schema, bool(function.strict), f"tools[{index}]")
    return schemas


def _shown(function: _Function) -> dict[str, Any]:
    parameters = function.parameters or {"type": "object", "properties": {}}
    shown = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": shown}


def _message(message: Any, place: str, ids: dict[str, str]) -> Message:
    """`ids` numbers the calls of a chat, so that reruns with fresh random ids give the same prompt."""
    if not isinstance(message, dict):
        raise InputError(f"{place} must be an object")
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    role = fields.pop("role", None)
    if role not in _ROLES:
        raise InputError(
            f"the embedded engine does not support {place}.role {role!r:.80}; it takes {', '.join(_ROLES)}"
        )
    content = fields.pop("content", "" if role in ("assistant", "tool") else message.get("content"))
    result = {
        "role": "system" if role == "developer" else role,
        "content": "\n".join(text_parts(content, place)),
    }
    if role == "assistant" and "tool_calls" in fields:
        result["tool_calls"] = [
            {"id": ids.setdefault(call.id, call_id(len(ids))), "type": "function", "function": _called(call)}
            for call in convert(fields.pop("tool_calls"), list[_Call], f"{place}.tool_calls")
        ]
    if role == "tool":
        answered = convert(fields.pop("tool_call_id", ""), str, f"{place}.tool_call_id")
        result["tool_call_id"] = ids.setdefault(answered, call_id(len(ids)))
    for name, value in fields.items():
        if name in _SHOWN:
            result |= {name: convert(value, str, f"{place}.{name}")} if value else {}
        elif name not in _IGNORED:
            raise InputError(f"the embedded engine does not support {place}.{name:.80}")
    return result


def _called(call: _Call) -> dict[str, Any]:
    """Templates take arguments as an object. Those that are not JSON stay text."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"name": call.function.name, "arguments": arguments}
