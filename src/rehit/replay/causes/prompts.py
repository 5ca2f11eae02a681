"""Finds the timestamps and ids that keep otherwise equal requests apart."""

from collections.abc import Iterable, Sequence

from rehit.protocols.ignore import IgnoreRule, without_text
from rehit.replay.explain.volatile import find_volatile

_MAX_HELD_BYTES = 32_000_000
_MAX_COMPARED_CHARS = 2_000_000
_MAX_RULES = 12


class SystemPrompts:
    """Numbers the distinct system prompts. They are held as shared sentences, since most differ in one."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {hash(""): 0}
        self._texts: list[tuple[str, ...] | None] = [("",)]  # None for those that found no room
        self._sentences: dict[str, str] = {}
        self._num_bytes = 0

    def number_of(self, text: str) -> int:
        number = self._numbers.setdefault(hash(text), len(self._texts))
        if number == len(self._texts):
            self._texts.append(self._held(text) if self._num_bytes < _MAX_HELD_BYTES else None)
        return number

    def rules_for(self, pairs: Iterable[tuple[int, int]]) -> dict[str, list[IgnoreRule]]:
        """By kind, the rules that make these pairs of prompts equal, where only volatile text differs."""
        kinds: dict[IgnoreRule, str] = {}
        budget = _MAX_COMPARED_CHARS
        for numbers in pairs:
            one, other = map(self._text, numbers)
            if one is None or other is None or one.count("\n") != other.count("\n"):
                continue
            if kinds and _without(one, list(kinds)) == _without(other, list(kinds)):
                continue
            for found in find_volatile(one, other):
                rule = IgnoreRule(pattern=found.pattern)
                kinds[rule] = found.kind.split()[-1]
            budget -= sum(len(a) for a, b in zip(one.split("\n"), other.split("\n"), strict=True) if a != b)
            if budget < 0 or len(kinds) >= _MAX_RULES:
                break
        # A rule for a shorter form of a timestamp would otherwise cut a longer form in half.
        ordered = sorted(kinds, key=lambda rule: -len(rule.pattern))
        return {kind: [rule for rule in ordered if kinds[rule] == kind] for kind in kinds.values()}

    def merged_by(self, rules: Sequence[IgnoreRule]) -> Sequence[int]:
        """For each prompt, the number of the first one that the rules make it equal to."""
        numbers = range(len(self._texts))
        if not rules:
            return numbers
        firsts: dict[int, int] = {}
        return [
            number
            if (text := self._text(number)) is None
            else firsts.setdefault(hash(_without(text, rules)), number)
            for number in numbers
        ]

    def _held(self, text: str) -> tuple[str, ...]:
        sentences = text.split(".")
        self._num_bytes += sum(8 if each in self._sentences else len(each) + 100 for each in sentences)
        return tuple(self._sentences.setdefault(each, each) for each in sentences)

    def _text(self, number: int) -> str | None:
        sentences = self._texts[number]
        return None if sentences is None else ".".join(sentences)


def _without(text: str, rules: Sequence[IgnoreRule]) -> str:
    return str(without_text(text, "system", rules))
