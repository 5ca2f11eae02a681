"""Reads a request to generate content: its canonical form, its turns, and what it expects of the answer."""

from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.base import field_at
from rehit.protocols.canonical import COMMON_SHAPERS
from rehit.protocols.gemini.provider import camel_case, listed
from rehit.protocols.usable import Expectations

_CLIENT_TOOLS = frozenset({"functionDeclarations", "computerUse"})
_WRAPPERS = ("inlineData", "fileData", "functionCall", "functionResponse")
_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")


def canonical(body: dict[str, Any]) -> dict[str, Any]:
    """Schemas, tools and a call's arguments keep their spelling and their order."""
    fields: dict[str, Any] = camel_case(body)
    fields["contents"] = [_turn(turn) for turn in listed(fields.get("contents"))]
    if "systemInstruction" in fields:
        fields["systemInstruction"] = _turn(fields["systemInstruction"])
    if type(fields.get("generationConfig")) is dict:
        config = fields["generationConfig"] = camel_case(fields["generationConfig"])
        config |= {
            n: COMMON_SHAPERS["temperature"](config[n]) for n in ("temperature", "topP") if n in config
        }
    return fields


def config_of(body: dict[str, Any]) -> dict[str, Any]:
    config = camel_case(body.get("generationConfig") or body.get("generation_config"))
    return config if type(config) is dict else {}


def bypass_reason(body: dict[str, Any]) -> Reason | None:
    if _has_hosted_tool(body):
        return Reason.HOSTED_TOOL
    # Cached content can declare tools that the request does not show, and it expires.
    return Reason.STATEFUL if body.get("cachedContent") or body.get("cached_content") else None


def _has_hosted_tool(body: dict[str, Any]) -> bool:
    """An empty object turns a tool on, so only null counts as absent."""
    return any(
        type(tool) is not dict or any(tool[name] is not None for name in tool.keys() - _CLIENT_TOOLS)
        for tool in map(camel_case, listed(body.get("tools")))
    )


def as_message(turn: Any, role: str = "") -> Any:
    """A canonical turn with a role and typed content, as the other APIs write it."""
    if type(turn) is not dict:
        return turn
    role = role or {"model": "assistant"}.get(str(turn.get("role"))) or turn.get("role") or "user"
    rest = {name: turn[name] for name in turn if name != "parts"}
    return rest | {"role": role, "content": [_typed(part) for part in listed(turn.get("parts"))]}


def expectations(body: dict[str, Any]) -> Expectations:
    config, tools = config_of(body), [camel_case(tool) for tool in listed(body.get("tools"))]
    offered = {
        function.get("name"): function.get("parametersJsonSchema") or json_schema(function.get("parameters"))
        for tool in tools
        for function in map(camel_case, listed(tool.get("functionDeclarations")))
    }
    calling = (
        camel_case(field_at(camel_case(camel_case(body).get("toolConfig")), "functionCallingConfig")) or {}
    )
    mode, allowed = (
        str(calling.get("mode") or "AUTO").upper(),
        listed(calling.get("allowedFunctionNames")) or offered,
    )
    offered = {name: schema for name, schema in offered.items() if name in allowed and mode != "NONE"}
    formats = [camel_case(field_at(given, "text")) or {} for given in listed(config.get("responseFormat"))]
    types = [str(config.get("responseMimeType")), *(str(given.get("mimeType")) for given in formats)]
    wants_json = any(kind.lower().endswith("json") for kind in types)
    schemas = [config.get("responseJsonSchema"), json_schema(config.get("responseSchema"))]
    schemas += [given.get("schema") or given.get("jsonSchema") for given in formats]
    return Expectations(
        wants_json=wants_json,
        schema=next(filter(None, schemas), None) if wants_json else None,
        is_constrained="text/x.enum" in types,
        tools=None if any(tool.get("computerUse") is not None for tool in tools) else offered,
        needs_call=mode == "ANY" and bool(offered),
        has_token_limit=bool(config.get("maxOutputTokens")),
    )


def json_schema(schema: Any) -> Any:
    """Google's OpenAPI dialect as JSON Schema. What has no sure equivalent is not checked."""
    if type(schema) is not dict:
        return None
    schema = camel_case(schema)
    result = {name: schema[name] for name in ("required", "minimum", "maximum") if name in schema}
    result |= {name: int(schema[name]) for name in _COUNTS if str(schema.get(name)).isdecimal()}
    if (kind := str(schema.get("type")).upper()) in _TYPES:
        result["type"] = kind.lower()
    if kind == "STRING" and schema.get("enum"):
        result["enum"] = schema["enum"]
    if type(schema.get("properties")) is dict:
        result["properties"] = {
            name: json_schema(inner) or {} for name, inner in schema["properties"].items()
        }
    if items := json_schema(schema.get("items")):
        result["items"] = items
    if options := [json_schema(option) or {} for option in listed(schema.get("anyOf"))]:
        result["anyOf"] = options
    return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") else result


def _turn(turn: Any) -> Any:
    turn = camel_case(turn)
    if type(turn) is dict and "parts" in turn:
        turn["parts"] = [_part(part) for part in listed(turn["parts"])]
    return turn


def _part(part: Any) -> Any:
    part = camel_case(part)
    return part | {n: camel_case(part[n]) for n in _WRAPPERS if n in part} if type(part) is dict else part


def _typed(part: Any) -> Any:
    if type(part) is not dict:
        return part
    if "text" in part:
        return {"type": "thinking" if part.get("thought") else "text"} | part
    return {"type": "media" if "inlineData" in part or "fileData" in part else "tool"} | part
