"""Folds the chunks of a chat or completions stream into the plain reply.

Known fields join as the API documents. An unknown field is kept when there is only one way to read it;
otherwise the result is marked as not whole, and the stream answers only streams.
"""

from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.framing import Events
from rehit.protocols.json_text import loads
from rehit.protocols.text import Assembly

_TEXTS = frozenset({"content", "refusal", "reasoning", "reasoning_content"})
_REPEATED = frozenset({"role", "channel"})
_PER_CHUNK = frozenset({"choices", "obfuscation", "object", "p"})  # `p` is some servers' padding


class _Pieces(list[str]):
    """A string that is still arriving."""


class _Folder:
    def __init__(self) -> None:
        self.envelope: dict[str, Any] = {}
        self.choices: dict[int, dict[str, Any]] = {}
        self.is_whole = True
        self.has_choices = False
        self._calls: dict[tuple[int, Any], dict[str, Any]] = {}

    def add(self, chunk: dict[str, Any]) -> None:
        envelope = self.envelope
        self.has_choices |= "choices" in chunk
        for name, value in chunk.items():
            if name in _PER_CHUNK or (name in envelope and envelope[name] == value):
                continue
            if name == "usage":
                envelope[name] = value or envelope.get(name)
            elif name in ("id", "created", "model"):
                envelope[name] = envelope.get(name) or value
            else:
                self._settle(envelope, name, value)
        for piece in chunk.get("choices") or ():
            self._add_choice(piece)

    def _add_choice(self, piece: dict[str, Any]) -> None:
        index = piece.get("index") or 0
        choice = self.choices.setdefault(index, {"index": index})
        for name, value in piece.items():
            if value is None:
                choice.setdefault(name, None)
            elif name == "delta":
                self._add_delta(index, choice.setdefault("message", {}), value)
            elif name == "text":
                _append(choice, name, value)
            elif name == "logprobs":
                choice[name] = logprobs = choice.get(name) or {}
                for kind, rows in value.items():
                    _extend(logprobs, kind, rows)
            elif name != "index":
                self._settle(choice, name, value, may_repeat=type(value) is not list)

    def _add_delta(self, index: int, message: dict[str, Any], delta: dict[str, Any]) -> None:
        for name, value in delta.items():
            if value is None:
                message.setdefault(name, None)
            elif name == "content" and list in (type(value), type(message.get(name))):
                self.is_whole = False
                message[name] = _with_parts(message.get(name), value)
            elif name in _TEXTS and type(value) is str and type(message.get(name)) is not list:
                _append(message, name, value)
            elif name == "tool_calls":
                for piece in value:
                    self._add_call(index, message, piece)
            elif name == "function_call":
                self._add_function(message, name, value)
            elif name == "annotations":
                _extend(message, name, value)
            elif name == "reasoning_details":
                message[name] = details = message.get(name) or []
                for piece in value:
                    self._add_detail(details, piece)
            else:
                self.is_whole &= name != "audio"  # streamed sound has another encoding
                self._settle(message, name, value, may_repeat=name in _REPEATED)

    def _add_call(self, index: int, message: dict[str, Any], piece: dict[str, Any]) -> None:
        place = (index, piece.get("index"))
        call = self._calls.get(place)
        # Some servers number no call, or give them all one number.
        if (
            call is None
            or (piece.get("id") and call.get("id") and piece["id"] != call["id"])
            or (place[1] is None and not piece.get("id") and (piece.get("function") or {}).get("name"))
        ):
            call = self._calls[place] = {"index": place[1] or 0}
            _extend(message, "tool_calls", [call])
        for name, value in piece.items():
            if name in ("function", "custom") and value is not None:
                self._add_function(call, name, value)
            elif name != "index":
                self._settle(call, name, value)

    def _add_function(self, owner: dict[str, Any], field: str, piece: dict[str, Any]) -> None:
        owner[field] = function = owner.get(field) or {}
        for name, value in piece.items():
            if name in ("arguments", "input") and type(value) is str:
                _append(function, name, value)
            else:
                self._settle(function, name, value)

    def _add_detail(self, details: list[dict[str, Any]], piece: dict[str, Any]) -> None:
        if (
            not details
            or "data" in piece
            or any(details[-1].get(n) != piece.get(n) for n in ("type", "index"))
        ):
            details.append({})
        for name, value in piece.items():
            if name in ("text", "summary") and type(value) is str:
                _append(details[-1], name, value)
            else:
                self._settle(details[-1], name, value)

    def _settle(self, owner: dict[str, Any], name: str, value: Any, may_repeat: bool = True) -> None:
        """Take a field that has one value for the whole stream."""
        held = owner.get(name)
        if _is_unset(held):
            owner[name] = held if value is None else value
        elif _is_unset(value):
            return
        elif may_repeat and type(held) is dict and type(value) is dict:
            for inner in value:
                self._settle(held, inner, value[inner])
        elif not may_repeat or held != value:
            self.is_whole = False


def fold(events: Events, kind: str, num_choices: int, wants_usage: bool) -> Assembly:
    folder, is_done, fault = _Folder(), False, None
    for name, data in events:
        if data.rstrip() == b"[DONE]":
            is_done = True
        elif name == b"error":
            fault = Reason.ERROR
        elif is_done:
            fault = fault or Reason.MALFORMED  # an SDK has stopped reading
        elif name != b"ping":
            chunk = loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                fault = Reason.ERROR
            folder.add(chunk)
    choices = [_finished(folder.choices[index]) for index in sorted(folder.choices)]
    reply = {"id": "", "object": kind, **folder.envelope, "choices": choices}
    if not fault and not is_done and folder.envelope and not folder.has_choices:
        fault = Reason.MALFORMED  # another format, such as llama.cpp's own, whose ending is not known here
    elif not fault and not is_done:
        # Some servers never send [DONE]. Their clients have the whole answer, so that is no cut.
        has_all = len(choices) >= num_choices and all(choice.get("finish_reason") for choice in choices)
        fault = Reason.UNFINISHED if has_all and (reply.get("usage") or not wants_usage) else Reason.CUT
    return Assembly(reply, fault, folder.is_whole)


def _finished(choice: dict[str, Any]) -> dict[str, Any]:
    choice.pop("delta", None)
    if "message" in choice:
        message = choice["message"] = {"role": None, "content": None, **choice["message"]}
        message["role"] = message["role"] or "assistant"
        for call in message.get("tool_calls") or ():
            call["type"] = call.get("type") or ("custom" if call.get("custom") else "function")
            if call["type"] == "function" and call.get("function"):
                call["function"].setdefault("arguments", "")
        if message.get("tool_calls"):
            message["tool_calls"].sort(key=lambda call: call.pop("index"))
    joined: dict[str, Any] = _joined(choice)
    return joined


def _joined(value: Any) -> Any:
    if type(value) is _Pieces:
        return "".join(value)
    if type(value) is dict:
        return {name: item if name == "logprobs" else _joined(item) for name, item in value.items()}
    return [_joined(item) for item in value] if type(value) is list else value


def _append(owner: dict[str, Any], name: str, text: str) -> None:
    if owner.get(name) is None:
        owner[name] = _Pieces()
    owner[name].append(text)


def _with_parts(held: Any, piece: Any) -> Any:
    """Mistral streams its thinking as lists of parts, and then its answer as strings."""
    parts: Any = held if type(held) is list else [{"type": "text", "text": _Pieces(held or ())}]
    for part in piece if type(piece) is list else [{"type": "text", "text": piece}]:
        if part.get("type") == "text":
            parts[0]["text"].append(part["text"])
        else:
            parts.append(part)
    return parts


def _extend(owner: dict[str, Any], name: str, rows: Any) -> None:
    if owner.get(name) is None:
        owner[name] = rows
    elif rows is not None:
        owner[name].extend(rows)


def _is_unset(value: Any) -> bool:
    if type(value) is _Pieces:
        return not any(value)
    return value is None or (not value and type(value) in (str, list, dict))
