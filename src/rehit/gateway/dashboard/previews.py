"""Short previews that tell a list's prompts apart, even when they come from one template."""

from bisect import bisect
from itertools import accumulate, pairwise

PREVIEW_CHARS = 200

_HEAD_CHARS = 28
_SHORT_QUESTION_CHARS = 70  # such a question is never cut
_BEFORE_CHARS = 14
_AFTER_CHARS = 32
_MAX_DIFFERENCES = 3
_MAX_COMPARED_CHARS = 200_000


def previews(prompts: list[list[str]]) -> list[str]:
    """Each prompt is its question, then its other turns. What it shares with other prompts is cut short."""
    turns = [[" ".join(turn[:_MAX_COMPARED_CHARS].split()) for turn in prompt] for prompt in prompts]
    texts = [" · ".join(prompt)[:_MAX_COMPARED_CHARS] for prompt in turns]
    ordered = sorted(set(texts))
    shared = [_shared_chars(one, other) for one, other in pairwise(ordered)]
    shown = []
    for text, prompt in zip(texts, turns, strict=True):
        # In sorted order, two texts share as much as the least alike neighbours between them.
        at = ordered.index(text)
        differences = {*accumulate(shared[at:], min), *accumulate(reversed(shared[:at]), min)}
        shown.append(_excerpt(text, len(prompt[0]) if prompt else 0, sorted(differences)))
    return shown


def _shared_chars(one: str, other: str) -> int:
    return bisect(range(1, len(one) + 1), False, key=lambda count: not other.startswith(one[:count]))


def _excerpt(text: str, question_chars: int, differences: list[int]) -> str:
    head = question_chars + 1 if question_chars <= _SHORT_QUESTION_CHARS else _HEAD_CHARS
    if differences and differences[-1] >= question_chars and text[question_chars:]:
        question_chars = len(text)  # another prompt has the same question, so the other turns must show
    pieces, start, end = [], 0, head
    for position in [at for at in differences if at >= head][-_MAX_DIFFERENCES:]:
        begin = text.find(" ", position - _BEFORE_CHARS, position) + 1 or position - _BEFORE_CHARS
        if begin > end + _BEFORE_CHARS:
            piece = text[start:end]
            pieces.append(piece.rpartition(" ")[0] if " " in piece[-8:] else piece)
            start = begin
        end = position + _AFTER_CHARS
    return " … ".join([*pieces, text[start : min(max(start + PREVIEW_CHARS, end), question_chars)]])
