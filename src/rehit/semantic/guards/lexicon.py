"""The word lists of english.txt."""

import re
from importlib.resources import files

_TEXT = re.sub(r"(?m)^#.*$", "", files("rehit.semantic.guards").joinpath("english.txt").read_text("utf-8"))
_SECTIONS: dict[str, str] = dict(re.findall(r"\[(.+)\]\n([^[]*)", _TEXT))


def words(section: str) -> list[str]:
    return _SECTIONS[section].split()


def sets(section: str) -> list[list[str]]:
    return [part.split() for part in re.split(r"[|\n]", _SECTIONS[section]) if part.strip()]


NEGATIONS = frozenset(words("negations"))
NAMES = frozenset(words("names"))
PLANS = frozenset(words("plans"))
PHRASES = {
    " ".join(rule[: rule.index(">")]): " ".join(rule[rule.index(">") + 1 :]) for rule in sets("phrases")
}
NUMBER_WORDS = {name: value for value, *names in sets("numbers") for name in names}
