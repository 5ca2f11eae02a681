"""Parses a text into the parts that the guards compare: words, numbers, names and literals."""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby

import msgspec

from rehit.semantic.guards import lexicon

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"  # scripts without spaces: a character is a word
_LETTER = rf"(?:[^\W\d_{_IDEOGRAPHS}]|[\u0300-\u036f\u0900-\u0963])"
_TOKEN = re.compile(
    rf"""(?P<word>(?:how-(?:many|long|far|old|often)|km/h|°[cfCF]|{_LETTER}++)(?![\d_#]|\+\+|[./@:]+[^\W\d]|\(\)))
    |(?P<number>(?:(?<![\w)])-)?(?:\d+(?:[.,:/]\d+)*|(?<![\w.])\.\d+))(?:st|nd|rd|th)?(?!_|[a-zA-Z]+\d)
    |(?P<literal>(?<![\w-])--?[a-zA-Z][\w-]*|(?<![\w.])[./]*[^\W{_IDEOGRAPHS}]+(?:[./@:]+\w+)*(?:\+\+|\#)?)
    |(?P<stop>[.?!:;\n])
    |(?P<bracket>[()])
    |(?P<symbol>(?<![a-zA-Z])-(?!-)(?=\s*\d)|(?<=\d)['"]|'(?=\()|[^\s,"'`()\-–—…¿¡。，？！])""",
    re.VERBOSE,
)
_QUOTED = re.compile(r'"([^"]+)"|`([^`]+)`|(?<!\w)\'([^\']+)\'(?!\w)')
# Grouped by their initials, the phrases leave the pattern far fewer branches to try.
_BY_INITIAL = groupby(sorted(lexicon.PHRASES, reverse=True), lambda phrase: phrase[0])
_BRANCHES = (f"{initial}(?:{'|'.join(phrase[1:] for phrase in phrases)})" for initial, phrases in _BY_INITIAL)
_PHRASE = re.compile(rf"\b(?=\w)(?:{'|'.join(_BRANCHES)})\b", re.IGNORECASE)
_CLITIC = re.compile(r"(?<=\w)(?:(n't)|'(?:s|m|re|ve|ll|d)|(-free))\b", re.IGNORECASE)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_DASH_FOR_MINUS = re.compile(r"–(?=\s*\d)")
_BRACKETED_FORMULA = re.compile(r"\([^()]*?(?:\d|\b[a-z]) *[-+*/×÷^−] *(?:\d|[a-z]\b)")
_CASED_UNIT = re.compile(r"[KMGT]b(?:ps)?|m[A-Z]\w*")  # Mb is not MB, nor mW MW
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_QUOTES = str.maketrans("‘’“”«»", '\'\'""""')
_BASE_FORM = {form: forms[0] for forms in lexicon.sets("irregular") for form in forms}
_ENDINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=..)ie[sd]$", "y"),
        (r"(?<=..[^sui'])s$", ""),
        (r"(?<=...)(ing|(?<!e)ed)$", ""),
        (r"(?<=...t)re$", "er"),
        (r"(?<=...)e$", ""),
        (r"(?<=..)([b-df-hj-np-tv-z])\1$", r"\1"),
        (r"(?<=...)our$", "or"),
        (r"(?<=....)([iy])s(ation)?$", r"\1z\2"),
    )
]


@lru_cache(maxsize=50_000)
def stem(word: str) -> str:
    """One form for a lower-case word's inflections, and for its British and American spellings."""
    word = _BASE_FORM.get(word, word)
    for ending, replacement in _ENDINGS:
        word = ending.sub(replacement, word)
    return word


def stems(words: list[str]) -> frozenset[str]:
    return frozenset(map(stem, words))


_FILLERS = frozenset(lexicon.words("fillers"))
_SOMETIMES_NUMBERS = lexicon.words("sometimes numbers")
_OPERATORS = {word: words[0] for words in lexicon.sets("operators") for word in words}
_UNITS = {stem(word): stem(unit[0]) for unit in lexicon.sets("units") for word in unit if word != "seconds"}
UNITS = frozenset(_UNITS.values())
KIND_WORDS = {kind: stems(words) for kind, *words in lexicon.sets("kinds")}
FUNCTION_WORDS = stems([*lexicon.words("function words"), *lexicon.NEGATIONS])
_FRAME = FUNCTION_WORDS.union(stems(lexicon.words("light words")), *KIND_WORDS.values())


class ParsedText(msgspec.Struct, gc=False):
    words: list[str]  # stems in order, without fillers
    content: list[str]  # the words that say what the text is about
    vocabulary: frozenset[str]
    numbers: list[str]
    loose_numbers: list[str]  # from words that are often not numbers
    operators: list[str]
    negations: int
    names: set[str]
    literals: set[str]  # identifiers and quoted text, which must recur letter for letter
    text: str

    def without(self, dropped: set[str]) -> "ParsedText":
        return msgspec.structs.replace(
            self,
            words=[word for word in self.words if word not in dropped],
            content=[word for word in self.content if word not in dropped],
            vocabulary=self.vocabulary - dropped,
            names=self.names - dropped,
        )


@lru_cache(maxsize=8192)
def parse(text: str) -> ParsedText:
    if not text.isascii():
        text = _DASH_FOR_MINUS.sub("-", _SUPERSCRIPT.sub(r"^\g<0>", text))
        text = unicodedata.normalize("NFKC", text).translate(_QUOTES)
    found = ParsedText([], [], frozenset(), [], [], [], 0, set(), set(), text)
    found.literals.update(["".join(parts).strip(" .,?!") for parts in _QUOTED.findall(text)])
    plain = _PHRASE.sub(lambda match: lexicon.PHRASES.get(match[0].lower(), match[0]), text)
    if "'" in plain or "-" in plain:
        plain = _CLITIC.sub(lambda match: " not" if match.lastindex else "", plain)
    capitals_tell = not (text.isupper() or (text.istitle() and text.count(" ") > 2))
    brackets_tell = "(" in text and _BRACKETED_FORMULA.search(text)
    opens_sentence, after_number = True, False
    for match in _TOKEN.finditer(plain):
        kind = match.lastgroup or ""
        token = match[kind]
        lower = token.lower()
        if kind == "stop":
            opens_sentence = True
            continue
        if kind == "bracket":
            found.operators += [token] if brackets_tell else []
            continue
        # A lone "a" is a label in "vitamin A" and "seat 8a".
        is_label = (token == "A" and capitals_tell) or plain[match.start() - 1].isdigit()
        if kind == "number" or (lower in lexicon.NUMBER_WORDS and not (after_number and lower == "second")):
            _add_number(found, lower, after_number)
        elif lower in _OPERATORS and (kind == "symbol" or after_number):
            found.operators.append(_OPERATORS[lower])
        elif kind == "literal" or (after_number and _CASED_UNIT.fullmatch(token)):
            found.literals.add(token)
            _add_word(found, lower)
        elif lower == "a" and not opens_sentence and is_label:
            found.names.add("a")
            _add_word(found, "a")
        elif lower not in _FILLERS or (token.isupper() and len(token) > 2 and capitals_tell):
            word = "sec" if lower in ("second", "seconds") else stem(lower)
            word = _UNITS.get(word, word)
            is_negation = lower in lexicon.NEGATIONS
            found.negations += is_negation
            is_capitalised = token != lower and token != "I" and capitals_tell
            if is_capitalised and not (opens_sentence and token[1:].islower()) and not is_negation:
                found.names.add(word)
            _add_word(found, word)
        opens_sentence, after_number = False, kind == "number" or lower in lexicon.NUMBER_WORDS
    found.vocabulary = frozenset(found.words)
    return found


def _add_word(found: ParsedText, word: str) -> None:
    found.words.append(word)
    if word not in _FRAME:
        found.content.append(word)


def _add_number(found: ParsedText, token: str, after_number: bool) -> None:
    digits = token.replace(",", "") if _THOUSANDS.fullmatch(token) else token
    value = lexicon.NUMBER_WORDS.get(token, digits).removesuffix(".00")
    if after_number and token.isalpha() and value.isdigit() and found.words[-1:] == found.numbers[-1:] != []:
        before = found.numbers[-1]
        if before.isdigit() and len(before) < 10 and (int(value) >= 100 or int(value) < 10 <= int(before)):
            value = str(int(before) * int(value) if int(value) >= 100 else int(before) + int(value))
            del found.numbers[-1], found.words[-1]
    (found.loose_numbers if token in _SOMETIMES_NUMBERS else found.numbers).append(value)
    found.words.append(value)
