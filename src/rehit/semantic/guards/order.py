"""Finds words that have changed places, as in "from Paris to Rome" and "from Rome to Paris"."""

from itertools import pairwise

from rehit.semantic.guards.parsing import FUNCTION_WORDS, ParsedText, stems

_SYMMETRIC = stems(["and", "or", "vs", "versus"])
_ROLES = {"from": "source", "to": "target", "than": "rival", "by": "agent"}
_POSSESSIVES = stems(["my", "your", "our", "his", "her", "their", "its", "this", "that"])


def is_reordered(one: ParsedText, other: ParsedText) -> bool:
    shared = set(one.vocabulary & other.vocabulary - FUNCTION_WORDS)
    ours, theirs = ([word for word in parsed.words if word in shared] for parsed in (one, other))
    if len(shared) < 2:
        return False
    our_words, their_words = (
        [word for word in parsed.words if word not in _POSSESSIVES] for parsed in (one, other)
    )
    if _roles_differ(_roles(our_words, shared), _roles(their_words, shared)):
        return True
    if ours == theirs:
        return False
    if _SYMMETRIC & one.vocabulary and _sorted_lists(our_words, shared) == _sorted_lists(their_words, shared):
        return False
    return (
        _has_mirrored_run(ours, theirs, 3)
        or _has_mirrored_run(our_words, their_words, 3, shared)
        or (sorted(our_words) == sorted(their_words) and _has_mirrored_run(our_words, their_words, 2, shared))
        or _have_swapped_slots(our_words, their_words, shared)
    )


def _roles(words: list[str], shared: set[str]) -> dict[str, set[str]]:
    roles: dict[str, set[str]] = {}
    for marker, word in pairwise(words):
        if marker in _ROLES and word in shared:
            roles.setdefault(_ROLES[marker], set()).add(word)
    return roles


def _roles_differ(ours: dict[str, set[str]], theirs: dict[str, set[str]]) -> bool:
    def only(roles: dict[str, set[str]], role: str, rivals: dict[str, set[str]]) -> set[str]:
        return roles.get(role, set()) - rivals.get(role, set())

    if any(only(ours, role, theirs) and only(theirs, role, ours) for role in ("source", "rival", "agent")):
        return True
    return bool(
        only(ours, "source", theirs) & only(theirs, "target", ours)
        or only(ours, "target", theirs) & only(theirs, "source", ours)
    )


def _sorted_lists(words: list[str], shared: set[str]) -> list[str]:
    """Returns the shared words, with the two on either side of an "and" in alphabetical order."""
    words = list(words)
    for at in range(1, len(words) - 1):
        if words[at] in _SYMMETRIC and words[at - 1] > words[at + 1]:
            words[at - 1], words[at + 1] = words[at + 1], words[at - 1]
    return [word for word in words if word in shared]


def _has_mirrored_run(ours: list[str], theirs: list[str], length: int, ends: set[str] | None = None) -> bool:
    our_runs, their_runs = (
        set(zip(*(words[start:] for start in range(length)), strict=False)) for words in (ours, theirs)
    )
    return any(
        run[::-1] in their_runs and run[1] not in _SYMMETRIC and (ends is None or {run[0], run[-1]} <= ends)
        for run in our_runs - their_runs
    )


def _have_swapped_slots(ours: list[str], theirs: list[str], shared: set[str]) -> bool:
    """Whether two words have swapped places, judged by the word before or after each one."""
    for step in (1, -1):
        our_slots, their_slots = (
            {word: beside for beside, word in pairwise(["", *words[::step]]) if word in shared}
            for words in (ours, theirs)
        )
        moves = {(slot, their_slots.get(word, slot)) for word, slot in our_slots.items()}
        if any(old != new and (new, old) in moves and not {old, new} & _SYMMETRIC for old, new in moves):
            return True
    return False
