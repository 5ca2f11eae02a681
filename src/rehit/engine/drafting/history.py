"""Each tenant's recent answers, kept in memory to draft from. They are scoped and purged like pages."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from rehit.core.entry import Entry, Selector
from rehit.engine.drafting.drafter import as_text
from rehit.engine.pages.prefixes import PrefixCache
from rehit.engine.pages.table import Origin

_LEAD_IN = 32  # prompt tokens kept with an answer, so that the same question finds its start
_MAX_OWNER_TOKENS = 50_000  # each step searches them all
_MAX_OWNERS = 256

_Owner = tuple[str, str, str]  # tenant, namespace and salt


@dataclass
class _Answers:
    text: str = ""  # the answers, oldest first
    parts: deque[tuple[Entry, str]] = field(default_factory=deque)  # each with its label
    fresh_until: float = 0.0  # of the first to expire

    def keep(self, parts: deque[tuple[Entry, str]]) -> None:
        self.parts, self.text = parts, "".join(text for _, text in parts)
        self.fresh_until = min((label.fresh_until for label, _ in parts), default=float("inf"))


class AnswerHistory:
    """Only the engine's thread may call it."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._answers: dict[_Owner, _Answers] = {}  # the owner that answered longest ago comes first

    def text_for(self, origin: Origin) -> str:
        if (answers := self._answers.get(_owner(origin))) is None:
            return ""
        if (now := self._cache.clock()) >= answers.fresh_until:
            answers.keep(deque(part for part in answers.parts if part[0].is_fresh(now)))
        return answers.text

    def add(self, origin: Origin, token_ids: list[int], num_prompt: int) -> None:
        label = self._cache.label("", origin.scope, origin.began_at)
        purges = (selector for when, selector in self._cache.purges if when > origin.began_at)
        if not origin.scope.may_store or any(_takes(selector, label) for selector in purges):
            return
        answers = self._answers[_owner(origin)] = self._answers.pop(_owner(origin), _Answers())
        text = as_text(token_ids[max(num_prompt - _LEAD_IN, 0) :])
        answers.parts.append((label, text))
        excess = len(answers.text) + len(text) - _MAX_OWNER_TOKENS
        while excess > 0:
            excess -= len(answers.parts.popleft()[1])
        answers.keep(answers.parts)
        if len(self._answers) > _MAX_OWNERS:
            del self._answers[next(iter(self._answers))]

    def purge(self, selector: Selector) -> None:
        for answers in self._answers.values():
            answers.keep(deque(part for part in answers.parts if not _takes(selector, part[0])))


def _owner(origin: Origin) -> _Owner:
    return origin.scope.tenant, origin.scope.namespace, origin.salt


def _takes(selector: Selector, label: Entry) -> bool:
    """The engine does not know an answer's key in the store, so a purge of any key or layer may mean it."""
    return replace(selector, key=None, layer=None).matches(label)
