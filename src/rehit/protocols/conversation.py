"""A text request and its answer as a reader sees them, whichever API carried them."""

from typing import Any, NamedTuple

import msgspec

from rehit.protocols.canonical import identity_of
from rehit.protocols.json_text import dumps

SYSTEM_ROLES = ("system", "developer")

_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning", "refusal")
_TURN_FIELDS = ("role", "content", "type", "id", "status", "phase")


class Turn(NamedTuple):
    role: str
    text: str


class Segment(NamedTuple):
    """A stretch of the prompt. Whatever is not text stands in it as JSON."""

    label: str  # where it is in the request, such as `tools` or `messages[2]`
    role: str
    text: str


class Conversation(msgspec.Struct, kw_only=True):
    """A text request in the same terms for every API: its system prompt, history and question."""

    system: str
    turns: list[Turn]  # the turns before the question, without system turns
    question: str  # empty unless the last turn is the user's and holds only text
    is_agent_turn: bool  # the history holds a tool call or its result
    has_tools: bool
    has_schema: bool
    has_media: bool
    num_choices: int
    context: bytes  # the identity of everything but the question's text
    settings: bytes  # the identity of everything but what the question and `turns` say


class Content(msgspec.Struct, kw_only=True):
    """What an answer says. With several choices, their texts and calls follow one another."""

    text: str
    calls: tuple[str, ...] = ()  # `name(arguments)`, without ids
    refused: bool = False
    num_choices: int = 1


def describe(
    headers: dict[str, str], fields: dict[str, Any], turns: list[Any], has_schema: bool
) -> Conversation:
    """`fields` are the canonical fields other than the turns, and `turns` the canonical turns."""
    turns = [turn if isinstance(turn, dict) else {"content": [turn]} for turn in turns]
    kinds = {kind for turn in turns for kind in _kinds(turn)}
    system = [turn for turn in turns if turn.get("role") in SYSTEM_ROLES]
    earlier, question, blanked = turns, "", turns
    if turns and turns[-1].get("role") == "user" and _is_only_text(turns[-1].get("content")):
        earlier, question = turns[:-1], text_of(turns[-1]["content"])
        blanked = [*earlier, turns[-1] | {"content": None}]
    settings: dict[str, Any] = {"fields": fields, "turns": system}
    if any(speakers := [_speaker(turn) for turn in turns]):
        settings["speakers"] = speakers
    num_choices = fields.get("n")
    return Conversation(
        system="\n\n".join(text_of(turn.get("content")) for turn in system),
        turns=[
            Turn(_role(turn), text_of(turn.get("content")))
            for turn in earlier
            if turn.get("role") not in SYSTEM_ROLES
        ],
        question=question,
        is_agent_turn="tool" in kinds,
        has_tools=bool(fields.get("tools") or fields.get("functions")),
        has_schema=has_schema,
        has_media="media" in kinds or fields.get("audio") is not None,
        num_choices=num_choices if type(num_choices) is int else 1,
        context=identity_of(headers, {"fields": fields, "turns": blanked}),
        settings=identity_of(headers, settings),
    )


def segment(label: str, turn: Any) -> Segment:
    if not isinstance(turn, dict):
        return Segment(label, "", _as_json(turn))
    content = turn.get("content")
    if isinstance(content, list):
        text = "\n".join(part["text"] if _is_text(part) else _as_json(part) for part in content)
    else:
        text = content if isinstance(content, str) else "" if content is None else _as_json(content)
    rest = {name: value for name, value in turn.items() if name not in _TURN_FIELDS}
    return Segment(label, _role(turn), text + _as_json(rest) if rest else text)


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if _is_text(part))
    return content if isinstance(content, str) else ""


def _as_json(value: Any) -> str:
    return dumps(value).decode()


def _role(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("type") or "")


def _speaker(turn: dict[str, Any]) -> dict[str, Any]:
    """A turn's fields other than its content, such as `name`. Of an assistant's, only the name counts."""
    if turn.get("role") != "user":
        return {"name": turn["name"]} if "name" in turn else {}
    return {name: value for name, value in turn.items() if name not in _TURN_FIELDS}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _is_only_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(_is_text(part) and len(part) == 2 for part in content)
    return isinstance(content, str)


def _kinds(turn: dict[str, Any]) -> set[str]:
    """Which of `tool` and `media` a turn holds. What is unknown counts as one of them."""
    if turn.get("role") in ("tool", "function") or turn.get("type") not in (None, "message", *_THOUGHTS):
        return {"tool"}
    kinds = {"tool"} if turn.get("tool_calls") or turn.get("function_call") else set()
    content = turn.get("content")
    for part in content if isinstance(content, list) and turn.get("type") != "reasoning" else ():
        kind = part.get("type") if isinstance(part, dict) else None
        if not _is_text(part) and kind not in _THOUGHTS:
            kinds.add("tool" if "tool" in str(kind) else "media")
    return kinds
