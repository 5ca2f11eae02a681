"""Content-defined chunks: where a text is cut depends on the text near the cut, not on its offset.

A piece that is too long is cut at its strongest kind of boundary. Among several, the one whose following
text has the lowest hash wins, and it wins again after an edit elsewhere.
"""

import re
import zlib

# Strongest first. Each match ends where a chunk may begin.
_BOUNDARIES = tuple(
    re.compile(pattern)
    for pattern in (
        r"\n\n(?=#{1,6} |@|(?:async def|def|class|fn|pub|func|function|export|impl|interface|struct) )",
        r"\n[ \t]*\n(?=\S)",
        r"\n[ \t]*\n(?=[ \t]*\S)",
        r"\n(?=.)",
        r"[.!?]\s(?=\S)|[。！？]",
        r"\s(?=\S)",
        r"(?s).",
    )
)
_HASHED_CHARS = 32


def cut(text: str, max_chars: int) -> list[tuple[int, str]]:
    """Each chunk's offset and text, in order. Only blank space is left out."""
    chunks, pieces = [], [(0, len(text))]
    while pieces:
        start, end = pieces.pop()
        if end - start > max_chars:
            middle = _best_cut(text, start, end, max_chars)
            pieces += [(middle, end), (start, middle)]
        elif chunk := text[start:end].rstrip():
            trimmed = chunk.lstrip("\n")
            chunks.append((start + len(chunk) - len(trimmed), trimmed))
    return chunks


def _best_cut(text: str, start: int, end: int, max_chars: int) -> int:
    first, last, centre = start + max_chars // 8, end - max_chars // 8, (start + end) // 2

    def rank(offset: int) -> tuple[int, int]:
        return zlib.crc32(text[offset : offset + _HASHED_CHARS].encode()), abs(offset - centre)

    for boundary in _BOUNDARIES:
        offsets = (match.end() for match in boundary.finditer(text, start, end))
        if best := min((offset for offset in offsets if first < offset < last), key=rank, default=None):
            return best
    return centre
