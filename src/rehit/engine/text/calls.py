"""How a model writes tool calls, and the parser that takes them out of its text as it streams."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from rehit.engine.text.detokenizer import start_of


class CallFormat(NamedTuple):
    """A call is: opening, name, middle, JSON arguments, and closing or a separator before the next name."""

    opening: str
    middle: str
    closing: str
    separator: str | None  # None if the model makes one call at a time

    def write(self, functions: Iterable[dict[str, Any]]) -> str:
        calls = (each["name"] + self.middle + to_json(each["arguments"]) for each in functions)
        return self.opening + (self.separator or "").join(calls) + self.closing


class CallDelta(NamedTuple):
    number: int  # of the call within its answer
    name: str  # only in a call's first delta
    arguments: str


class CallParser:
    """Splits one answer into its content and its calls. The grammar has made the calls well formed."""

    def __init__(self, call_format: CallFormat, names: Iterable[str]) -> None:
        self.num_calls = 0
        self._first = {call_format.opening + name + call_format.middle: name for name in names}
        self._later = {f"{call_format.separator}{name}{call_format.middle}": name for name in names}
        self._held = ""  # text that may be the start of a call
        self.is_in_arguments = self._is_in_string = self._is_escaped = False
        self._depth = 0

    def add(self, text: str, is_last: bool) -> tuple[str, list[CallDelta]]:
        text, self._held = self._held + text, ""
        content, calls = "", []
        while text:
            if self.is_in_arguments:
                end = self._scan_arguments(text)
                calls.append(CallDelta(self.num_calls - 1, "", text[:end]))
                text = text[end:]
                continue
            headers = self._later if self.num_calls else self._first
            found = [(at, header) for header in headers if (at := text.find(header)) >= 0]
            if found:
                end, header = min(found)
            else:
                end = len(text) if is_last else min(start_of(header, text) for header in headers)
            if not self.num_calls:  # after a call, only its closing can follow
                content += text[:end]
            if not found:
                self._held = text[end:]
                break
            calls.append(CallDelta(self.num_calls, headers[header], ""))
            self.num_calls += 1
            self.is_in_arguments, text = True, text[end + len(header) :]
        return content, calls

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the current JSON object."""
        for at, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.is_in_arguments = False
                    return at + 1
        return len(text)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """JSON as chat templates write it."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
