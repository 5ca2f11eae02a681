"""Users' regular expressions, matched in time that is linear in the length of the text.

RE2 takes every pattern that it can match as Python would. The rest, such as look-arounds and back-references,
go to a backtracking engine with a time limit that grows with the text.
"""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

_BASE_SECONDS = 0.02
_SECONDS_PER_CHARACTER = 2e-7
_TOKEN = re.compile(r"\\.|\[\^?\]?|\{,|.", re.DOTALL)
# In RE2 these escapes cover only ASCII.
_CLASSES = {"d": r"\p{Nd}", "w": r"\p{L}\p{N}_", "s": r"\t-\r\x1c-\x1f\x85\p{Z}"}


class Pattern:
    """A Python regular expression. Both methods raise TimeoutError if backtracking runs out of time."""

    def __init__(self, source: str, is_multiline: bool = False) -> None:
        """Raises re.error."""
        import re2
        import regex

        is_multiline |= bool(re.compile(source).flags & re.MULTILINE)
        self._backtracking = regex.compile(source, regex.MULTILINE * is_multiline)
        self._has_word_boundary = re.search(r"\\[bB]", source) is not None
        self._linear: Any = None
        options = re2.Options()
        options.log_errors = False
        with suppress(re2.error, ValueError):
            self._linear = re2.compile(_for_re2(source, is_multiline).encode(), options)

    def is_in(self, text: str) -> bool:
        if self._is_linear_for(text):
            return self._linear.search(text.encode("utf-8", "surrogatepass")) is not None
        return self._backtracking.search(text, concurrent=True, timeout=_time_for(text)) is not None

    def removed_from(self, text: str) -> str:
        if self._is_linear_for(text):
            rest = self._linear.sub(b"", text.encode("utf-8", "surrogatepass"))
            return str(rest, "utf-8", "surrogatepass")
        return str(self._backtracking.sub("", text, concurrent=True, timeout=_time_for(text)))

    def _is_linear_for(self, text: str) -> bool:
        return self._linear is not None and (text.isascii() or not self._has_word_boundary)


@lru_cache(maxsize=256)
def multiline_pattern(source: str) -> Pattern:
    """One in which `^` and `$` match at every line."""
    return Pattern(source, is_multiline=True)


def _time_for(text: str) -> float:
    return _BASE_SECONDS + _SECONDS_PER_CHARACTER * len(text)


def _for_re2(source: str, is_multiline: bool) -> str:
    """Raises ValueError for what RE2 would accept with another meaning."""
    if "[:" in source or re.search(r"\(\?[a-z-]*m[a-z-]*:", source):
        raise ValueError(source)
    pieces, is_in_set = ["(?m)" * is_multiline], False
    for token in _TOKEN.findall(source):
        members = _CLASSES.get(token[1:].lower()) if token[0] == "\\" else None
        if members and is_in_set:
            if token.isupper():
                raise ValueError(source)
            token = members
        elif members:
            token = f"[^{members}]" if token.isupper() else f"[{members}]"
        elif is_in_set:
            is_in_set = token[0] == "\\" or not token.endswith("]")
        elif token[0] == "[":
            is_in_set = True
        elif token == "{,":
            token = "{0,"
        elif token == "$" and not is_multiline:  # Python's also matches before a final line break
            token = r"(?:\n?\z)"
        pieces.append(token)
    return "".join(pieces)
