"""Finds text that changes with every request though the question does not: timestamps and ids."""

import json
import re
from typing import NamedTuple

from rehit.protocols.ignore import IgnoreRule

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_WEEKDAY = r"(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6}"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?: ?[AaPp][Mm]\b)?(?:Z\b|[+-]\d\d:?\d\d)?"
_DATE = (
    rf"(?:{_WEEKDAY},? )?(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?/\d\d?/\d{{2,4}}|\d\d?[.-]\d\d?[.-]\d{{4}}"
    rf"|{_MONTH} {{1,2}}\d\d?(?:st|nd|rd|th)?(?:,? \d{{4}})?|\d\d?(?:st|nd|rd|th)? {_MONTH}(?:,? \d{{4}})?)"
)
_TOKEN = re.compile(
    rf"(?P<timestamp>{_DATE}(?:(?:T|,? |,? at ){_CLOCK})?|{_CLOCK}|1\d{{9}}(?:\d{{3}}|\.\d+)?\b)"
    r"|\w+(?:-\w+)*|\s+|.",
    re.DOTALL,
)
_NAMES_AN_ID = re.compile(
    r"(request|req|trace|span|run|call|message|session|conversation|correlation)[-_ ]?id|nonce|billing|uuid",
    re.IGNORECASE,
)
# These say whom or what the answer is about, so leaving them out would serve one person another's answer.
_NAMES_A_SUBJECT = re.compile(
    r"user|customer|account|order|patient|tenant|member|ticket|invoice|doc|phone", re.IGNORECASE
)
_NAMES_AN_EVENT = re.compile(r"birth|born|\bdue\b|deadline|expir|order|invoice|appointment", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LABEL_CHARS = 30


class Volatile(NamedTuple):
    kind: str  # "a timestamp" or "an id"
    pattern: str  # includes the words before the value, so that it matches little else


def find_volatile(one: str, other: str) -> list[Volatile]:
    """Returns the differences between the texts if all of them are volatile, and otherwise nothing."""
    lines, other_lines = one.split("\n"), other.split("\n")
    if len(lines) != len(other_lines):
        return []
    found: list[Volatile] = []
    for line, other_line in zip(lines, other_lines, strict=True):
        if line != other_line:
            if not (in_line := _in_line(line, other_line)):
                return []
            found += in_line
    return list(dict.fromkeys(found))


def names_volatile_field(name: str) -> bool:
    return bool(re.search(f"{_NAMES_AN_ID.pattern}|timestamp|trace|sent_at|created_at", name, re.IGNORECASE))


def rule_as_toml(rule: IgnoreRule) -> str:
    name = "field" if rule.field else "header" if rule.header else "pattern"
    value = getattr(rule, name)
    is_plain = "'" not in value and value.isprintable()
    quoted = f"'{value}'" if is_plain else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return f"[[ignore]]\n{name} = {quoted.encode(errors='replace').decode()}"


def _in_line(line: str, other_line: str) -> list[Volatile]:
    tokens, others = list(_TOKEN.finditer(line)), list(_TOKEN.finditer(other_line))
    if len(tokens) != len(others):
        return []
    found: list[Volatile] = []
    last_end = 0
    for token, other in zip(tokens, others, strict=True):
        if token[0] == other[0]:
            continue
        between = line[last_end : token.start()]
        label = between if len(between) <= _LABEL_CHARS else between[-_LABEL_CHARS:].split(" ", 1)[-1]
        meaningful = _NAMES_AN_EVENT if token["timestamp"] and not token[0].isdigit() else _NAMES_A_SUBJECT
        if meaningful.search(re.split(r"[.;,] ", label)[-1]):
            return []
        if token["timestamp"] and other["timestamp"]:
            shapes = sorted({_shape(token[0]), _shape(other[0])}, key=len, reverse=True)
            kind, value = "a timestamp", shapes[0] if len(shapes) == 1 else f"(?:{'|'.join(shapes)})"
        elif _UUID.fullmatch(token[0]) and _UUID.fullmatch(other[0]):
            kind, value = "an id", "[0-9a-fA-F-]{36}"
        elif _is_labelled_id(line[max(token.start() - 100, 0) : token.start()], token[0], other[0]):
            kind, value = "an id", r"[\w-]+"
        else:
            return []
        if found and label == between:
            found[-1] = Volatile(found[-1].kind, found[-1].pattern + _literal(label) + value)
        else:
            anchor = "^" if token.start() == len(label) < 3 else ""
            found.append(Volatile(kind, anchor + _literal(label) + value))
        last_end = token.end()
    return found


def _is_labelled_id(before: str, *values: str) -> bool:
    sentence = before.rpartition(". ")[2]
    return (
        bool(_NAMES_AN_ID.search(sentence))
        and sentence.rstrip(" \"'").lower().endswith((":", "=", "#", "id", "is", "nonce"))
        and all(re.fullmatch(r"[\w-]+", value) for value in values)
    )


def _shape(timestamp: str) -> str:
    """Returns a pattern that matches any timestamp in the same format."""
    pieces = re.findall(r"\d+|[A-Za-z]{2,}| +|.", timestamp)
    return "".join(
        r"\d+" if piece.isdigit() else "[A-Za-z]+" if len(piece) > 1 and piece.isalpha() else _literal(piece)
        for piece in pieces
    )


def _literal(text: str) -> str:
    """Unlike re.escape, this leaves spaces and hyphens readable."""
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text)
