"""Writes a plain reply of the Responses API as the events of a stream."""

from collections.abc import Iterator
from typing import Any

from rehit.protocols import sse

# By the type of a part or an item: the field that is streamed, and the name of its events.
_STREAMED = {
    "output_text": ("text", "output_text"),
    "refusal": ("refusal", "refusal"),
    "reasoning_text": ("text", "reasoning_text"),
    "summary_text": ("text", "reasoning_summary_text"),
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}
_PART_EVENTS = {"summary": "reasoning_summary_part", "content": "content_part"}

_Event = tuple[str, dict[str, Any]]


def events_of(reply: dict[str, Any]) -> list[bytes]:
    begun: dict[str, Any] = reply | {"status": "in_progress", "output": [], "usage": None}
    events: list[_Event] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(reply["output"]):
        events += _item_events(item, index)
    events.append((reply["status"], {"response": reply}))
    return [
        sse.event({"type": f"response.{kind}", **fields, "sequence_number": number}, f"response.{kind}")
        for number, (kind, fields) in enumerate(events)
    ]


def _item_events(item: dict[str, Any], index: int) -> Iterator[_Event]:
    place = {"item_id": item.get("id"), "output_index": index}
    has_parts = item["type"] in ("message", "reasoning")
    lists = [name for name in _PART_EVENTS if has_parts and item.get(name)]
    begun: dict[str, Any] = _emptied(item) | {name: [] for name in lists}
    if "status" in item:
        begun["status"] = "in_progress"
    yield "output_item.added", {"output_index": index, "item": begun}
    yield from _text_events(item, place)
    for name in lists:
        for position, part in enumerate(item[name]):
            part_place = place | {f"{name}_index": position}
            yield f"{_PART_EVENTS[name]}.added", part_place | {"part": _emptied(part)}
            yield from _text_events(part, part_place)
            yield f"{_PART_EVENTS[name]}.done", part_place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}


def _emptied(whole: dict[str, Any]) -> dict[str, Any]:
    if whole["type"] not in _STREAMED:
        return whole
    lists: dict[str, Any] = {name: [] for name in ("annotations", "logprobs") if whole.get(name)}
    return whole | lists | {_STREAMED[whole["type"]][0]: ""}


def _text_events(whole: dict[str, Any], place: dict[str, Any]) -> Iterator[_Event]:
    if whole["type"] not in _STREAMED:
        return
    field, kind = _STREAMED[whole["type"]]
    extra = {"logprobs": whole.get("logprobs") or []} if kind == "output_text" else {}
    yield f"{kind}.delta", place | extra | {"delta": whole[field]}
    for position, note in enumerate(whole.get("annotations") or ()):
        yield f"{kind}.annotation.added", place | {"annotation_index": position, "annotation": note}
    name = {"name": whole["name"]} if "name" in whole else {}
    yield f"{kind}.done", place | extra | name | {field: whole[field]}
