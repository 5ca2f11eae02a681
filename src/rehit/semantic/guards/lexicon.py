"""The word lists of english.txt."""

import re
from importlib.resources import files

_TEXT = re.sub(r"(?m)^#.*$", "", files("rehit.semantic.guards").joinpath("english.txt").read_text("utf-8"))
_SECTIONS: dict[str, str] = dict(re.findall(r"\[(.+)\]\n([^[]*)", _TEXT))


def _words(section: str) -> list[str]:
    return _SECTIONS[section].split()


def _sets(section: str) -> list[list[str]]:
    return [part.split() for part in re.split(r"[|\n]", _SECTIONS[section]) if part.strip()]


FILLERS = _words("fillers")
FUNCTION_WORDS = _words("function words")
LIGHT_WORDS = _words("light words")
NEGATIONS = _words("negations")
PHRASES = {
    " ".join(rule[: rule.index(">")]): " ".join(rule[rule.index(">") + 1 :]) for rule in _sets("phrases")
}
IRREGULAR = _sets("irregular")
KINDS = {kind: words for kind, *words in _sets("kinds")}
NUMBER_WORDS = {word: value for value, *words in _sets("numbers") for word in words}
SOMETIMES_NUMBERS = _words("sometimes numbers")
OPERATORS = _sets("operators")
UNITS = _sets("units")
DATES = _words("dates")
LANGUAGES_AND_FORMS = _words("languages and forms")
OPPOSITES = _sets("opposites")
NEGATING_PREFIXES = _words("negating prefixes")
OPPOSED_PREFIXES = _sets("opposed prefixes")
LONE_CONTRASTS = _sets("lone contrasts")
SYNONYMS = _sets("synonyms")
