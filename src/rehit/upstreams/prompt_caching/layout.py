"""Splits a request into the blocks that a provider caches by, and adds breakpoints to chosen blocks."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rehit.protocols.canonical import CACHE_MARKS
from rehit.protocols.json_text import dumps

_BYTES_PER_TOKEN = 3  # low, since a breakpoint on too short a prefix is free and a missing one is not
_MARKABLE = {
    "messages": ("text", "image", "document", "search_result", "tool_use", "tool_result"),
    "chat": ("text", "image_url", "input_audio", "file"),
    "responses": ("input_text", "input_image", "input_file"),
}

Path = tuple[str | int, ...]


class Block(NamedTuple):
    link: int  # a hash of the prompt up to and including the block
    num_tokens: int  # the estimated tokens up to and including the block
    path: Path  # from the body to the block; a string counts as a list of one


def has_breakpoints(body: dict[str, Any]) -> bool:
    """Whether the caller manages the provider's cache itself."""
    options = body.get("prompt_cache_options")
    if body.get("cache_control") or (isinstance(options, dict) and options.get("mode") == "explicit"):
        return True
    return any(_is_marked(body.get(name)) for name in ("tools", "system", "messages", "input"))


def markable_blocks(api_name: str, body: dict[str, Any], root: int) -> list[Block]:
    blocks, link, size = [], root, 0
    for path, value in _anthropic_blocks(body) if api_name == "messages" else _openai_blocks(api_name, body):
        text = dumps(value)
        link, size = hash((link, text)), size + len(text)
        if path and _can_be_marked(api_name, path, value):
            blocks.append(Block(link, size // _BYTES_PER_TOKEN, path))
    return blocks


def with_breakpoints(api_name: str, body: dict[str, Any], marks: Mapping[Path, bool]) -> dict[str, Any]:
    """Returns a copy of the body with breakpoints. `marks` says whether each one gets the long TTL."""
    for path, is_long in marks.items():
        if api_name == "messages":
            mark = {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if is_long else {})}
        else:
            mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
        body = _marked(api_name, body, path, mark)
    return body


def _anthropic_blocks(body: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Yields blocks in cache order. A setting has no path, and precedes the blocks that it invalidates."""
    for index, tool in enumerate(_listed("messages", body.get("tools"))):
        yield ("tools", index), tool
    yield (), body.get("speed")
    for index, block in enumerate(_listed("messages", body.get("system"))):
        yield ("system", index), block
    yield (), [body.get(name) for name in ("tool_choice", "thinking", "output_config")]
    yield from _turn_blocks("messages", "messages", body["messages"])


def _openai_blocks(api_name: str, body: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    settings = ("prompt_cache_key", "tools", "response_format", "text", "instructions")
    yield (), [body.get(name) for name in settings]
    field = "messages" if api_name == "chat" else "input"
    if isinstance(body.get(field), list):
        yield from _turn_blocks(api_name, field, body[field])


def _turn_blocks(api_name: str, field: str, turns: list[Any]) -> Iterator[tuple[Path, Any]]:
    for index, turn in enumerate(turns):
        if not isinstance(turn, dict) or (api_name != "messages" and turn.get("role") in (None, "assistant")):
            yield (), turn
            continue
        yield (), {name: turn[name] for name in sorted(turn) if name != "content"}
        for position, block in enumerate(_listed(api_name, turn.get("content"))):
            yield (field, index, "content", position), block


def _listed(api_name: str, content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": _MARKABLE[api_name][0], "text": content}]
    return content if isinstance(content, list) else []


def _can_be_marked(api_name: str, path: Path, block: Any) -> bool:
    if not isinstance(block, dict):
        return False
    if path[0] == "tools":
        return "name" in block and not block.get("defer_loading")
    return block.get("type") in _MARKABLE[api_name] and bool(str(block.get("text", "-")).strip())


def _is_marked(blocks: Any) -> bool:
    """Whether any turn or nested block has a breakpoint. Schemas and tool inputs are not searched."""
    if isinstance(blocks, list):
        return any(map(_is_marked, blocks))
    return isinstance(blocks, dict) and (
        any(map(blocks.get, CACHE_MARKS))
        or any(_is_marked(blocks.get(name)) for name in ("content", "output", "source"))
    )


def _marked(api_name: str, value: Any, path: Path, mark: dict[str, Any]) -> Any:
    if not path:
        return value | mark
    step = path[0]
    copy: Any = dict(value) if isinstance(step, str) else list(_listed(api_name, value))
    copy[step] = _marked(api_name, copy[step], path[1:], mark)
    return copy
