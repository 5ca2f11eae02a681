"""Compares two requests, and suggests how to make them share an entry or a prefix."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgspec

from rehit.protocols.conversation import SYSTEM_ROLES, Segment
from rehit.protocols.ignore import IgnoreRule
from rehit.protocols.per_input import PerInputApi
from rehit.protocols.text import TextApi
from rehit.replay.costs import CHARS_PER_TOKEN, shrink_media
from rehit.replay.explain.differences import Difference, common_length, differences
from rehit.replay.explain.volatile import Volatile, find_volatile, names_volatile_field, rule_as_toml
from rehit.replay.keying import Keyed

MAX_DIFFERENCES = 50

_SCOPE_FIXES = {
    "tenant": "Tenants share nothing, unless a [[groups]] table in rehit.toml joins them.",
    "namespace": "Each Rehit-Namespace has its own entries.",
    "sample": "Each Rehit-Sample number has its own answer.",
}


class FieldDifference(msgspec.Struct):
    field: str
    a: str | None  # an excerpt; None where the field is absent
    b: str | None
    note: str = ""


class Divergence(msgspec.Struct):
    """Where two prompts first differ. Token counts are estimates."""

    place: str  # such as `messages[0]`; empty if one prompt is the start of the other
    character: int  # within that place, from 0
    shared_tokens: int
    prompt_tokens: int  # the length of the longer prompt
    lost: float = 0.0  # the share of the common prefix that is lost to timestamps and ids


class Explanation(msgspec.Struct, kw_only=True):
    same_key: bool
    summary: str
    differences: list[FieldDifference] = []
    prefix: Divergence | None = None
    fixes: list[str] = []
    ignore_rules: str = ""  # to paste into rehit.toml
    rules_suffice: bool = False  # with `ignore_rules` added, the two requests share an entry
    nearest_key: str | None = None


def compare(one: Keyed, other: Keyed, configured: Sequence[IgnoreRule] = ()) -> Explanation:
    """Explains how two requests differ. `configured` are the ignore rules that both were keyed with."""
    scope = list(differences(_scope(one), _scope(other)))
    found = list(islice(differences(one.query.canonical, other.query.canonical), MAX_DIFFERENCES))
    bypass = one.bypass or other.bypass
    explanation = Explanation(same_key=one.key() == other.key() and not bypass, summary="")
    fixes = [_SCOPE_FIXES[difference.field] for difference in scope if difference.field in _SCOPE_FIXES]
    rules: list[IgnoreRule] = []
    explanation.differences += (FieldDifference(each.field, *each.excerpts()) for each in scope)
    for difference in found:
        note, fix, own_rules = _diagnose(difference, one)
        explanation.differences.append(FieldDifference(difference.field, *difference.excerpts(), note))
        fixes += [fix] if fix else []
        rules += own_rules
    if isinstance(one.api, TextApi) and isinstance(other.api, TextApi):
        explanation.prefix, fix = _divergence(one.api.prefix(one.query), other.api.prefix(other.query))
        fixes = [fix, *fixes] if fix else fixes
        if one.query.model != other.query.model:
            explanation.prefix = None
    if rules:
        rules = list(dict.fromkeys(rules))
        explanation.ignore_rules = "\n\n".join(map(rule_as_toml, rules))
        identities = {keyed.identity_under([*configured, *rules]) for keyed in (one, other)}
        explanation.rules_suffice = len(identities) == 1 and not scope and not bypass
    explanation.fixes = list(dict.fromkeys(fixes))
    explanation.summary = _summary(explanation, one, other)
    return explanation


def _scope(keyed: Keyed) -> dict[str, Any]:
    context = keyed.context
    return {
        "address": context.address,
        "tenant": keyed.tenant,
        "namespace": context.scope.namespace,
        "sample": keyed.request.sample,
        "end user": keyed.request.user,
        "headers": keyed.query.headers | context.unknown_headers,
    }


def _summary(explanation: Explanation, one: Keyed, other: Keyed) -> str:
    if one.bypass and other.bypass:
        return f"Neither request is cached ({one.bypass})."
    if bypass := one.bypass or other.bypass:
        return f"{'A' if one.bypass else 'B'} is never cached ({bypass})."
    if explanation.same_key:
        paths = (found.path for found in differences(one.query.body, other.query.body))
        harmless = ", ".join(dict.fromkeys(str(path[0]) for path in paths if path))
        return "These requests share an entry." + f" What differs does not count: {harmless}." * bool(
            harmless
        )
    if isinstance(one.api, PerInputApi) and isinstance(other.api, PerInputApi):
        keys = set(map(one.key, one.api.identities(one.query)))
        others = set(map(other.key, other.api.identities(other.query)))
        return f"Embeddings are cached by input, and A has {len(keys & others)} of B's {len(others)}."
    fields = [difference.field for difference in explanation.differences]
    listed = ", ".join(fields[:5]) + (", and more" if len(fields) > 5 else "")
    return f"These requests share no entry. They differ in {listed or 'their bodies'}."


def _diagnose(difference: Difference, keyed: Keyed) -> tuple[str, str, list[IgnoreRule]]:
    """A note on the difference, a fix, and the rules that would leave it out."""
    path, one, other = difference.path, difference.one, difference.other
    if difference.is_order:
        return "order", f"Send {difference.field} in a fixed order: a model reads it as text.", []
    role = _role(path, keyed)
    if not role:
        names = [step for step in path if isinstance(step, str)]
        if len(names) == len(path) and path[0] != "response_format" and names_volatile_field(names[-1]):
            fix = f"Every field that rehit does not know counts in the key, and so does {difference.field}."
            return "per request", fix, [IgnoreRule(field=difference.field)]
    if not (role and isinstance(one, str) and isinstance(other, str)):
        return "", "", []
    if one.split() == other.split():
        return "white space", f"Trim or normalise the white space in {difference.field}.", []
    if role in SYSTEM_ROLES and (volatile := find_volatile(one, other)):
        return volatile[0].kind, "", [IgnoreRule(pattern=item.pattern) for item in volatile]
    if one.casefold() == other.casefold():
        return "letter case", "", []
    if isinstance(keyed.api, TextApi) and one == keyed.api.conversation(keyed.query).question:
        return "the question", "The questions differ. If they mean the same, --semantic can match them.", []
    return "", "", []


def _role(path: tuple[str | int, ...], keyed: Keyed) -> str:
    """Returns the role of the message that the path points into, or an empty string outside the prompt."""
    if keyed.api.system_field and path[0] == keyed.api.system_field:
        return "system"
    if path[0] != keyed.api.prompt_field:
        return ""
    turns, at = keyed.query.canonical.get(path[0]), path[1] if len(path) > 1 else None
    if isinstance(at, int) and isinstance(turns, list) and at < len(turns) and isinstance(turns[at], dict):
        return str(turns[at].get("role") or "tool")
    return "user"


def _divergence(one: list[Segment], other: list[Segment]) -> tuple[Divergence, str]:
    one, other = ([part._replace(text=shrink_media(part.text)) for part in parts] for parts in (one, other))
    shared, at, character = _shared(one, other)
    total = max(sum(len(part.text) for part in parts) for parts in (one, other))
    is_within = at < min(len(one), len(other))
    tokens = round(shared / CHARS_PER_TOKEN), round(total / CHARS_PER_TOKEN)
    divergence = Divergence(one[at].label if is_within else "", character, *tokens)
    volatile = _first_volatile(one[at].text, other[at].text) if is_within else []
    if not volatile:
        return divergence, ""
    potential = _shared(_without(one, volatile), _without(other, volatile))[0]
    potential += len(one[at].text) - len(_without(one[at : at + 1], volatile)[0].text)
    divergence.lost = round(max(1 - shared / potential, 0), 4)
    place = "the system prompt" if one[at].role in SYSTEM_ROLES else one[at].label
    fix = (
        f"{volatile[0].kind.capitalize()} in {place} costs {divergence.lost:.0%} of this prefix. "
        "Remove it, or move it to the end of the prompt: no ignore rule restores a prefix."
    )
    is_worth_fixing = divergence.lost >= (0.005 if at < len(one) - 1 else 0.5)
    return divergence, fix if is_worth_fixing else ""


def _first_volatile(one: str, other: str) -> list[Volatile]:
    """Finds volatile text in the whole texts or, failing that, in the first line that differs."""
    start = one.rfind("\n", 0, common_length(one, other)) + 1
    lines = (text[start:].partition("\n")[0] for text in (one, other))
    return find_volatile(one, other) or find_volatile(*lines)


def _shared(one: list[Segment], other: list[Segment]) -> tuple[int, int, int]:
    """Returns the common prefix's length, and the segment and offset at which that prefix ends."""
    shared = 0
    for at, (part, other_part) in enumerate(zip(one, other, strict=False)):
        if part[1:] != other_part[1:]:
            length = common_length(part.text, other_part.text) if part.role == other_part.role else 0
            return shared + length, at, length
        shared += len(part.text)
    return shared, min(len(one), len(other)), 0


def _without(segments: list[Segment], volatile: list[Volatile]) -> list[Segment]:
    pattern = re.compile("|".join(item.pattern for item in volatile), re.MULTILINE)
    return [segment._replace(text=pattern.sub("", segment.text)) for segment in segments]
