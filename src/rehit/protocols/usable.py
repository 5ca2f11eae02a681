"""Whether an answer gives its caller what the request asked for.

An unusable answer is delivered and not stored, so that a retry reaches the model and can succeed.
"""

from typing import Any, NamedTuple

from msgspec import Struct

from rehit.protocols.base import SchemaCheck
from rehit.protocols.json_text import loads


class Expectations(Struct, kw_only=True):
    """What a request asks of its answer."""

    wants_json: bool = False
    schema: Any = None  # the JSON Schema that the text must fit
    is_constrained: bool = False  # the text follows a grammar or pattern, so a part of it is of no use
    tools: (
        dict[str, Any] | None
    ) = {}  # each tool's argument schema or None; None where any tool may be called
    needs_call: bool = False
    has_token_limit: bool = False  # the caller chose a limit, and so expects a cut


class ToolCall(NamedTuple):
    name: str  # empty for a tool that the provider defines, such as a shell
    arguments: Any  # JSON text, or the value itself


class Choice(Struct, kw_only=True):
    """One alternative in a reply."""

    text: str = ""
    calls: list[ToolCall] = []
    is_refused: bool = False  # by the model, a filter or a guardrail
    is_cut: bool = False  # by a token limit
    is_out_of_context: bool = False  # cut by the model's context window, which no caller asks for


def schema_checks(expected: Expectations, choices: list[Choice]) -> list[SchemaCheck] | None:
    """None if the answer is unusable. Otherwise it is usable if each value returned fits its schema."""
    checks = []
    try:
        for choice in choices:
            if not _is_whole(expected, choice) or (expected.needs_call and not choice.calls):
                return None
            for name, arguments in choice.calls:
                value = loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
                checks.append(
                    SchemaCheck(expected.tools[name] if name and expected.tools is not None else None, value)
                )
            if (expected.wants_json or expected.schema is not None) and not choice.calls:
                checks.append(SchemaCheck(expected.schema, loads(choice.text)))
    except (KeyError, ValueError, RecursionError):  # a tool that was not offered, or text that is not JSON
        return None
    return [check for check in checks if isinstance(check.schema, dict) and check.schema]


def _is_whole(expected: Expectations, choice: Choice) -> bool:
    if choice.is_refused or choice.is_out_of_context:
        return False
    if not choice.is_cut:
        return True
    is_structured = expected.wants_json or expected.schema is not None or expected.is_constrained
    is_in_reasoning = choice.text.count("<think>") > choice.text.count("</think>")
    return expected.has_token_limit and not (is_structured or choice.calls or is_in_reasoning)
