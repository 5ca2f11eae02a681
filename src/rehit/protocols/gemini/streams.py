"""Gemini's streams: server-sent events with `alt=sse`, and otherwise one JSON array, sent in pieces."""

from contextlib import suppress
from typing import Any

from rehit.core.reasons import Reason
from rehit.protocols.base import field_at
from rehit.protocols.framing import Events
from rehit.protocols.json_text import dumps, loads
from rehit.protocols.sse import ServerSentEvents, parse_events
from rehit.protocols.text import Assembly

_LATEST_COUNTS = ("index", "finishReason", "finishMessage", "safetyRatings", "avgLogprobs", "tokenCount")
_TEXT_FIELDS = frozenset({"text", "thought", "thoughtSignature"})


class GeminiFraming(ServerSentEvents):
    def events(self, body: bytes) -> Events:
        if is_array(body):
            with suppress(ValueError):
                return [(b"", dumps(chunk)) for chunk in loads(body)]
            return [(b"", b"{}")]  # an array that was cut short
        events = parse_events(body)
        if not self.ends_cleanly(body):
            # Google's SDK also reads a last event without its blank line, and an error as bare JSON.
            with suppress(ValueError):
                rest = body.replace(b"\r\n", b"\n").rpartition(b"\n\n")[2]
                events.append((b"", dumps(loads(rest.removeprefix(b"data:")))))
        return events

    def ends_cleanly(self, body: bytes) -> bool:
        return is_array(body) or body.endswith((b"\n\n", b"\r\n\r\n"))


def is_array(body: bytes) -> bool:
    return body[:64].lstrip().startswith(b"[")


def fold(events: Events, num_candidates: int) -> Assembly:
    """Each chunk is a reply that holds the next parts. A stream ends once every candidate has finished."""
    assembly = Assembly({})
    candidates: dict[int, dict[str, Any]] = {}
    for _, data in events:
        chunk = {} if data == b"[DONE]" else loads(data)
        for piece in chunk.pop("candidates", None) or ():
            candidate = candidates.setdefault(piece.get("index") or 0, {})
            # Early models give a finish reason on every chunk, so their cut streams would look complete.
            if candidate.get("finishReason") and any(
                p != {"text": ""} for p in field_at(piece, "content.parts") or ()
            ):
                assembly.fault = Reason.UNFINISHED
            assembly.is_whole &= _add(candidate, piece)
        assembly.reply |= chunk
    reply = assembly.reply = {"candidates": [candidates[i] for i in sorted(candidates)]} | assembly.reply
    num_finished = sum(bool(candidate.get("finishReason")) for candidate in candidates.values())
    if reply.get("error"):
        assembly.fault = Reason.ERROR
    elif num_finished < max(num_candidates, len(candidates)) and not is_blocked(reply):
        # A filter can withhold some of the candidates that were asked for.
        assembly.fault = Reason.UNFINISHED if 0 < num_finished == len(candidates) else Reason.CUT
    return assembly


def is_blocked(reply: dict[str, Any]) -> bool:
    return bool((reply.get("promptFeedback") or {}).get("blockReason"))


def is_partial_call(part: dict[str, Any]) -> bool:
    """Vertex can stream a call's arguments as pieces, which a plain reply has no way to say."""
    call = part.get("functionCall")
    return call is not None and bool(
        "partialArgs" in call or call.get("willContinue") or not call.get("name")
    )


def _add(candidate: dict[str, Any], piece: dict[str, Any]) -> bool:
    """False if the piece holds something that the candidate cannot take."""
    is_whole = True
    for name, value in piece.items():
        if name == "content":
            content = candidate.setdefault(name, {"parts": []})
            content |= {field: value[field] for field in value if field != "parts"}
            for part in value.get("parts") or ():
                is_whole &= not is_partial_call(part)
                _add_part(content["parts"], part)
        elif value or name not in candidate:
            is_whole &= name in _LATEST_COUNTS or not candidate.get(name)
            candidate[name] = value
    return is_whole


def _add_part(parts: list[dict[str, Any]], part: dict[str, Any]) -> None:
    """A signature closes its part, and must go back to the model on that same part."""
    last = parts[-1] if parts else {}
    is_text = all("text" in one and one.keys() <= _TEXT_FIELDS for one in (last, part))
    if is_text and "thoughtSignature" not in last and last.get("thought") == part.get("thought"):
        parts[-1] = part | {"text": last["text"] + part["text"]}
    elif part != {"text": ""}:
        parts.append(part)
