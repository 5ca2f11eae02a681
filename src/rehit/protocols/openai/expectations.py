"""Reads what a request to OpenAI, or to a compatible server, asks of its answer."""

from contextlib import suppress
from typing import Any

from rehit.protocols.base import field_at
from rehit.protocols.json_text import loads
from rehit.protocols.usable import Expectations

_FORMAT_FIELDS = ("response_format", "text.format")
_SCHEMA_FIELDS = (
    *("response_format.json_schema.schema", "response_format.schema", "text.format.schema"),
    *("guided_json", "structured_outputs.json", "json_schema"),  # vLLM and llama.cpp
)
_GRAMMAR_FIELDS = (
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "grammar",
    "regex",
)
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")


def expectations(fields: dict[str, Any], tools: list[Any]) -> Expectations:
    choice = fields.get("tool_choice") or fields.get("function_call")
    offered = _schemas_by_name(tools)
    if type(choice) is dict and (chosen := field_at(choice, "function.name") or choice.get("name")):
        offered = {name: schema for name, schema in offered.items() if name == chosen}
        choice = "required"
    return Expectations(
        wants_json=any(str(field_at(fields, f"{name}.type")).startswith("json") for name in _FORMAT_FIELDS),
        schema=next(filter(None, (_schema(field_at(fields, name)) for name in _SCHEMA_FIELDS)), None),
        is_constrained=any(map(fields.get, _GRAMMAR_FIELDS)),
        tools={} if choice == "none" else offered,
        needs_call=choice in ("required", "any") and bool(tools),
        has_token_limit=any(
            type(fields.get(name)) in (int, float) and fields[name] > 0 for name in _LIMIT_FIELDS
        ),
    )


def _schemas_by_name(tools: list[Any]) -> dict[str, Any]:
    schemas: dict[str, Any] = {}
    for tool in tools:
        definition = tool.get("function") or tool.get("custom") or tool
        if isinstance(definition.get("tools"), list):  # a namespace
            schemas |= _schemas_by_name(definition["tools"])
        elif name := definition.get("name"):
            # Two namespaces may each have a tool of one name, and then neither schema is sure.
            schemas[name] = None if name in schemas else definition.get("parameters")
    return schemas


def _schema(given: Any) -> Any:
    """vLLM also takes a schema as JSON text."""
    if isinstance(given, str):
        with suppress(ValueError):
            return loads(given)
    return given
