"""Says why one question may not take another's answer, however close their vectors are."""

import re
from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import chain, pairwise
from typing import NamedTuple

from rehit.semantic.guards import lexicon
from rehit.semantic.guards.order import is_reordered
from rehit.semantic.guards.parsing import FUNCTION_WORDS, KIND_WORDS, UNITS, ParsedText, parse, stem, stems

_LOOK_ALIKE = 0.4  # texts look alike up to this many differing words per shared word
_SMALL_EDIT = 0.2  # changing up to this share of the content words is an edit, not a rewording


class Veto(NamedTuple):
    kind: str
    words: Set[str] = frozenset()  # the asked question's words that caused the veto
    is_firm: bool = False  # evidence from other questions cannot overrule a firm veto


def _places(section: str) -> dict[str, list[tuple[int, int]]]:
    """For each word, the sets that hold it and its position in each."""
    places = defaultdict(list)
    for number, members in enumerate(lexicon.sets(section)):
        for position, member in enumerate(members):
            for word in member.split("/"):
                places[stem(word)].append((number, position))
    return dict(places)


_OPPOSITES = _places("opposites")
_LONE_CONTRASTS = _places("lone contrasts")
_SYNONYMS = {word: {number for number, _ in places} for word, places in _places("synonyms").items()}
_DATES = stems(lexicon.words("dates"))
_LANGUAGES_AND_FORMS = stems(lexicon.words("languages and forms"))
_NAMES = stems(list(lexicon.NAMES))
_PERIODS = stems(lexicon.words("periods"))
# A singular noun without an article that ends a phrase such as "in …" or "ship to …" is mostly a name.
_BARE_NOUN = re.compile(
    r"\b(in|from|at|near|named|called|(?:ship|deliver|send|fl[iy]|travel|mov|go|train|transfer|pay)\w* to)"
    r" ([^\W\d_]{3,})(?<!ing)(?<![^s]s)(?=\s*(?:[.,?!]|$)| (\w+))"
)
_KINDS = {
    word: {kind for kind in KIND_WORDS if word in KIND_WORDS[kind]} for word in chain(*KIND_WORDS.values())
}
_INTERCHANGEABLE = dict.fromkeys(stems(["does", "can", "could", "should", "would"]), "do") | {"which": "what"}
_NEGATING_PREFIXES = frozenset(lexicon.words("negating prefixes"))
_OPPOSED_PREFIXES = lexicon.sets("opposed prefixes")
_DERIVING = re.compile(r"(?<=....)(at|it|ic|ut)?(ion|ment|anc|enc|al|ly|ity|iv|nes|ur|er|or|ery|y|at|ic)$")
_DOUBLED = re.compile(r"(.)\1")


def veto(asked: str, stored: str, earlier: str = "") -> Veto | None:
    """Returns the first veto, if any. Words repeated from `earlier`, the turn before both, are ignored."""
    return next(vetoes(asked, stored, earlier), None)


def vetoes(asked: str, stored: str, earlier: str = "") -> Iterator[Veto]:
    one, other = parse(asked), parse(stored)
    if earlier:
        one, other = _without_repeats(one, other, parse(earlier))
    ours, theirs = one.vocabulary - other.vocabulary, other.vocabulary - one.vocabulary
    look_alike = max(len(ours), len(theirs)) <= _LOOK_ALIKE * len(one.vocabulary & other.vocabulary)
    if _opposed(ours, theirs):
        yield Veto("opposite", ours.intersection(one.content), look_alike)
    if is_reordered(one, other):
        yield Veto("order", is_firm=look_alike)
    if _numbers_differ(one, other):
        is_firm = look_alike and bool(one.numbers and other.numbers)
        yield Veto("number", ours.intersection(one.numbers + one.loose_numbers), is_firm)
    if any(text not in b.text for a, b in ((one, other), (other, one)) for text in a.literals):
        yield Veto("identifier", {text.lower() for text in one.literals - other.literals})
    if one.negations != other.negations:
        yield Veto("negation", ours.intersection(lexicon.NEGATIONS), len(ours) + len(theirs) <= 2)
    for kind, marked in (("date", _DATES), ("language", _LANGUAGES_AND_FORMS)):
        if ours & marked or theirs & marked:
            yield Veto(kind, ours & marked)
    asks_amount = "how-many" in one.vocabulary | other.vocabulary
    if (ours & UNITS and theirs & UNITS) or (asks_amount and (ours | theirs) & _PERIODS):
        yield Veto("unit", ours & UNITS)
    swapped = swapped_names(asked, stored)
    if swapped or (ours | theirs) & _NAMES or _unmatched_names(one, other) or _unmatched_names(other, one):
        yield Veto("name", ours & (one.names | _NAMES | stems(list(swapped))))
    if _kinds_differ(_kinds(one), _kinds(other)):
        yield Veto("kind", ours & _KINDS.keys())
    if edit := _edited(one, other, ours, theirs):
        yield edit


def swapped_names(one: str, other: str) -> set[str]:
    """Returns the likely names in `one`, whatever their case, in whose place `other` has another."""
    ours, theirs = _bare_nouns(one, other), _bare_nouns(other, one)
    return {
        name
        for marker, name in ours
        if any(marker == its and not _alike(stem(name), stem(rival)) for its, rival in theirs)
    }


def _bare_nouns(text: str, other: str) -> list[tuple[str, str]]:
    """Returns the bare nouns that the other text lacks, each with its preposition."""
    return [
        (marker.rpartition(" ")[2], noun)
        for marker, noun, after in _BARE_NOUN.findall(text.lower())
        if stem(noun) in parse(text).content
        and stem(noun) not in parse(other).vocabulary
        and (not after or stem(after) not in parse(text).content)
    ]


def _without_repeats(
    one: ParsedText, other: ParsedText, earlier: ParsedText
) -> tuple[ParsedText, ParsedText]:
    ours, theirs = (
        set(first.content).intersection(earlier.content) - second.vocabulary
        for first, second in ((one, other), (other, one))
    )
    if ours and theirs:  # the two refer to different parts of the earlier turn
        return one, other
    return one.without(ours), other.without(theirs)


def _numbers_differ(one: ParsedText, other: ParsedText) -> bool:
    if one.operators != other.operators:
        return True
    if one.numbers == other.numbers:
        loose, other_loose = set(one.loose_numbers), set(other.loose_numbers)
        return bool(loose - other_loose and other_loose - loose)
    if one.loose_numbers or other.loose_numbers:
        return sorted(one.numbers + one.loose_numbers) != sorted(other.numbers + other.loose_numbers)
    # Numbers may move with their units, as in "for 3 days with 2 kids"; bare ones may not.
    return sorted(_with_units(one)) != sorted(_with_units(other)) or len(one.content) < len(one.numbers)


def _with_units(parsed: ParsedText) -> list[tuple[str, str]]:
    following = zip(parsed.words, [*parsed.words[1:], ""], strict=False)
    return [
        (word, after if after in parsed.content else str(place))
        for place, (word, after) in enumerate(pair for pair in following if pair[0] in parsed.numbers)
    ]


def _opposed(ours: Set[str], theirs: Set[str]) -> bool:
    if _contrasted(ours, theirs, _OPPOSITES):
        return True
    endings = defaultdict(list)
    for word in theirs:
        if len(word) > 2:
            endings[word[-3:]].append(word)
    return any(_differ_by_prefix(word, other) for word in ours for other in endings.get(word[-3:], ()))


def _contrasted(ours: Set[str], theirs: Set[str], table: dict[str, list[tuple[int, int]]]) -> bool:
    our_places = {place for word in ours for place in table.get(word, ())}
    their_places = {place for word in theirs for place in table.get(word, ())}
    our_sets = {number for number, _ in our_places - their_places}
    return any(number in our_sets for number, _ in their_places - our_places)


def _differ_by_prefix(word: str, other: str) -> bool:
    short, long = sorted((word, other), key=len)
    if long.endswith(short) and long[: -len(short)] in _NEGATING_PREFIXES:
        return True
    return any(
        word.startswith(first) and other == second + word[len(first) :]
        for prefixes in _OPPOSED_PREFIXES
        for first in prefixes
        for second in prefixes
    )


def _unmatched_names(one: ParsedText, other: ParsedText) -> set[str]:
    names = one.names - other.vocabulary
    return names and {
        name
        for name in names - _abbreviated(one, other)
        if not any(_SYNONYMS.get(name, set()) & _SYNONYMS.get(word, set()) for word in other.content)
    }


def _abbreviated(one: ParsedText, other: ParsedText) -> set[str]:
    """Returns each acronym in one text, together with the words that it stands for in the other."""
    words = set()
    for short, long in ((one, other), (other, one)):
        initials = "".join(word[0] for word in long.content)
        for name in short.names - long.vocabulary:
            if len(name) > 1 and name.upper() in short.text and (start := initials.find(name)) >= 0:
                words |= {name, *long.content[start : start + len(name)]}
    return words


def _kinds_differ(ours: set[str], theirs: set[str]) -> bool:
    return bool(ours and theirs) and not ours & theirs and ours | theirs != {"manner", "place"}


def _kinds(parsed: ParsedText) -> set[str]:
    kinds = set()
    for before, word, after in zip(["", *parsed.words], parsed.words, [*parsed.words[1:], ""], strict=False):
        is_conjunction = word in FUNCTION_WORDS and before in parsed.content and after != ""
        if word in _KINDS and not is_conjunction and (word != "how" or after in FUNCTION_WORDS):
            kinds |= _KINDS[word]
    return kinds


def _edited(one: ParsedText, other: ParsedText, ours: frozenset[str], theirs: frozenset[str]) -> Veto | None:
    """Catches a sentence that is the other with a word or two replaced, added or left out."""
    explained = _abbreviated(one, other) | _joined(one, other) | _joined(other, one)
    added = _unexplained(ours.intersection(one.content) - explained, theirs)
    dropped = _unexplained(theirs.intersection(other.content) - explained, ours)
    if not added and not dropped:
        return _lone_contrast(one, other)
    shared = len(set(one.content)) - len(added)
    is_edit = (
        (len(added) == len(dropped) == 1 and shared > 0)
        or max(len(added), len(dropped)) <= _SMALL_EDIT * shared
        or _frame(one) == _frame(other)
        or _differ_in_one_place(_loosely(one), _loosely(other))
    )
    return Veto("word", added) if is_edit else None


def _unexplained(words: Set[str], rivals: Set[str]) -> set[str]:
    return {word for word in words if not any(_alike(word, rival) for rival in rivals)}


def _lone_contrast(one: ParsedText, other: ParsedText) -> Veto | None:
    """The content is the same, but one small word is not: "who is" and "who was"."""
    changed = [pair for pair in zip(one.words, other.words, strict=False) if pair[0] != pair[1]]
    if len(one.words) != len(other.words) or len(changed) != 1:
        return None
    word, other_word = changed[0]
    if one.words[0] in _KINDS.keys() | {"what"} and {word, other_word} <= _INTERCHANGEABLE.keys():
        return None
    are_measures = word.startswith("how-") and other_word.startswith("how-")
    is_contrast = are_measures or _contrasted({word}, {other_word}, _LONE_CONTRASTS)
    return Veto("word", {word}) if is_contrast else None


def _loosely(parsed: ParsedText) -> list[str]:
    return [_INTERCHANGEABLE.get(word, word) for word in parsed.words]


def _frame(parsed: ParsedText) -> list[str]:
    return [word for word in _loosely(parsed) if word in FUNCTION_WORDS]


def _differ_in_one_place(ours: list[str], theirs: list[str]) -> bool:
    """Whether the lists differ only by one inserted run of words, or by one short replaced run."""
    short, long = sorted((ours, theirs), key=len)
    start = _common_start(short, long)
    end = _common_start(short[start:][::-1], long[start:][::-1])
    replaced = len(short) - start - end
    return start > 0 and (replaced == 0 or replaced <= 2 <= start + end - replaced)


def _common_start(short: list[str], long: list[str]) -> int:
    return next((place for place, word in enumerate(short) if word != long[place]), len(short))


def _joined(one: ParsedText, other: ParsedText) -> set[str]:
    """Words written apart in one text and as one in the other."""
    pairs = pairwise(one.words)
    return {word for pair in pairs if "".join(pair) in other.vocabulary for word in (*pair, "".join(pair))}


def _alike(word: str, other: str) -> bool:
    if word in _SYNONYMS and other in _SYNONYMS and _SYNONYMS[word] & _SYNONYMS[other]:
        return True
    if min(len(word), len(other)) < 4 or word[:2] != other[:2] or not (word + other).isalpha():
        return False
    root, other_root = _DERIVING.sub("", word), _DERIVING.sub("", other)
    return bool({word, root} & {other, other_root}) or _is_typo(word, other)


def _is_typo(word: str, other: str) -> bool:
    """Whether the words differ by a doubled letter or a swap. Other small changes often make a new word."""
    if min(len(word), len(other)) < 6:
        return False
    swaps = (word[:at] + word[at + 1] + word[at] + word[at + 2 :] for at in range(len(word) - 1))
    return _DOUBLED.sub(r"\1", word) == _DOUBLED.sub(r"\1", other) or other in swaps
