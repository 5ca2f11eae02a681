"""Reads a conversation as OpenAI, Anthropic, ShareGPT, Alpaca or TRL store it, into one list of messages.

A ValueError says what is wrong with the row. Nothing in a row's conversation is dropped in silence.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rehit.files.json_rows import parse_json
from rehit.files.rows import excerpt, fields_found

Message = dict[str, Any]  # as transformers' chat templates take it; `weight` 0 keeps a turn out of the loss

_PROMPTS = ("instruction", "prompt", "question", "query")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "completion", "response", "answer")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}

# A row's columns, each with its other names.
BESIDE_MESSAGES = {"system": ("system_prompt",), "tools": ("functions",)}
CHAT_COLUMNS = {
    "messages": ("conversations", "conversation"),
    **BESIDE_MESSAGES,
    **dict.fromkeys((*_PROMPTS, *_CONTEXTS, *_ANSWERS, "history"), ()),
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


def read_conversation(fields: Mapping[str, Any], field: str | None) -> Conversation:
    """`field` holds the messages. Without it, the row may be in any known form."""
    given = {name: value for name, value in fields.items() if not _is_empty(value)}
    name = field or _first_of(given, "messages")
    turns = _list_in(name, given.get(name)) if name else _instruction_turns(given, list(fields))
    messages = [each for number, turn in enumerate(turns, start=1) for each in _messages(number, turn)]
    if system := _first_of(given, "system"):
        messages = with_system(messages, _text(system, given[system]))
    tools = _first_of(given, "tools")
    return Conversation(messages, [_tool(each) for each in _list_in(tools, given[tools])] if tools else [])


def with_system(messages: list[Message], text: str) -> list[Message]:
    """The messages, with `text` at the end of their system message."""
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    own = messages[0]["content"]
    return [{**messages[0], "content": own if own == text else joined(own, text)}, *messages[1:]]


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _first_of(given: Mapping[str, Any], column: str) -> str | None:
    return next((name for name in (column, *CHAT_COLUMNS[column]) if name in given), None)


def _list_in(name: str, value: Any) -> list[Any]:
    items = parse_json(value) if isinstance(value, str) else value  # a table's cell holds JSON as text
    if not isinstance(items, list):
        raise ValueError(f"{name!r} must be a list, not {excerpt(value)}")
    return items


def _text(name: str, value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"{name!r} must be text, not {excerpt(value)}")
    return str(value)


def _instruction_turns(given: Mapping[str, Any], found: list[str]) -> list[Any]:
    """The turns of a row that has a prompt and an answer in place of messages."""
    prompts, contexts, answers = (
        [name for name in names if name in given] for names in (_PROMPTS, _CONTEXTS, _ANSWERS)
    )
    if not answers or not (prompts or contexts):
        raise ValueError(
            "there is no conversation: a row needs 'messages', or a prompt and an answer such as "
            f"'instruction' and 'output', that are not empty. {fields_found(found)}"
        )
    for names in (prompts, answers):
        if len(names) > 1:
            raise ValueError(f"it has both {names[0]!r} and {names[1]!r}. Choose one with --map")
    prompt, answer = given[(prompts or contexts)[0]], given[answers[0]]
    turns: list[Any] = []
    for pair in _list_in("history", given.get("history", [])):
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f"'history' must hold pairs of a prompt and an answer, not {excerpt(pair)}")
        turns += ({"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]})
    if isinstance(prompt, list):  # only the completion is learned
        turns += ({**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in prompt)
    else:
        parts = (_text(name, given[name]) for name in (*prompts, *contexts))
        turns.append({"role": "user", "content": joined(*parts)})
    if isinstance(answer, list):
        return turns + answer
    return [*turns, {"role": "assistant", "content": _text(answers[0], answer)}]


def _messages(number: int, turn: Any) -> Iterator[Message]:
    """One turn's message. Each tool result among its content parts is a further message."""
    # Parquet gives every message the fields of all the others, as nulls.
    message = (
        {name: value for name, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    )
    role, content = message.pop("role", None) or message.pop("from", None), message.pop("value", None)
    if not isinstance(role, str):
        raise ValueError(f"message {number} must be an object with a role and a content")
    role, content = role.strip().lower(), message.pop("content", content)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    if role in ("function_call", "tool_call"):
        role, content, calls = "assistant", None, content
    calls = parse_json(calls) if isinstance(calls, str) else calls
    calls = list(calls) if isinstance(calls, list) else [calls]
    if not isinstance(content, str | list) and (content is not None or not calls):
        raise ValueError(f"message {number} has no content")
    parts: list[Any] = content if isinstance(content, list) else [content or ""]
    results = [part for part in parts if _kind(part) == "tool_result"]
    calls += (part for part in parts if _kind(part) == "tool_use")
    for part in results:
        result = _parts_text(number, part.get("content") or "")
        yield {"role": "tool", "content": result, "tool_call_id": part.get("tool_use_id")}
    text = _parts_text(number, [part for part in parts if _kind(part) not in ("tool_result", "tool_use")])
    if calls:
        message["tool_calls"] = [_call(number, call) for call in calls]
    if text or calls or not results:
        yield {**message, "role": _ROLES.get(role, role), "content": text}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _parts_text(number: int, parts: Any) -> str:
    texts = []
    for part in parts if isinstance(parts, list) else [parts]:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(f"message {number} holds {excerpt(_kind(part) or part)}, which is not text")
        texts.append(text)
    return "\n".join(texts)


def _call(number: int, call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"message {number} has a tool call with no name: {excerpt(call)}")
    arguments: Any = next(
        (function[name] for name in ("arguments", "input", "parameters") if function.get(name)), {}
    )
    # Templates write arguments as JSON, so OpenAI's JSON text would be quoted a second time.
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise ValueError(f"a tool must be an object, not {excerpt(tool)}")
    if "function" in tool:
        return tool
    fields = {"parameters" if name == "input_schema" else name: tool[name] for name in tool if name != "type"}
    return {"type": "function", "function": fields}
