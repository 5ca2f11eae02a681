"""Builds chat messages from a row that holds plain text and not a request body."""

from typing import Any

from rehit.files.rows import Row, excerpt
from rehit.replay.fields import unpacked

Messages = list[dict[str, str]]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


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
