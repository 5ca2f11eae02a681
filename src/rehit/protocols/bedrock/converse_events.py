"""Converts between the events of ConverseStream and the reply of Converse."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.text import Assembly

Event = tuple[str, dict[str, Any]]

_STOP_FIELDS = ("stopReason", "additionalModelResponseFields")
_STREAMABLE = frozenset({"text", "toolUse", "reasoningContent", "citationsContent"})


def fold(events: Iterable[Event]) -> Assembly:
    message: dict[str, Any] = {"role": "assistant"}
    assembly = Assembly({"output": {"message": message}}, Reason.CUT)
    blocks: dict[int, dict[str, Any]] = {}
    for name, event in events:
        event.pop("p", None)  # padding
        if name == "contentBlockDelta":
            block = blocks.setdefault(event.get("contentBlockIndex") or 0, {})
            assembly.is_whole &= _add_delta(block, event["delta"])
        elif name == "contentBlockStart":
            blocks[event.get("contentBlockIndex") or 0] = start = event.get("start") or {}
            assembly.is_whole &= start.keys() <= {"toolUse"}
        elif name == "messageStart":
            message |= event
        elif name in ("messageStop", "metadata"):
            assembly.reply |= event
            if "stopReason" in assembly.reply:  # the counts follow in an event of their own
                assembly.fault = None if "usage" in assembly.reply else Reason.UNFINISHED
        elif name == "error":
            assembly.fault = Reason.ERROR
            break
        elif name != "contentBlockStop":
            assembly.is_whole = False
    content = [_closed(blocks[index]) for index in sorted(blocks)]
    message["content"] = [block for block in content if block and block != {"text": ""}]
    return assembly


def unfold(reply: dict[str, Any]) -> list[Event] | None:
    """None if the reply has a kind of block that no delta carries."""
    message = reply["output"]["message"]
    events: list[Event] = [("messageStart", {"role": message["role"]})]
    for index, block in enumerate(message["content"]):
        if len(block) != 1 or not block.keys() <= _STREAMABLE:
            return None
        place = {"contentBlockIndex": index}
        if "toolUse" in block:
            start = {name: value for name, value in block["toolUse"].items() if name != "input"}
            events.append(("contentBlockStart", place | {"start": {"toolUse": start}}))
        events += (("contentBlockDelta", place | {"delta": delta}) for delta in _deltas(block))
        events.append(("contentBlockStop", place))
    stop = {name: reply[name] for name in _STOP_FIELDS if name in reply}
    rest = {name: reply[name] for name in reply if name not in (*_STOP_FIELDS, "output")}
    return [*events, ("messageStop", stop), ("metadata", rest)]


def _add_delta(block: dict[str, Any], delta: dict[str, Any]) -> bool:
    """False if the delta holds something that the block cannot take."""
    if "text" in delta:
        _append(block, "text", delta["text"])
    elif "toolUse" in delta:
        _append(block["toolUse"], "input", delta["toolUse"]["input"])
    elif "citation" in delta:
        block.setdefault("citations", []).append(delta["citation"])
    elif "reasoningContent" in delta:
        reasoning = block.setdefault("reasoningContent", {})
        for name, piece in delta["reasoningContent"].items():
            if name in ("text", "signature"):
                _append(reasoning.setdefault("reasoningText", {"text": ""}), name, piece)
            elif name in reasoning:  # pieces of base64 cannot simply be joined
                return False
            else:
                reasoning[name] = piece
    else:
        return False
    return len(delta) == 1


def _append(owner: dict[str, Any], name: str, text: str) -> None:
    owner[name] = owner.get(name, "") + text


def _closed(block: dict[str, Any]) -> dict[str, Any]:
    if block.get("text") == "" and len(block) > 1:  # some models open every block with empty text
        del block["text"]
    if "citations" in block:
        return {
            "citationsContent": {
                "content": [{"text": block.get("text", "")}],
                "citations": block["citations"],
            }
        }
    if "toolUse" in block:
        # Input that is not JSON stays text, so the answer is found unusable.
        with suppress(ValueError):
            block["toolUse"]["input"] = loads(block["toolUse"].get("input") or "{}")
    return block


def _deltas(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ((kind, value),) = block.items()
    if kind == "toolUse":
        yield {kind: {"input": dumps(value["input"]).decode()}}
    elif kind == "reasoningContent" and "reasoningText" in value:
        yield from (
            {kind: {name: piece}} for name, piece in sorted(value["reasoningText"].items(), reverse=True)
        )
    elif kind == "citationsContent":
        yield from ({"citation": citation} for citation in value.get("citations") or ())
        yield from value.get("content") or ()
    else:
        yield block
