"""A conversation for a person to read: text, tool calls, tool results and attachments, each on its own."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rehit.core.units import format_size
from rehit.protocols.conversation import Content

_BASE64_RUN = re.compile(r"[\w+/=-]{512,}", re.ASCII)
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*,")
_MEDIA = ("image", "audio", "video", "file", "document", "inlinedata", "media")

# The names under which the providers write each thing.
_ARGUMENTS = ("arguments", "input", "args", "action")
_RESULTS = ("output", "content", "response")
_DATA = ("data", "bytes", "file_data", "url", "image_url", "file_url", "fileUri", "uri", "file_id")
_FORMATS = ("media_type", "mimeType", "format")


class Part(NamedTuple):
    kind: str  # text, thought, call, result, attachment or data
    text: str
    name: str = ""  # of the tool or the file
    image: str = ""  # in base64, if the request holds the picture itself


class Message(NamedTuple):
    role: str
    parts: list[Part]


def message_of(turn: Any) -> Message:
    """Reads a turn of any API. What has no known shape is shown as JSON."""
    if not isinstance(turn, dict):
        return Message("user", list(_parts(turn)))
    if "role" not in turn:  # a call, a result or a thought that is an item of its own
        parts = list(_parts(turn))
        return Message("tool" if parts and parts[0].kind == "result" else "assistant", parts)
    parts = [Part("thought", str(turn[name])) for name in ("thinking", "tool_plan") if turn.get(name)]
    if turn["role"] in ("tool", "function"):
        parts += _results(turn.get("content"), str(turn.get("name") or turn.get("tool_name") or ""))
    else:
        parts += _parts(turn.get("content"))
    parts += [_attachment("image", {"data": image}) for image in _listed(turn.get("images"))]
    calls = [*_listed(turn.get("tool_calls")), *_listed(turn.get("function_call"))]
    parts += [_call(_flattened(call, "function", "custom")) for call in calls if isinstance(call, dict)]
    is_result = parts and parts[0].kind == "result" and all(part.kind != "text" for part in parts)
    return Message("tool" if is_result else str(turn["role"]), parts)


def reply_of(content: Content) -> Message:
    calls = (call.removesuffix(")").partition("(") for call in content.calls)
    parts = [Part("call", as_json(arguments), name) for name, _, arguments in calls]
    return Message("assistant", [*_parts(content.text), *parts])


def as_json(value: Any) -> str:
    """Indented and without escapes. A string is read as JSON if it holds an object or a list."""
    try:
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            value = json.loads(value)
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError):
        text = value if isinstance(value, str) else "(cannot be shown)"
    return _BASE64_RUN.sub(lambda run: f"{run[0][:16]}… ({len(run[0]):,} characters)", text)


def _parts(content: Any) -> Iterator[Part]:
    if isinstance(content, list) and content and all(type(token) is int for token in content):
        yield Part("data", str(content))
        return
    for part in _listed(content):
        if isinstance(part, dict):
            yield from _block(part)
        else:
            yield Part("text", part) if isinstance(part, str) else Part("data", as_json(part))


def _block(block: dict[str, Any]) -> Iterator[Part]:
    kind = str(block.get("type") or next(iter(block), "")).lower()
    if isinstance(text := block.get("text", block.get("refusal")), str):
        yield Part("thought" if block.get("thought") else "text", text)
    elif "thinking" in kind or "reasoning" in kind:
        fields = _flattened(block, "reasoningContent", "reasoningText")
        said = fields.get("thinking") or fields.get("text") or fields.get("summary")
        yield Part("thought", "\n".join(part.text for part in _parts(said)) or "(hidden)")
    elif {"functionResponse", "toolResult"} & block.keys() or kind.endswith(("_result", "_output")):
        fields = _flattened(block, "functionResponse", "toolResult")
        yield from _results(_first(fields, _RESULTS), str(fields.get("name") or ""))
    elif {"functionCall", "toolUse"} & block.keys() or kind.endswith(("_use", "_call")):
        yield _call(_flattened(block, "functionCall", "toolUse"))
    elif media := next((name for name in _MEDIA if name in kind), None):
        inner = (name for name in block if isinstance(block[name], dict))
        yield _attachment(media, _flattened(block, *inner, "source", "s3Location"))
    else:
        yield Part("data", as_json(block.get("json", block)))


def _call(fields: dict[str, Any]) -> Part:
    name = fields.get("name") or fields.get("type") or ""
    return Part("call", as_json(_first(fields, _ARGUMENTS) or {}), str(name))


def _results(content: Any, name: str) -> list[Part]:
    is_blocks = not isinstance(content, dict) or "image_url" in content
    parts = list(_parts(content)) if is_blocks else [Part("data", as_json(content))]
    text = "\n".join(as_json(part.text) for part in parts if part.kind != "attachment")
    return [Part("result", text, name), *(part for part in parts if part.kind == "attachment")]


def _attachment(media: str, fields: dict[str, Any]) -> Part:
    data, form = _first(fields, _DATA), str(_first(fields, _FORMATS) or "")
    name = str(_first(fields, ("filename", "title", "name")) or "")
    if not isinstance(data, str):
        return Part("data", as_json(fields if data is None else data), name)
    if found := _DATA_URL.match(data):
        data, form = data[found.end() :], found[1]
    elif fields.get("type") == "text" or (media == "document" and not form and "://" not in data[:12]):
        return Part("data", as_json(data), name)
    elif "://" in data[:12] or data == fields.get("file_id"):
        return Part("attachment", form or media, name or data)
    is_picture = media == "image" or form.startswith("image/")
    return Part("attachment", f"{form or media}, {format_size(len(data) * 3 // 4)}", name, data * is_picture)


def _flattened(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    """The fields, with those of the named inner objects in their place."""
    for name in names:
        if isinstance(inner := fields.get(name), dict):
            fields = {other: fields[other] for other in fields if other != name} | inner
    return fields


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]
