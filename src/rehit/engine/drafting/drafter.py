"""Guesses a sequence's next tokens by finding its last ones in earlier text (prompt look-up).

One step scores the whole draft. The sampler then picks as it would without one, and the draft is kept for
as long as the picks equal it. So a draft changes only the number of steps, never the text.

Tokens are held as strings, one character each, so that `str.rfind` does the searching.
"""

from bisect import bisect_right
from collections.abc import Iterable

from rehit.engine.text.grammar import Grammar

MAX_DRAFT = 23

# For matches of at least each length, the chance that the next token matches too, before any evidence.
_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.92, 0.96)
_PRIOR_WEIGHT = 6  # in guesses


def as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class Drafter:
    """Drafts for one sequence, and learns from that sequence how often its guesses are right."""

    def __init__(self, token_ids: list[int], num_prompt: int, prediction: list[int] | None) -> None:
        self._token_ids, self._text = token_ids, as_text(token_ids)
        # A prediction follows the prompt as the answer does, so it matches from the first token on.
        self._prediction = (
            self._text[:num_prompt][-_LENGTHS[-1] :] + as_text(prediction) if prediction else ""
        )
        self._right = [prior * _PRIOR_WEIGHT for prior in _PRIORS]
        self._tried = [_PRIOR_WEIGHT] * len(_PRIORS)
        self._guess, self._matched = "", 0

    def draft(self, history: str, grammar: Grammar | None, limit: int, row_cost: float) -> list[int]:
        """Up to `limit` tokens that are worth scoring, if each adds `row_cost` to a step that costs 1."""
        self._learn()
        if grammar and (forced := grammar.forced_tokens()):
            return forced[: min(limit, MAX_DRAFT)]
        self._matched, self._guess = max(
            (_continuation(self._text, source) for source in (self._prediction, self._text, history)),
            key=lambda found: found[0],
        )
        count, chance, expected = 0, 1.0, 1.0
        while count < min(limit, len(self._guess)):
            level = _level(self._matched + count)
            chance *= self._right[level] / self._tried[level]
            if chance / row_cost <= expected / (1 + count * row_cost):  # it would lower the rate of tokens
                break
            count, expected = count + 1, expected + chance
        token_ids = list(map(ord, self._guess[:count]))
        return token_ids[: grammar.count_allowed(token_ids)] if grammar and token_ids else token_ids

    def _learn(self) -> None:
        """Compare the last guess with what came. This is free, so it goes on while drafts do not pay."""
        new = as_text(self._token_ids[len(self._text) :])
        self._text += new
        for count, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
            self._tried[_level(self._matched + count)] += 1
            self._right[_level(self._matched + count)] += guessed == actual
            if guessed != actual:
                break
        self._guess = ""


def _level(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1


def _continuation(text: str, source: str) -> tuple[int, str]:
    """The length of the text's longest ending that the source holds, and what last followed it there."""
    matched, end = 0, len(source) - 1
    for length in _LENGTHS:
        if length > len(text) or (start := source.rfind(text[-length:], 0, end)) < 0:
            break
        matched, end = length, start + length
    if not matched:
        return 0, ""
    # A match that runs into the text's own end is a loop, which goes on repeating.
    following = source[end : end + MAX_DRAFT]
    return matched, (following * MAX_DRAFT)[:MAX_DRAFT] if source is text else following
