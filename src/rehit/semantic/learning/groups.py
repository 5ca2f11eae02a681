"""The stored questions that share one context, grouped by answer."""

from collections import Counter
from functools import lru_cache
from itertools import islice, pairwise

import numpy as np

from rehit.semantic.guards.parsing import parse
from rehit.semantic.index import Index
from rehit.semantic.records import Record
from rehit.semantic.vectors import Vectors, unpacked

_NEEDLESS_VETOES = 2
_MAX_COUNTED = 500  # only this many members count toward a group's statistics


@lru_cache(maxsize=256)
def terms_of(question: str) -> frozenset[str]:
    """Returns the question's words and pairs of adjacent words."""
    words = parse(question).words
    return frozenset([*words, *map(" ".join, pairwise(words))])


class Group:
    """The questions whose answers say the same thing. Statistics are computed lazily, then kept current."""

    __slots__ = ("_questions", "_terms", "_vetoes", "members", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.members: dict[Record, None] = {}
        self._questions: Vectors | None = None
        self._terms: Counter[str] | None = None
        self._vetoes: dict[str, int] | None = None  # by kind: needless vetoes minus justified ones

    def __len__(self) -> int:
        return len(self.members)

    def add(self, record: Record, vector: Vectors) -> None:
        self.members[record] = None
        if len(self) <= _MAX_COUNTED:
            if self._questions is not None:
                self._questions += vector
            if self._terms is not None:
                self._terms.update(terms_of(record.question))

    def remove(self, record: Record) -> None:
        del self.members[record]
        self._questions = self._terms = None

    @property
    def counted(self) -> int:
        return min(len(self.members), _MAX_COUNTED)

    def note_veto(self, kind: str, was_right: bool) -> None:
        self._vetoes = self._vetoes or {}
        self._vetoes[kind] = min(self._vetoes.get(kind, 0) + (-1 if was_right else 1), 2 * _NEEDLESS_VETOES)

    def overrules(self, kind: str) -> bool:
        """Whether questions with this kind of veto have repeatedly got the group's answer anyway."""
        return self._vetoes is not None and self._vetoes.get(kind, 0) >= _NEEDLESS_VETOES

    def latest(self) -> list[Record]:
        return list(islice(reversed(self.members), 8))

    def centre(self) -> Vectors:
        if self._questions is None:
            self._questions = unpacked([member.vector for member in self._counted()]).sum(axis=0)
        return self._questions / np.float32(self.counted)

    def terms(self) -> Counter[str]:
        """Returns the number of the group's questions that each term occurs in."""
        if self._terms is None:
            self._terms = Counter(term for member in self._counted() for term in terms_of(member.question))
        return self._terms

    def _counted(self) -> list[Record]:
        return list(islice(self.members, _MAX_COUNTED))


class ContextPool:
    """Indexes and groups the questions that share one context. A look-up searches only its own pool."""

    def __init__(self, dimensions: int) -> None:
        self.index: Index[Record] = Index(dimensions)
        self.group_of: dict[Record, Group] = {}
        self._groups: dict[str, Group] = {}
        self._by_digest: dict[str, Record] = {}

    def group_saying(self, digest: str) -> Group | None:
        """Returns the group that holds an answer with exactly this digest."""
        record = self._by_digest.get(digest)
        return None if record is None else self.group_of[record]

    def add(self, record: Record, vector: Vectors, name: str) -> None:
        if name not in self._groups:
            self._groups[name] = Group(name)
        self.group_of[record] = self._groups[name]
        self._groups[name].add(record, vector)
        self.index.add(record, vector)
        if record.digest and record.is_judged:
            self._by_digest[record.digest] = record

    def remove(self, record: Record) -> None:
        group = self.group_of.pop(record)
        group.remove(record)
        self.index.remove(record)
        if not group.members:
            del self._groups[group.name]
        if self._by_digest.get(record.digest) is record:
            del self._by_digest[record.digest]
            if heir := next((member for member in group.members if member.digest == record.digest), None):
                self._by_digest[record.digest] = heir
