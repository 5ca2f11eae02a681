"""Content-defined chunks: where a text is cut depends on the text near the cut, not on its offset.

A piece that is too long is cut at its strongest kind of boundary. Among several, the one whose following
text has the lowest hash is cut first. An edit elsewhere therefore leaves that cut in place.
"""

import re
import zlib
from bisect import bisect
from itertools import pairwise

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
        r"[,;，、]",
    )
)
_HASHED_CHARS = 32


def cut(text: str, max_chars: int) -> list[tuple[int, str]]:
    """Each chunk's offset and text, in order. Only blank space is left out."""
    pieces = [(0, len(text))]
    for boundary in _BOUNDARIES:
        pieces = [part for piece in pieces for part in pairwise(_cuts(text, *piece, boundary, max_chars))]
    chunks = []
    for first, end in pieces:
        for start in range(first, end, max_chars):  # several only where there was no boundary at all
            if chunk := text[start : min(start + max_chars, end)].rstrip():
                trimmed = chunk.lstrip("\n")
                chunks.append((start + len(chunk) - len(trimmed), trimmed))
    return chunks


def _cuts(text: str, start: int, end: int, boundary: re.Pattern[str], max_chars: int) -> list[int]:
    cuts, margin = [start, end], max_chars // 8
    if end - start <= max_chars:
        return cuts
    offsets = [match.end() for match in boundary.finditer(text, start, end - 1)]
    for offset in sorted(offsets, key=lambda at: zlib.crc32(text[at : at + _HASHED_CHARS].encode())):
        index = bisect(cuts, offset)
        before, after = cuts[index - 1], cuts[index]
        if after - before > max_chars and before + margin < offset < after - margin:
            cuts.insert(index, offset)
    return cuts
