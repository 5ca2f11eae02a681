"""What the semantic cache stores: one record for each answered question.

Groups, the metric and the risk model are all derived from records, so a restart, another worker and a purge
need nothing else.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

import msgspec

from rehit.core.entry import Entry, Layer, Scope
from rehit.core.keys import derive_key

FORMAT = 1
RECORD_PREFIX = "question-"

Role = Literal["miss", "audit", "retry", "complaint"]
Zone = Literal["serve", "check", "miss"]  # served at once, checked by a judge model first, or neither
Stored = TypeVar("Stored")


class Space(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Identifies the embedder that made a vector. The probe tells apart two embedders with one name."""

    name: str
    probe: bytes


class History(msgspec.Struct, frozen=True, gc=False):
    """The earlier turns of a conversation, kept so that a reworded history can be matched to them."""

    settings: str  # a hash of everything but the turns' texts
    asked: tuple[str, ...]
    replied: tuple[str, ...]
    vector: bytes = b""


class Evidence(NamedTuple):
    """The features of a candidate. The first is the guess of its log-odds of being wrong."""

    features: Sequence[float]
    needs_check: bool  # the guards object, or no second question has been shown to share the answer


class Record(msgspec.Struct, kw_only=True, eq=False, omit_defaults=True, gc=False):
    """One answered question. The field names are part of the stored format, and unknown ones are ignored."""

    space: Space
    tenant: str
    key: str  # the key of the question's own entry
    context: str  # a hash of all that must match exactly: namespace, service, model, parameters, history
    question: str
    vector: bytes
    time: float
    role: Role = "miss"
    weight: int = 1  # the look-ups that this record represents; an audit also represents unaudited hits
    fresh_until: float = 0.0
    digest: str = ""  # a hash of the answer's text; empty in a complaint, which has no answer
    echoes: tuple[
        str, ...
    ] = ()  # the numbers, names and identifiers that the answer repeats from its question
    source: str = (
        ""  # in a route, the key of the other question's answer that a judge model passed for this one
    )
    group: str = ""  # records of one group have answers that say the same thing
    is_judged: bool = True
    was_wrong: bool | None = None  # the verdict, in an audit or a judge model's check
    features: tuple[float, ...] = ()  # of the candidate that a judge model checked
    needed_check: bool = False
    history: History | None = None

    @property
    def earlier(self) -> str:
        """The question that this one follows, if any."""
        return self.history.asked[-1] if self.history else ""

    @property
    def with_earlier(self) -> str:
        return f"{self.earlier}\n{self.question}" if self.history else self.question

    @property
    def answer_key(self) -> str:
        return self.source or self.key


def record_key(question_key: str) -> str:
    return RECORD_PREFIX + question_key


def name_of(*parts: str | bytes) -> str:
    return derive_key(Layer.SEMANTIC, "", "", *parts)[:24]


def digest_of(answer: str) -> str:
    return name_of("answer", " ".join(answer.split()))


def entry_of(
    key: str, value: msgspec.Struct, scope: Scope, *, model: str, parent: str, since: float, until: float
) -> Entry:
    return Entry(
        key=key,
        layer=Layer.SEMANTIC,
        value=msgspec.msgpack.encode(value),
        created_at=since,
        fresh_until=until,
        keep_until=until,
        tenant=scope.tenant,
        namespace=scope.namespace,
        model=model,
        tags=scope.tags,
        parent=parent,
        meta={"format": FORMAT},
    )


def value_of(entry: Entry | None, kind: type[Stored]) -> Stored | None:
    """None if the entry is damaged or of another release's format."""
    if entry is None or entry.meta.get("format") != FORMAT:
        return None
    try:
        return msgspec.msgpack.decode(entry.value, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
