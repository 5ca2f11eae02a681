"""Turns tokens into text as they come, never showing half a character or the start of a stop sequence."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_LONGEST_WAIT = 8  # tokens; beyond that, the bytes will never become a character


class Detokenizer:
    """Decodes one sequence incrementally, and detects its stop sequences."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], lead_in: list[int]) -> None:
        """`lead_in` is the preceding tokens. They decide whether the text starts with a space."""
        self.has_stopped = False
        self._decode = decode
        self._stops = [stop for stop in stops if stop]
        self._shown = lead_in  # the last tokens whose text was returned
        self._waiting: list[int] = []
        self._held = ""

    def add(self, token_ids: list[int], is_last: bool) -> str:
        """The text that may now be shown."""
        text = self._held + self._new_text(token_ids, is_last)
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.has_stopped = True
            return text[: min(found)]
        end = len(text) if is_last else min((start_of(stop, text) for stop in self._stops), default=len(text))
        self._held = text[end:]
        return text[:end]

    def _new_text(self, token_ids: list[int], is_last: bool) -> str:
        self._waiting += token_ids
        text = self._decode(self._shown + self._waiting)[len(self._decode(self._shown)) :]
        if (not text or text.endswith(_BROKEN)) and not is_last and len(self._waiting) < _LONGEST_WAIT:
            return ""
        self._shown, self._waiting = self._waiting, []
        return text


def start_of(stop: str, text: str) -> int:
    """The index of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
