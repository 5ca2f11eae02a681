"""The veto that nothing overrules: an answer that repeats a number, name or identifier from its own question
belongs to that question. It may only go to another question that holds the same ones.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from rehit.semantic.guards import lexicon
from rehit.semantic.guards.parsing import FUNCTION_WORDS, parse, stem
from rehit.semantic.guards.vetoes import swapped_names

_WORD = re.compile(r"[^\W_]+")
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_THOUSANDS_COMMA = re.compile(r",(?=\d{3}(?!\d))")
_MID_SENTENCE = re.compile(r"(?:(?<=[^\W_] )|(?<=, )|(?<=\b[MD][rs]\. )|(?<=\bMrs\. ))[*_(\"']*([^\W\d_]+)")
_NUMBER_WORDS = {
    word: value
    for word, value in lexicon.NUMBER_WORDS.items()
    if word not in lexicon.words("sometimes numbers")
}


def echoes_of(question: str, answer: str) -> tuple[str, ...]:
    """Returns the question's numbers, names and identifiers that the answer repeats, in lower case."""
    question, answer = _normal(question), _normal(answer)
    asked, figures = parse(question), _numbers(answer)
    echoes = {number for number in _numbers(question) if any(_overlap(number, other) for other in figures)}
    echoes.update(literal.lower() for literal in asked.literals if literal.lower() in answer.lower())
    typed, written = set(_WORD.findall(question)), set(_WORD.findall(answer))
    inside, lower_question = set(_MID_SENTENCE.findall(answer)), question.lower()
    lower_typed = set(map(str.lower, typed))
    for word in written:
        name = word.lower()
        if name not in lower_question or not name.isalpha():
            continue
        is_listed = name in lexicon.NAMES or name in lexicon.PLANS
        if name in lower_typed:
            # People often type a name in lower case, but a model seldom does.
            is_capitalised = name not in written and (word in inside or word in typed)
            is_name = stem(name) in asked.names or (is_capitalised and stem(name) not in FUNCTION_WORDS)
            echoes.update([name] * (is_name or is_listed))
        elif is_listed:  # a missing space has joined it to another word
            echoes.add(name)
    return tuple(sorted(echoes))


def lacks(question: str, echoes: Iterable[str]) -> bool:
    terms, text = _terms(question)
    return any(
        echo not in terms and (echo.isalnum() or echo[0].isdigit() or echo not in text) for echo in echoes
    )


def is_for_another(asked: str, own_question: str, answer: str) -> bool:
    """The whole check, for when the answer's text is at hand. `asked` may include the turn before it."""
    swapped = swapped_names(own_question, asked)
    is_repeated = bool(swapped) and not swapped.isdisjoint(_WORD.findall(answer.lower()))
    return is_repeated or lacks(asked, echoes_of(own_question, answer))


@lru_cache(maxsize=256)
def _terms(question: str) -> tuple[set[str], str]:
    text = _normal(question).lower()
    return _numbers(text).union(_WORD.findall(text), map(str.lower, parse(question).literals)), text


def _numbers(text: str) -> set[str]:
    figures = {_THOUSANDS_COMMA.sub("", figure).removesuffix(".00") for figure in _FIGURE.findall(text)}
    return figures | {_NUMBER_WORDS[word] for word in _NUMBER_WORDS.keys() & _WORD.findall(text.lower())}


def _overlap(number: str, other: str) -> bool:
    """A model may pad or shorten the number that it repeats, as in 004471 or "ending in 71"."""
    short, long = sorted((number, other), key=len)
    return short in long if len(short) > 1 else long.startswith(short)


def _normal(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text)
