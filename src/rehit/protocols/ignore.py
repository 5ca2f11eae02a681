"""The `[[ignore]]` rules of rehit.toml: what a key leaves out. The upstream still gets the whole request."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from rehit.core.errors import ConfigError
from rehit.core.patterns import multiline_pattern

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEY_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key", "cookie")
_QUESTION_FIELDS = ("messages", "input", "inputs", "prompt", "file", "contents", "texts", "instances")


class IgnoreRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A rule leaves a field, header or text out of the key."""

    field: str = ""  # a request field, such as `provider.trace_id`
    pattern: str = ""  # a regular expression; `^` and `$` match at every line
    roles: tuple[str, ...] = ("system", "developer")  # whose text `pattern` applies to
    model: str = "*"  # a model pattern
    header: str = ""  # a header name pattern

    def __post_init__(self) -> None:
        if [bool(self.field), bool(self.pattern), bool(self.header)].count(True) != 1:
            raise ConfigError(
                "an ignore rule needs either `field` or `pattern` or `header`, and only one of them"
            )
        if self.header and self.model != "*":
            raise ConfigError("an ignore rule for a header holds for every model, so it takes no `model`")
        if any(fnmatchcase(name, self.header.lower()) for name in _KEY_HEADERS):
            raise ConfigError(
                f"ignoring the header {self.header} would give one caller another's answers; use a group"
            )
        if self.field in _QUESTION_FIELDS:
            raise ConfigError(f"ignoring `{self.field}` would give every question the same answer")
        if not self.roles or not set(self.roles) <= set(_ROLES):
            raise ConfigError(f"an ignore rule's roles are among {', '.join(_ROLES)}, not {list(self.roles)}")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ConfigError(
                f"ignore pattern {self.pattern!r} is not a regular expression: {error}"
            ) from None


def rules_for(rules: Sequence[IgnoreRule], model: str) -> list[IgnoreRule]:
    return [rule for rule in rules if fnmatchcase(model, rule.model)]


def without_fields(fields: dict[str, Any], rules: Sequence[IgnoreRule]) -> dict[str, Any]:
    for rule in rules:
        if rule.field:
            fields = _without(fields, rule.field)
    return fields


def without_text(content: Any, role: Any, rules: Sequence[IgnoreRule]) -> Any:
    """A copy of a turn's content, a string or a list of parts, less what the rules match."""
    if isinstance(content, str):
        for rule in rules:
            if rule.pattern and role in rule.roles:
                with suppress(TimeoutError):  # the text then stays in the key, which costs only a miss
                    content = multiline_pattern(rule.pattern).removed_from(content)
        return content
    if isinstance(content, list):
        return [without_text(part, role, rules) for part in content]
    if isinstance(content, dict):
        kind = content.get("type")
        if kind == "tool_result" and "content" in content:
            return content | {"content": without_text(content["content"], "tool", rules)}
        if kind is None and "parts" in content:
            return content | {"parts": without_text(content["parts"], role, rules)}
        if kind in ("text", "input_text", "output_text", None) and "text" in content:
            return content | {"text": without_text(content["text"], role, rules)}
    return content


def _without(fields: dict[str, Any], path: str) -> dict[str, Any]:
    if path in fields:
        return {name: value for name, value in fields.items() if name != path}
    name, _, rest = path.partition(".")
    if rest and isinstance(fields.get(name), dict):
        return fields | {name: _without(fields[name], rest)}
    return fields
