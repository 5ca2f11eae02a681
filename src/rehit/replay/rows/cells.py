"""Parses the fields of a request log that hold JSON, token counts, money, times or plain-text turns."""

from typing import Any

from rehit.files.dates import DayFirst
from rehit.files.json_rows import parse_json
from rehit.files.rows import Row, excerpt

Messages = list[dict[str, str]]

_SHEET_DAYS_TO_1970 = 25_569
_MAX_TOKENS = 10**9
_UNKNOWN = ("n/a", "na", "nan", "null", "none", "-")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


def holds_object(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))


def unpacked(row: Row, name: str, kind: type) -> Any:
    """A field's list or object. In a table, the cell holds it as JSON text."""
    value = row.value(name)
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise row.error(f"{name!r} does not hold JSON: {error}") from None
    if not isinstance(value, kind):
        raise row.error(f"{name!r} must be {'a list' if kind is list else 'an object'}, not {excerpt(value)}")
    return value


def token_count(row: Row, name: str) -> int:
    count = row.integer(name) if row.has(name) else 0
    if not 0 <= count <= _MAX_TOKENS:
        raise row.error(f"{name!r} must be from 0 to {_MAX_TOKENS:,}, not {excerpt(count)}")
    return count


def amount_of(row: Row, name: str) -> float:
    if isinstance(text := row.fields.get(name), str):
        row.fields[name] = "" if text.strip().lower() in _UNKNOWN else text.strip(" \xa0$€£")
    amount = row.number(name) if row.has(name) else 0.0
    if not 0 <= amount < 1e12:
        raise row.error(f"{name!r} must be an amount from 0, not {amount:g}")
    return amount


def timestamp_of(row: Row, name: str, day_first: DayFirst) -> float:
    """The row's time in seconds."""
    time = row.time(name, day_first)
    if 30_000 < time < 70_000:  # a spreadsheet's count of days
        return (time - _SHEET_DAYS_TO_1970) * 86_400
    if time < 1e8:
        raise row.error(f"the time {time:g} is neither a date nor a Unix time, so its unit is not known")
    while time > 1e11:  # milliseconds, or finer
        time /= 1000
    return time


def question_in(row: Row, name: str) -> Messages:
    """Returns the question in the field `name`, together with the row's context and history."""
    parts = [row.text("context")] if row.has("context") and isinstance(row.fields["context"], str) else []
    if name == "input" and row.has("instruction"):
        parts += (row.text(part) for part in ("instruction", "input") if row.has(part))
    else:
        parts.append(row.text(name))
    history = row.fields.get("history")
    has_history = isinstance(history, list) or (isinstance(history, str) and history.lstrip().startswith("["))
    earlier = messages_in(row, unpacked(row, "history", list)) if has_history else []
    return [*earlier, {"role": "user", "content": "\n\n".join(parts)}]


def messages_in(row: Row, turns: list[Any]) -> Messages:
    """Converts turns to messages. A turn without an answer gets an empty answer as a placeholder."""
    messages: Messages = []
    for turn in turns:
        match turn:
            case str():
                said = [("user", turn), ("assistant", "")]
            case (
                {"user": str(question), "bot": str(answer)}
                | {"user": str(question), "assistant": str(answer)}
                | [str(question), str(answer)]
            ):
                said = [("user", question), ("assistant", answer)]
            case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
                said = [(_ROLES.get(role.lower(), role.lower()), text)]
            case _:
                raise row.error(f"a turn must be text, or have a role and content, not {excerpt(turn)}")
        messages += ({"role": role, "content": text} for role, text in said)
    return messages
